"""A client's requests to its server. It only dials out, and trusts no size that it is told."""

import json
import logging
import random
import secrets
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx

from looseknit.cluster.addresses import is_loopback
from looseknit.errors import LooseknitError, UsageError, quoted
from looseknit.federated.plan import PROCESS_HEADER

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_TIMEOUT = httpx.Timeout(120, connect=15)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_MOST_JSON_BYTES = 128 << 20
_PIECE_BYTES = 1 << 20


class UnreachableError(LooseknitError):
    """It may be there again in a moment."""


class DeclinedError(LooseknitError):
    """The server has no use for an answer."""


class Connection:
    def __init__(self, url: str, token: str, ca_file: str | None, patience: float) -> None:
        self.url, self._patience = url, patience
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise UsageError(f"{quoted(url)} is not a URL such as https://hub.example.org:8470.")
        is_local = address.host == "localhost" or is_loopback(address.host)
        if address.scheme == "http" and (ca_file or not is_local):
            raise UsageError(
                f"{url} has no TLS, which only this machine may do without. Use https."
            )
        try:
            trust = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise UsageError(f"--ca-file {ca_file} cannot be used: {error.strerror}.") from None
        self._client = httpx.Client(
            base_url=address,
            headers={
                "Authorization": f"Bearer {token}",
                "Accept-Encoding": "identity",
                PROCESS_HEADER: secrets.token_hex(16),
            },
            verify=trust,
            timeout=_TIMEOUT,
            trust_env=address.scheme == "https",  # a proxy would see a plain request's token
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, route: str, method: str = "GET", **query: Any) -> dict[str, Any]:
        try:
            return dict(json.loads(self.request(route, _MOST_JSON_BYTES, method, None, **query)))
        except (ValueError, TypeError, RecursionError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"{self.url} does not answer as a looseknit server does.") from None

    def request(
        self, route: str, most: int, method: str, body: bytes | None, **query: Any
    ) -> bytes:
        """Returns the response, which may have `most` bytes."""
        sent: dict[str, Any] = {"params": query}
        if body is not None:
            sent |= {"content": _in_pieces(body), "headers": {"Content-Length": str(len(body))}}
        try:
            with self._client.stream(method, f"v1/{route}", **sent) as response:
                pieces, size = [], 0
                for piece in response.iter_raw():
                    if (size := size + len(piece)) > most:
                        raise LooseknitError(f"{self.url} sent over {most:,} bytes for {route}.")
                    pieces.append(piece)
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise UsageError(
                    f"{self.url} has a certificate that is not trusted: {error}. "
                    "Check the name in the URL, and give its authority with --ca-file."
                ) from None
            raise UnreachableError(str(error) or type(error).__name__) from None
        self._require_success(response.status_code, data := b"".join(pieces))
        return data

    def persistently(self, action: Callable[[], Result]) -> Result:
        """Tries again, with growing pauses, for as long as the server cannot be reached."""
        deadline, pause = None, _FIRST_PAUSE
        while True:
            try:
                return action()
            except UnreachableError as error:
                if deadline is None:
                    deadline = time.monotonic() + self._patience
                    log.warning("%s cannot be reached (%s). Trying again.", self.url, error)
                if (left := deadline - time.monotonic()) <= 0:
                    raise LooseknitError(
                        f"{self.url} could not be reached for {self._patience:g} seconds: {error}. "
                        "Check the URL, and join again."
                    ) from None
                time.sleep(min(pause * random.SystemRandom().uniform(0.5, 1), left))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _require_success(self, status: int, body: bytes) -> None:
        said = "".join(filter(str.isprintable, body[:300].decode(errors="replace"))).rstrip(".")
        if status in (409, 422):
            raise DeclinedError(said)
        if status in (408, 429) or status >= 500:
            raise UnreachableError(f"HTTP {status}" + f": {said}" * (status == 429))
        if status in (401, 403):
            raise UsageError(
                f"{self.url} refuses the token: {said}. Ask its operator for a new one."
            )
        if status != 200:
            raise UsageError(
                f"{self.url} answered HTTP {status}: {said}. Check the URL and any proxy."
            )


def _in_pieces(body: bytes) -> Iterator[bytes]:
    """The library copies what is left of a body after each write."""
    return (body[first : first + _PIECE_BYTES] for first in range(0, len(body), _PIECE_BYTES))
