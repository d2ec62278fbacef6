"""Three hosts, each behind a NAT of its own that lets it reach only the hub. Needs root.

python benchmarks/hub_faults.py
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import network_faults
from hubs import Hub
from namespaces import Network, behind_nat, slow_network

HOSTS, PORT = 3, 4443


@contextlib.contextmanager
def kill_hub(network: Network, hubs: list[Hub]) -> Iterator[None]:
    hubs[0].kill()
    yield
    hubs[0].start()


@contextlib.contextmanager
def forget_connections(network: Network, hubs: list[Hub]) -> Iterator[None]:
    for router in range(HOSTS):
        subprocess.run(
            network.command(router, ["conntrack", "-F"]), check=True, capture_output=True
        )
    yield


@contextlib.contextmanager
def power_off_busiest_hub(network: Network, hubs: list[Hub]) -> Iterator[None]:
    def clients(index: int) -> int:
        line = network.command(HOSTS + index, ["ss", "-Ht", f"sport = {PORT}"])
        return subprocess.run(line, check=True, capture_output=True).stdout.count(b"\n")

    index = max(range(len(hubs)), key=clients)
    subprocess.run(
        network.command(HOSTS + index, ["ip", "link", "set", "eth0", "down"]), check=True
    )
    hubs[index].kill()
    yield


def play(fault, seconds: float, count: int = 1, tail: float = 12) -> network_faults.Outcome:
    """With `count` hubs. Mixing is timed from `seconds` after the fault begins."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(slow_network(HOSTS, mbit=100, servers=count))
        place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        addresses = [network.address(HOSTS + index) for index in range(count)]
        hubs = stack.enter_context(_hubs(network, place, addresses))
        launchers = []
        for host in range(HOSTS):
            home = stack.enter_context(behind_nat(network, host, addresses))
            launchers.append(
                stack.enter_context(_launcher(home, hubs[0].invite(f"h{host}"), place))
            )
        deadline = time.monotonic() + 120
        while len(list(place.glob("began*"))) < HOSTS and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(1)
        with fault(network, hubs):
            time.sleep(seconds)
        repaired_at = time.time()
        (place / "repaired").touch()
        time.sleep(tail)
        (place / "end").touch()
        codes = [launcher.wait(120) for launcher in launchers]
        results = {int(f.name[-1]): json.loads(f.read_text()) for f in place.glob("result*")}
        logs = "".join(file.read_text() for file in sorted(place.glob("log*")))
    outcome = network_faults.judge(results, list(results.values()), repaired_at, logs)
    return outcome._replace(finishers=min(outcome.finishers, codes.count(0)))


@contextlib.contextmanager
def _hubs(network: Network, place: Path, hosts: list[str]) -> Iterator[list[Hub]]:
    addresses, hubs = [f"{host}:{PORT}" for host in hosts], []
    cluster = [f"--cluster={','.join(addresses)}"] * (len(hosts) > 1)
    with contextlib.ExitStack() as stack:
        for index, address in enumerate(addresses):
            hub = Hub(
                place / f"hub{index}", address, *cluster, prefix=network.command(HOSTS + index, [])
            )
            if hubs:
                shutil.copytree(hubs[0].wait("Waiting").folder / "keys", hub.folder / "keys")
            hubs.append(stack.enter_context(hub))
        yield [hub.wait() for hub in hubs]


@contextlib.contextmanager
def _launcher(home: str, invitation: str, place: Path) -> Iterator[subprocess.Popen]:
    script = [Path(__file__).with_name("network_faults_loop.py"), place, 10]
    command = [sys.executable, "-m", "looseknit", "launch", f"--hosts={HOSTS}", *map(str, script)]
    environment = os.environ | {"LOOSEKNIT_INVITE": invitation, "OMP_NUM_THREADS": "1"}
    with (
        (place / f"log-{home}").open("w") as log,
        subprocess.Popen(
            ["ip", "netns", "exec", home, *command], env=environment, stderr=log
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


FAULTS = {
    "The hub is killed, and started again after 15 s": (kill_hub, 15),
    "Every NAT forgets its connections": (forget_connections, 0),
    "Of three hubs, the busiest loses power for good": (power_off_busiest_hub, 0, 3),
}

if __name__ == "__main__":
    network_faults.main(play, FAULTS, __doc__)
