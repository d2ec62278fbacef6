"""A hub's folder: `keys/` and `members/`, which last, and `server/`, which is nats-server's."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from looseknit.cluster.hub.invitation import SEED_BYTES, Invitation
from looseknit.errors import UsageError
from looseknit.files.paths import explained
from looseknit.hub.certificates import as_der, authority_certificate
from looseknit.hub.members import Members
from looseknit.hub.place import HubPlace
from looseknit.hub.private_files import write_private

FORMAT_VERSION = 1
OWN_NAME = "hub"
"""No member's, as those have a suffix."""

_STARTING_SECONDS = 3.0


class HubKeys(NamedTuple):
    authority: bytes
    own: bytes
    """For the hubs' own connections."""


class HubFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.server, self.members = path, path / "server", Members(path / "members")
        self._keys, self._place = path / "keys" / "hub.json", path / "keys" / "place.json"

    def keys(self) -> HubKeys | None:
        with self._reading(self._keys) as stored:
            return HubKeys(*(_seed(stored[name]) for name in HubKeys._fields)) if stored else None

    def create_keys(self) -> HubKeys:
        if any(folder.exists() for folder in (self.server, self.path / "members")):
            raise UsageError(
                f"{self.path} has no {self._keys.name} in keys/, but other parts of a hub. Restore "
                "that file, or name a new folder and invite everyone again."
            )
        keys = HubKeys(secrets.token_bytes(SEED_BYTES), secrets.token_bytes(SEED_BYTES))
        _write(self._keys, {name: seed.hex() for name, seed in keys._asdict().items()})
        return keys

    def place(self) -> HubPlace | None:
        with self._reading(self._place) as stored:
            if not stored:
                return None
            return HubPlace(stored["listen"], stored["address"], tuple(stored["cluster"]))

    def remember(self, place: HubPlace) -> None:
        _write(self._place, place._asdict())

    def require_hub(self) -> tuple[HubKeys, HubPlace]:
        """It may have been started in the background a moment ago."""
        deadline = time.monotonic() + _STARTING_SECONDS
        while not ((keys := self.keys()) and (place := self.place())):
            if time.monotonic() > deadline:
                raise UsageError(
                    f"{self.path} is no hub's folder. Run `looseknit hub` on it first."
                )
            time.sleep(0.1)
        return keys, place

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with explained(self.path, "written"):
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                file = stack.enter_context((self.path / ".hub.lock").open("ab"))
            try:
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                raise HubRunningError(f"A hub is running on {self.path} already.") from None
            yield

    def is_running(self) -> bool:
        with contextlib.suppress(HubRunningError), self.locked():
            return False
        return True

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[dict[str, Any]]:
        """Empty if there is no such file."""
        with explained(path, "read"):
            text = path.read_bytes() if path.exists() else None
        try:
            stored = json.loads(text) if text is not None else {}
            if text is not None and stored["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{path} is from a later looseknit. Upgrade to read it.")
            yield stored
        except UsageError:
            raise
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"{path} is damaged, or is not a looseknit hub's.") from None


class HubRunningError(UsageError):
    pass


def invitation_for(
    member: str, seed: bytes, keys: HubKeys, addresses: tuple[str, ...]
) -> Invitation:
    return Invitation(member, addresses, as_der(authority_certificate(keys.authority)), seed)


def _seed(text: str) -> bytes:
    if len(seed := bytes.fromhex(text)) != SEED_BYTES:
        raise ValueError
    return seed


def _write(path: Path, values: dict[str, Any]) -> None:
    write_private(path, json.dumps({"format_version": FORMAT_VERSION} | values, indent=2) + "\n")
