"""Who may use a hub. Keys and revocations are only ever added, so hubs agree by taking unions."""

import contextlib
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

from looseknit.cluster.hub.invitation import SEED_BYTES
from looseknit.cluster.hub.subjects import name_of
from looseknit.errors import UsageError, quoted, unknown_name
from looseknit.files.paths import explained
from looseknit.hub.private_files import write_private

_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}"
_FILE = re.compile(rf"{_NAME}_[0-9a-f]{{4}}\.(key|revoked)")
_MOST = 4096


class Members:
    """A member is a name and a suffix. One that is invited again after a revocation is new."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def seeds(self) -> dict[str, bytes]:
        """Of those that are not revoked."""
        files, seeds = self.files(), {}
        for name, text in files.items():
            member = name.partition(".")[0]
            with contextlib.suppress(ValueError):  # a damaged key admits nobody
                if f"{member}.revoked" not in files and len(bytes.fromhex(text)) == SEED_BYTES:
                    seeds[member] = bytes.fromhex(text)
        return seeds

    def revoked_within(self, seconds: float) -> list[str]:
        since = time.time() - seconds
        return [file.stem for file in self._path.glob("*.revoked") if file.stat().st_mtime > since]

    def invite(self, name: str) -> tuple[str, bytes]:
        """A name that has a key keeps it."""
        if not re.fullmatch(_NAME, name):
            raise UsageError(f"The name is {quoted(name)}. Use up to 32 of a-z, A-Z, 0-9, - and _.")
        for member, seed in self._called(name).items():
            return member, seed
        if len(taken := {file.partition(".")[0] for file in self.files()}) >= _MOST:
            raise UsageError(f"A hub has at most {_MOST:,} members. Start one in a new folder.")
        while (member := f"{name}_{secrets.token_hex(2)}") in taken:
            pass
        self.merge({f"{member}.key": (seed := secrets.token_bytes(SEED_BYTES)).hex()})
        return member, seed

    def revoke(self, name: str) -> None:
        if name not in (names := sorted({name_of(file) for file in self.files()})):
            raise unknown_name("member", name, names or ["(nobody has been invited)"])
        self.merge({f"{member}.revoked": "" for member in self._called(name)})

    def files(self) -> dict[str, str]:
        with explained(self._path, "read"):
            ours = (file for file in sorted(self._path.glob("*")) if _FILE.fullmatch(file.name))
            return {file.name: file.read_text(errors="replace") for file in ours}

    def merge(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            if _FILE.fullmatch(name) and not (self._path / name).exists():
                write_private(self._path / name, text)

    def _called(self, name: str) -> dict[str, bytes]:
        """Two hubs may each have invited it."""
        return {member: seed for member, seed in self.seeds().items() if name_of(member) == name}
