"""`train fm` with no options, on real clicks, census rows and ratings.

python benchmarks/fm_accuracy.py DATA    # which holds criteo/, avazu/, a9a/ and ml-latest-small/
"""

import argparse
import gzip
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from markdown_table import print_table
from processes import LOOSEKNIT, measure


def split(table: Path, folder: Path, is_test: Callable[[int, int], bool]) -> list[Path]:
    """`is_test` takes a row's number, from 1, and how many there are."""
    header, *rows = gzip.decompress(table.read_bytes()).splitlines(keepends=True)
    paths = [folder / f"{table.parent.name}-{part}.csv" for part in ("train", "test")]
    for path, side in zip(paths, (False, True), strict=True):
        kept = (row for n, row in enumerate(rows, start=1) if is_test(n, len(rows)) == side)
        path.write_bytes(header + b"".join(kept))
    return paths


def score(train: Path, test: Path, run: Path, figure: str, *options: str) -> float:
    measure([*LOOSEKNIT, "train", "fm", train, "--out", run, "--overwrite", *options])
    output = subprocess.check_output([*LOOSEKNIT, "evaluate", run, test, "--json"])
    return json.loads(output)[figure]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        avazu = split(data / "avazu/train.csv.gz", folder, lambda n, size: n > 0.8 * size)
        ratings = split(data / "ml-latest-small/ratings.csv.gz", folder, lambda n, _: n % 10 == 0)
        for title, figure, (train, test) in [
            ("Criteo", "auc", (data / "criteo/train.txt.gz", data / "criteo/test.txt.gz")),
            ("Avazu", "auc", avazu),
            ("a9a", "auc", (data / "a9a/a9a.gz", data / "a9a/a9a.t.gz")),
            ("MovieLens", "rmse", ratings),
        ]:
            rows.append([f"{title}, {figure.upper()}"])
            for workers in (1, 2):
                options = [[f"--workers={workers}", f"--seed={seed}"] for seed in range(3)]
                scores = [score(train, test, folder / "run", figure, *o) for o in options]
                rows[-1].append(f"{statistics.median(scores):.4f}")
    print_table(["", "one worker", "two workers"], rows)


if __name__ == "__main__":
    main()
