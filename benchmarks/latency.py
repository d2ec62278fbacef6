"""How long an answer takes: one row's score from `looseknit.load`, and `looseknit --help`.

python benchmarks/latency.py DATA    # which holds criteo/ and avazu/
"""

import argparse
import csv
import functools
import gzip
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from markdown_table import print_table
from processes import LOOSEKNIT, measure, medians

import looseknit


def microseconds(model: looseknit.Predictor, rows: list, threads: int) -> list[float]:
    """The median and the 99th percentile, with every thread calling as fast as it can."""

    def times(own: list) -> np.ndarray:
        return np.diff([time.perf_counter() for row in own if model.score(row) is not None])

    with ThreadPoolExecutor(threads) as pool:
        each = np.concatenate(list(pool.map(times, [rows] * threads)))
    return list(1e6 * np.percentile(each, [50, 99]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, runs = parser.parse_args().data, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, parse in {
            "criteo/train.txt.gz": list,
            "avazu/train.csv.gz": csv.DictReader,
        }.items():
            measure([*LOOSEKNIT, "train", "fm", data / name, "--out", folder, "--overwrite"])
            rows = list(parse(gzip.decompress((data / name).read_bytes()).decode().splitlines()))
            (model := looseknit.load(folder)).score(rows[0])
            for threads in (1, 4):
                runs[name, threads] = functools.partial(microseconds, model, rows, threads)
    table = [[*map(str, key), *(f"{x:,.0f}" for x in both)] for key, both in medians(runs).items()]
    print_table(["rows", "threads", "median, µs", "99th percentile, µs"], table)
    seconds, _ = medians({"help": lambda: measure([*LOOSEKNIT, "--help"])})["help"]
    print(f"looseknit --help: {seconds:.2f} s")


if __name__ == "__main__":
    main()
