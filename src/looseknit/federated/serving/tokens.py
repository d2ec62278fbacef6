"""Clients' tokens: a file each in the run folder, with the token's hash alone. Imports no torch."""

import errno
import hashlib
import hmac
import json
import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from looseknit.errors import UsageError, quoted
from looseknit.files.paths import explained, replacing
from looseknit.files.remote import is_remote
from looseknit.runs.folder import RunFolder

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Holder(NamedTuple):
    name: str
    observer: bool


def create_token(run: str | os.PathLike[str], name: str, *, observer: bool = False) -> str:
    """A new secret with which a client joins a federation, in place of any that it had.

    Args:
        run: the server's `out` folder. The server may be running.
        name: the client's name, of letters, digits, hyphens and underscores.
        observer: the token only reads the server's status.
    """
    token = f"{name}.{secrets.token_urlsafe(32)}"
    with replacing(Tokens(run).file_of(name)) as draft:
        draft.write_text(json.dumps({"sha256": _hash(token), "observer": observer}) + "\n")
    return token


def revoke_token(run: str | os.PathLike[str], name: str) -> None:
    """Shut the client `name` out of the federation in the folder `run`, from its next request."""
    if not (file := Tokens(run).file_of(name)).is_file():
        raise UsageError(f"{name} has no token in {run}.")
    file.unlink()


def name_in(token: str) -> str | None:
    name, _, secret = token.partition(".")
    return name if _NAME.fullmatch(name) and re.fullmatch(r"[\w-]+", secret, re.ASCII) else None


class Tokens:
    """Reads the files each time, so that tokens may come and go while the server runs."""

    def __init__(self, run: str | os.PathLike[str]) -> None:
        self._folder = RunFolder.at(run).path / "tokens"
        if is_remote(self._folder):
            raise UsageError(f"A server's run folder must be on its own disk, and {run} is a URL.")
        self._clients: list[str] | None = None

    def file_of(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise UsageError(
                f"{quoted(name)} is not a client's name. Use up to 64 letters, digits, - and _."
            )
        return self._folder / f"{name}.json"

    def holder(self, token: str) -> Holder | None:
        stored = self._read(name) if (name := name_in(token)) else {}
        if name and hmac.compare_digest(str(stored.get("sha256")).encode(), _hash(token).encode()):
            return Holder(name, bool(stored.get("observer")))
        return None

    def clients(self) -> list[str]:
        """While the files cannot be read, those that were there last."""
        try:
            with explained(self._folder, "read"):
                names = (file.stem for file in self._folder.glob("*.json"))
                named = filter(_NAME.fullmatch, names)
                self._clients = sorted(n for n in named if self._read(n).get("observer") is False)
        except UsageError:
            if self._clients is None:
                raise
        return self._clients

    def _read(self, name: str) -> dict[str, object]:
        try:
            return dict(json.loads(self.file_of(name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            if getattr(error, "errno", None) in _SHORTAGES:  # which revoke no token
                raise
            return {}


def _hash(token: str) -> str:
    """A token has 256 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()
