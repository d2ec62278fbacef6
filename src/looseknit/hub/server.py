"""nats-server as a child process, with the configuration that makes it a hub."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from looseknit.cluster.addresses import split_address
from looseknit.cluster.hub import subjects
from looseknit.cluster.hub.dialing import key_pair
from looseknit.errors import LooseknitError, UsageError
from looseknit.hub.certificates import as_pem, authority_certificate, server_identity
from looseknit.hub.folder import HubKeys
from looseknit.hub.place import HubPlace, route_address
from looseknit.hub.private_files import write_private
from looseknit.launching.guard import Guard

LONGEST_MESSAGE = 2 << 20

_OLDEST, _SYNCING = (2, 9), (2, 10)
_SYSTEM_FOLDERS = ("/usr/sbin", "/usr/local/sbin")  # Debian's place, and on no user's PATH
_FREEING_SECONDS, _ENDING_SECONDS = 2.0, 10.0
_HOW_TO_GET_IT = (
    "Install it with `apt install nats-server` or `brew install nats-server`, or download it from "
    "https://github.com/nats-io/nats-server/releases and name the file with --server."
)


class Program:
    def __init__(self, named: Path | None) -> None:
        folders = os.pathsep.join([os.environ.get("PATH", ""), *_SYSTEM_FOLDERS])
        found = shutil.which(named.absolute() if named else "nats-server", path=folders)
        if not found:
            missing = f"{named} is not a program" if named else "There is no nats-server"
            raise UsageError(f"{missing}, and a hub needs that one. {_HOW_TO_GET_IT}")
        self.path, said = str(Path(found).absolute()), ""
        with contextlib.suppress(OSError, subprocess.SubprocessError, UnicodeError):
            said = subprocess.run([found, "-v"], capture_output=True, text=True, timeout=10).stdout
        version = re.match(r"nats-server: v(\d+)\.(\d+)", said)
        self.version = (int(version[1]), int(version[2])) if version else (0, 0)
        if self.version < _OLDEST:
            raise UsageError(f"{found} is not nats-server 2.9 or later. {_HOW_TO_GET_IT}")


class NatsServer:
    def __init__(self, program: Program, folder: Path, keys: HubKeys, place: HubPlace) -> None:
        self._program, self._folder, self._keys, self._place = program, folder, keys, place
        self._seeds: Mapping[str, bytes] = {}

    @contextlib.contextmanager
    def running(self, seeds: Mapping[str, bytes]) -> Iterator[None]:
        """It does not outlive this process, however that ends."""
        hosts = {split_address(address, "--cluster")[0] for address in self._place.cluster}
        certificate, key = server_identity(self._keys.authority, sorted(hosts))
        authority = as_pem(authority_certificate(self._keys.authority))
        for name, text in dict(authority=authority, certificate=certificate, key=key).items():
            write_private(self._folder / f"{name}.pem", text)
        self._configure(seeds)
        self._log.touch(0o600)
        with contextlib.closing(Guard()) as guard, self._log.open("ab") as log:
            command = [self._program.path, "-c", "nats.conf"]
            self._process = process = subprocess.Popen(
                command,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
                umask=0o077,
            )
            guard.watch(process.pid)
            try:
                yield
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_ENDING_SECONDS)
                    guard.forget(process.pid)

    def admit(self, seeds: Mapping[str, bytes]) -> bool:
        """Those members, and no others. Returns whether that is a change."""
        if is_change := seeds != self._seeds:
            self._configure(seeds)
            self._process.send_signal(signal.SIGHUP)
        return is_change

    def require_alive(self) -> None:
        if self._process.poll() is not None:
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise LooseknitError(f"nats-server has ended. {self._log} ends with: {last}")

    @property
    def _log(self) -> Path:
        return self._folder / "nats.log"

    def _configure(self, seeds: Mapping[str, bytes]) -> None:
        self._seeds = seeds
        settings = configuration(self._program.version, self._keys, self._place, seeds)
        write_private(self._folder / "nats.conf", json.dumps(settings, indent=2) + "\n")


def configuration(
    version: tuple[int, int], keys: HubKeys, place: HubPlace, seeds: Mapping[str, bytes]
) -> dict[str, Any]:
    # A cluster's folders are copies, and must not share a store's identity.
    name = f"hub-{zlib.crc32(place.address.encode()):08x}" if place.cluster else "hub"
    tls = {"cert_file": "certificate.pem", "key_file": "key.pem", "timeout": 10}
    users = [{"nkey": _public(keys.own)}] + [  # never empty, which would admit anyone
        {"nkey": _public(seed), "permissions": subjects.permissions(member)}
        for member, seed in seeds.items()
    ]
    syncing = {"sync_interval": "always"} if version >= _SYNCING else {}
    settings = {
        "server_name": name,
        "listen": place.listen,
        "tls": tls,
        "authorization": {"timeout": 10, "users": users},
        "jetstream": {"store_dir": f"store/{name}"} | syncing,
        "max_payload": LONGEST_MESSAGE,
        "max_pending": 256 << 20,
        "write_deadline": "60s",
        "ping_interval": "10s",
        "ping_max": 3,
        "log_file": "nats.log",
        "log_size_limit": 16 << 20,
    }
    if place.cluster:
        settings["cluster"] = {
            "name": "looseknit",
            "listen": route_address(place.listen),
            "advertise": route_address(place.address),
            "routes": [f"nats://{route_address(other)}" for other in place.others],
            "tls": tls | {"ca_file": "authority.pem"},  # each end proves itself by it
        }
    return settings


def require_free(address: str) -> None:
    """The server of a hub that was killed a moment ago may still hold it."""
    host, port = split_address(address, "--listen")
    deadline = time.monotonic() + _FREEING_SECONDS
    while True:
        try:
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            return socket.create_server((host, port), family=family).close()
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"Cannot listen at {address}: {getattr(error, 'strerror', error)}. Give "
                    "--listen a free port, and an address of this machine or 0.0.0.0."
                ) from None
        time.sleep(0.1)


def _public(seed: bytes) -> str:
    return str(key_pair(seed).public_key.decode())
