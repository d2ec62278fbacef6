"""The one string that a member is given: where the hub is, its certificate, and a key."""

import base64
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from looseknit.cluster.addresses import split_address
from looseknit.errors import UsageError

INVITE_VARIABLE = "LOOSEKNIT_INVITE"
SEED_BYTES = 32

SCHEME = "looseknit://"
_ADDRESS = r"[\w.:\[\]-]+:\d+"
_FORM = re.compile(rf"{SCHEME}([\w-]+):([\w-]+)@({_ADDRESS}(?:,{_ADDRESS})*)", re.ASCII)
_NO_SPACES = dict.fromkeys(b" \t\r\n")
_LONGEST_FILE = 1 << 16


@dataclass(frozen=True)
class Invitation:
    member: str
    """Its name, with a suffix that no other key of that name has."""
    addresses: tuple[str, ...]
    authority: bytes = field(repr=False)
    """The only certificate that is trusted, in DER."""
    seed: bytes = field(repr=False)

    def encode(self) -> str:
        """The addresses are outside the checksum, so that a tunnel's can be put in their place."""
        body = self.seed + self.authority
        secret = base64.urlsafe_b64encode(body + _checksum(self.member, body)).rstrip(b"=")
        return f"{SCHEME}{self.member}:{secret.decode()}@{','.join(self.addresses)}"

    @classmethod
    def decode(cls, text: str, source: str) -> "Invitation":
        """Mail may have wrapped its lines. No message shows any of it."""
        found = _FORM.search(re.sub(r"\s*\n\s*\n", ";", text).translate(_NO_SPACES))
        try:
            data = base64.urlsafe_b64decode(f"{found[2]}==") if found else b""
        except ValueError:
            data = b""
        body, checksum = data[:-4], data[-4:]
        if not found or checksum != _checksum(found[1], body):
            raise UsageError(
                f"{source} holds no invitation, or a damaged one. Copy all that `looseknit "
                f"invite` printed, from {SCHEME} to the port."
            )
        addresses = tuple(found[3].split(","))
        for address in addresses:
            split_address(address, f"The hub's address in {source}")
        return cls(found[1], addresses, body[SEED_BYTES:], body[:SEED_BYTES])

    @property
    def where(self) -> str:
        return ", ".join(self.addresses)


def find_invitation(
    given: "str | os.PathLike[str] | None", environ: Mapping[str, str] = os.environ
) -> Invitation | None:
    """`given`, or else the variable, is the string or a file that holds it."""
    if given is None and not environ.get(INVITE_VARIABLE):
        return None
    source, text = (
        (INVITE_VARIABLE, environ[INVITE_VARIABLE]) if given is None else ("--invite", given)
    )
    if SCHEME in str(text):
        return Invitation.decode(str(text), source)
    try:
        with Path(text).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
            return Invitation.decode(file.read(_LONGEST_FILE), f"The file {text}")
    except (OSError, RuntimeError):
        raise UsageError(
            f"{source} is neither an invitation, which begins with {SCHEME}, nor a file that can "
            "be read. The hub's owner prints one with `looseknit invite`."
        ) from None


def refusal_of(user_of_gloo: str) -> UsageError:
    return UsageError(
        f"{user_of_gloo} cannot run through a hub: it sends by gloo, which needs every worker to "
        f"reach every other. Use another strategy, or --coordinator with no {INVITE_VARIABLE}."
    )


def _checksum(member: str, body: bytes) -> bytes:
    return zlib.crc32(member.encode() + body).to_bytes(4)
