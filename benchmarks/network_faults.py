"""What a bad network costs `gossip` on four hosts in network namespaces. Needs root.

python benchmarks/network_faults.py
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from markdown_table import print_table
from namespaces import Network, slow_network

HOSTS = 4
_NO_SUCH_CARD = "02:00:00:00:00:01"


class Outcome(NamedTuple):
    longest_step: float
    """Of the workers that stayed connected."""
    mixing_after: float
    """Seconds from the repair until every worker had news of every other."""
    finishers: int
    models: int
    logs: str


@contextlib.contextmanager
def reset(network: Network, workers: list[subprocess.Popen]) -> Iterator[None]:
    for host in range(HOSTS):
        killed = _on(network, host, "ss -H -K -t state established")
        if not host and not killed:
            raise NotImplementedError("This kernel cannot close sockets for `ss -K`.")
    yield


@contextlib.contextmanager
def cut_first_host(network: Network, workers: list[subprocess.Popen]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for other in range(1, HOSTS):
            stack.enter_context(_cut(network, 0, other))
        yield


def cut_pair(network: Network, workers: list[subprocess.Popen]):
    return _cut(network, 1, 2)


@contextlib.contextmanager
def rejected_pair(network: Network, workers: list[subprocess.Popen]) -> Iterator[None]:
    _on(network, 0, f"ip route add prohibit {network.address(1)}")
    yield
    _on(network, 0, f"ip route del prohibit {network.address(1)}")


@contextlib.contextmanager
def kill_first_worker(network: Network, workers: list[subprocess.Popen]) -> Iterator[None]:
    workers[0].kill()
    yield


def play(
    fault, seconds: float, repair: bool = True, timeout: float = 10, tail: float = 8
) -> Outcome:
    """Without `repair` the fault lasts to the end, and mixing is timed from `seconds` after it."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(slow_network(HOSTS, mbit=100))
        place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = [stack.enter_context(_worker(network, r, place, timeout)) for r in range(HOSTS)]
        deadline = time.monotonic() + 120
        while len(list(place.glob("began*"))) < HOSTS and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(1)
        (striking := stack.enter_context(contextlib.ExitStack())).enter_context(
            fault(network, workers)
        )
        time.sleep(seconds)
        if repair:
            striking.close()
        repaired_at = time.time()
        (place / "repaired").touch()
        time.sleep(tail)
        (place / "end").touch()
        for worker in workers:
            worker.wait(12 * timeout)
        results = {int(f.name[-1]): json.loads(f.read_text()) for f in place.glob("result*")}
        logs = "".join(file.read_text() for file in sorted(place.glob("log*")))
    connected = [r for rank, r in results.items() if rank or fault is not cut_first_host]
    return judge(results, connected, repaired_at, logs)


def judge(
    results: dict[int, dict], connected: list[dict], repaired_at: float, logs: str
) -> Outcome:
    times = [[at for at, _ in result["steps"]] for result in connected]
    news_at = (
        next((at for at, risen in r["steps"] if all(risen[rank] for rank in results)), float("inf"))
        for r in results.values()
    )
    return Outcome(
        max((b - a for each in times for a, b in itertools.pairwise(each)), default=float("inf")),
        max(news_at, default=float("inf")) - repaired_at,
        len(results),
        len({result["checksum"] for result in results.values()}),
        logs,
    )


@contextlib.contextmanager
def _worker(network: Network, rank: int, place: Path, timeout: float) -> Iterator[subprocess.Popen]:
    script = [sys.executable, Path(__file__).with_name("network_faults_loop.py"), place, timeout]
    placement = {"RANK": rank, "WORLD_SIZE": HOSTS, "OMP_NUM_THREADS": 1}
    placement |= {"MASTER_ADDR": network.address(0), "MASTER_PORT": 29500}
    environment = os.environ | {name: str(value) for name, value in placement.items()}
    command = network.command(rank, list(map(str, script)))
    with (
        (place / f"log{rank}").open("w") as log,
        subprocess.Popen(command, env=environment, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def _cut(network: Network, one: int, other: int) -> Iterator[None]:
    """Packets vanish without a word, as they do when a distant router fails."""
    ways = [(one, network.address(other)), (other, network.address(one))]
    for host, address in ways:
        _on(network, host, f"ip neigh replace {address} lladdr {_NO_SUCH_CARD} dev eth0")
    yield
    for host, address in ways:
        _on(network, host, f"ip neigh del {address} dev eth0")


def _on(network: Network, host: int, command: str) -> str:
    line = network.command(host, command.split())
    return subprocess.run(line, check=True, capture_output=True, text=True).stdout


FAULTS = {
    "Every connection is reset": (reset, 0),
    "The coordinator's host is cut off for 5 s": (cut_first_host, 5),
    "The same for 10 s": (cut_first_host, 10),
    "The same for 45 s": (cut_first_host, 45),
    "The same for good": (cut_first_host, 0, False, 10, 20),
    "Two workers are cut from each other for good": (cut_pair, 0, False),
    "The leader has no route to one worker for 20 s": (rejected_pair, 20),
    "Worker 0, which holds the coordinator, is killed": (kill_first_worker, 0),
}


def main(play=play, faults: dict[str, tuple] = FAULTS, description: str = __doc__) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--only", default="", help="the faults with these words")
    options, rows = parser.parse_args(), []
    for name, arguments in (item for item in faults.items() if options.only in item[0]):
        longest, mixing, finishers, models, logs = play(*arguments)
        print(f"{name}\n{logs}", file=sys.stderr)
        rows.append([name, f"{longest:.2f} s", f"{mixing:.1f} s", str(finishers), str(models)])
    print_table(["fault", "longest step", "mixing again after", "finishers", "models"], rows)


if __name__ == "__main__":
    main()
