"""A factorization machine over several hosts: time, traffic and memory. Needs root.

python benchmarks/fm_cluster.py
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from clicks import lines_of, write_clicks
from markdown_table import print_table
from namespaces import slow_network
from processes import LOOSEKNIT, Cost, measure, medians

EPOCHS = 3


def train(data: Path, hosts: int, *options: object, mbit: int | None = None) -> tuple[Cost, int]:
    """A one-thread worker on each host. Also returns the bytes that they sent."""
    run = ["--out", data.with_name("run"), "--overwrite", "--threads=1"]
    with slow_network(hosts, mbit) as network:
        job = [f"WORLD_SIZE={hosts}", f"MASTER_ADDR={network.address(0)}", "MASTER_PORT=29500"]
        command = [*job, *LOOSEKNIT, "train", "fm", data, *run, *options]
        cost = measure(*(network.command(n, ["env", f"RANK={n}", *command]) for n in range(hosts)))
        return cost, network.bytes_sent()


def speed(folder: Path, rows: int) -> None:
    data, val = (
        write_clicks(folder / "a.svm", rows, 0),
        write_clicks(folder / "v.svm", rows // 10, 1),
    )

    def run(hosts: int, mbit: int | None) -> tuple[float, ...]:
        options = ["--val", val, f"--epochs={EPOCHS}", "--early-stopping=0"]
        cost, sent = train(data, hosts, *options, mbit=mbit)
        lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
        *_, before, last = map(json.loads, lines)
        return cost.seconds, last["seconds"] - before["seconds"], sent / EPOCHS / rows, last["auc"]

    setups = {"one": (1, None), "two, loopback": (2, None), "two, 1 Gbit/s": (2, 1000)}
    run(2, None)  # fills the cache of compiled kernels
    results = medians({name: functools.partial(run, *setup) for name, setup in setups.items()})
    table = [
        [
            name,
            f"{whole:.1f}",
            f"{epoch:.2f}",
            f"{results['one'][1] / epoch:.2f}x",
            f"{sent:.0f}",
            f"{auc:.4f}",
        ]
        for name, (whole, epoch, sent, auc) in results.items()
    ]
    header = ["workers", "whole process, s", "last epoch, s", "its speed", "bytes a row", "AUC"]
    print_table(header, table)


def write_wide(path: Path, features: int) -> Path:
    """Each row has 20 features of its own, and 5 of a thousand common ones."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for first in range(0, features, 1_000_000):
            own = 1000 + np.arange(first, min(first + 1_000_000, features)).reshape(-1, 20)
            common = random.integers(200, size=(len(own), 5)) + 200 * np.arange(5)
            file.write(lines_of(common[:, 0] % 3 == 0, np.hstack([common, own]), False))
    return path


def above_idle(data: Path, hosts: int, *options: str) -> tuple[float, float]:
    """Megabytes of the largest worker: for the data's first 1,000 rows, and above that for all."""
    with data.open("rb") as lines:
        (tiny := data.with_name("tiny.svm")).write_bytes(b"".join(next(lines) for _ in range(1000)))
    runs = {path: lambda path=path: train(path, hosts, *options)[0] for path in (tiny, data)}
    results = medians(runs)
    return results[tiny][1], results[data][1] - results[tiny][1]


def memory(folder: Path, features: int) -> None:
    data = write_wide(folder / "wide.svm", features)
    results = {hosts: above_idle(data, hosts, "--epochs=2") for hosts in (1, 4)}
    table = [
        [str(hosts), f"{idle:,.0f}", f"{used:,.0f}", f"{used / results[1][1]:.0%}"]
        for hosts, (idle, used) in results.items()
    ]
    print_table(["workers", "idle MB", "each above idle, MB", "of one worker's"], table)


def budget(folder: Path, rows: int) -> None:
    """With 3,900 features, so that the model is small beside the rows."""
    random = np.random.default_rng(0)
    with (data := folder / "long.svm").open("wb") as file:
        for _ in range(rows // 10_000):
            ids = random.integers(100, size=(10_000, 39)) + 100 * np.arange(39)
            file.write(lines_of(ids[:, 0] % 3 == 0, ids, False))
    size = data.stat().st_size / 1e6
    table = [
        [
            f"{size:,.0f}",
            f"{limit:,}",
            f"{above_idle(data, 1, '--epochs=2', f'--memory={limit}MB')[1]:,.0f}",
        ]
        for limit in (4000, int(size / 5))
    ]
    print_table(["file, MB", "--memory, MB", "above idle, MB"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=20_000_000)
    parser.add_argument("--only", choices=["speed", "memory", "budget"])
    arguments = parser.parse_args()
    for part, size in (
        (speed, arguments.rows),
        (memory, arguments.features),
        (budget, arguments.rows),
    ):
        if arguments.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder), size)


if __name__ == "__main__":
    main()
