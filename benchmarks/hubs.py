"""`looseknit hub` in the background, for benchmarks and tests."""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from looseknit.hub.folder import HubFolder, invitation_for

_READY_SECONDS = 60


class Hub:
    def __init__(
        self, folder: Path, listen: str, *options: str, prefix: Sequence[str] = ()
    ) -> None:
        """`prefix` may put it in a network namespace."""
        self.folder, self.listen, self._log = folder / "hub", listen, folder / "hub.log"
        command = [sys.executable, "-m", "looseknit", "hub", str(self.folder), "--listen", listen]
        self._command = [*prefix, *command, *options]
        folder.mkdir(parents=True, exist_ok=True)

    def start(self) -> "Hub":
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stderr=log)
        return self

    def wait(self, words: str = "is ready") -> "Hub":
        deadline = time.monotonic() + _READY_SECONDS
        while words not in self._log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The hub did not start: {self._log.read_text()}")
            time.sleep(0.05)
        return self

    def invite(self, name: str) -> str:
        keys, place = (folder := HubFolder(self.folder)).require_hub()
        return invitation_for(*folder.members.invite(name), keys, place.addresses).encode()

    def server(self) -> psutil.Process:
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if child.name() == "nats-server")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "Hub":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()
