"""A factorization machine over several hosts: time, traffic, accuracy and memory. Needs root.

python benchmarks/fm_cluster.py DATA    # which holds criteo/
"""

import argparse
import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from clicks import lines_of, write_clicks
from markdown_table import print_table
from namespaces import slow_network
from processes import LOOSEKNIT, Cost, measure, medians

EPOCHS, TIMED_EPOCHS = 3, 8


def train(data: Path, hosts: int, *options: object, mbit: int | None = None) -> tuple[Cost, int]:
    """A one-thread worker on each host. Also returns the bytes that they sent."""
    run = ["--out", data.with_name("run"), "--overwrite", "--threads=1"]
    with slow_network(hosts, mbit) as network:
        job = [f"WORLD_SIZE={hosts}", f"MASTER_ADDR={network.address(0)}", "MASTER_PORT=29500"]
        command = [*job, *LOOSEKNIT, "train", "fm", data, *run, *options]
        cost = measure(*(network.command(n, ["env", f"RANK={n}", *command]) for n in range(hosts)))
        return cost, network.bytes_sent()


def generated(folder: Path, rows: int) -> list[Path]:
    parts = ("a.svm", rows), ("v.svm", rows // 10)
    return [write_clicks(folder / name, size, seed) for seed, (name, size) in enumerate(parts)]


def for_epochs(epochs: int, val: Path) -> list[object]:
    return ["--val", val, f"--epochs={epochs}", "--early-stopping=0"]


def metrics(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def speed(folder: Path, rows: int) -> None:
    """An epoch, with its validation, is the median of all but the first."""
    data, val = generated(folder, rows)
    _, at_first = train(data, 2, *for_epochs(1, val))  # also fills the cache of compiled kernels

    def run(hosts: int, mbit: int | None) -> tuple[float, ...]:
        cost, sent = train(data, hosts, *for_epochs(TIMED_EPOCHS, val), mbit=mbit)
        later = np.diff([epoch["seconds"] for epoch in metrics(folder / "run")])
        return cost.seconds, np.median(later), max(sent - at_first, 0) / len(later)

    setups = {"one": (1, None), "two, loopback": (2, None), "two, 1 Gbit/s": (2, 1000)}
    results = medians({name: functools.partial(run, *setup) for name, setup in setups.items()})
    one = results["one"][1]
    table = [
        [name, f"{whole:.1f}", f"{epoch:.2f}", f"{one / epoch:.2f}x", f"{sent / rows:.0f}"]
        for name, (whole, epoch, sent) in results.items()
    ]
    print_table(["workers", "whole process, s", "an epoch, s", "its speed", "bytes a row"], table)
    print(f"Loading and the first epoch send {at_first / rows:.0f} bytes a row.")


def accuracy(folder: Path, rows: int, real: Path) -> None:
    """Validation AUC after as many epochs, and on the generated rows, the last epoch's bytes."""
    data, val = generated(folder, rows)
    criteo = Path(shutil.copy(real / "criteo/train.txt.gz", folder))
    table = []
    for hosts in (1, 2, 4, 8, 16):
        table.append([str(hosts)])
        for source, held in (criteo, real / "criteo/test.txt.gz"), (data, val):
            _, sent = train(source, hosts, *for_epochs(EPOCHS, held))
            table[-1].append(f"{metrics(folder / 'run')[-1]['auc']:.4f}")
        _, before = train(data, hosts, *for_epochs(EPOCHS - 1, val))
        table[-1].append(f"{(sent - before) / rows:.0f}")
    print_table(["workers", "Criteo", "generated", "bytes a row"], table)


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
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=20_000_000)
    parser.add_argument("--only", choices=["speed", "accuracy", "memory", "budget"])
    arguments = parser.parse_args()
    for part, *given in (
        (speed, arguments.rows),
        (accuracy, arguments.rows, arguments.data.absolute()),
        (memory, arguments.features),
        (budget, arguments.rows),
    ):
        if arguments.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder), *given)


if __name__ == "__main__":
    main()
