"""What `--init-from` does to a model's test score, by the size and kind of the day's rows.

python benchmarks/fm_updates.py DATA    # which holds criteo/ and ml-latest-small/
"""

import argparse
import contextlib
import gzip
import io
import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from markdown_table import print_table

from looseknit import cli

DAYS, DAY = 30, 250
SIZES = 10, 250, 5000


def run(*arguments: object) -> str:
    with (
        contextlib.redirect_stdout(out := io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        if cli.main(list(map(str, arguments))):
            raise RuntimeError(f"{arguments} failed.")
    return out.getvalue()


@dataclass
class Log:
    file: Path
    header: str
    rows: list[str]
    test: Path
    figure: str
    of_one_class: list[str]
    """What rows of one label have in them."""

    def train(self, rows: list[str], name: str, *options: object) -> Path:
        self.file.write_text(self.header + "".join(rows))
        out = self.file.with_name(name)
        run("train", "fm", self.file, "--out", out, "--overwrite", "--threads=1", *options)
        return out

    def score(self, model: Path) -> float:
        return json.loads(run("evaluate", model, self.test, "--json"))[self.figure]

    def scores(self, solver: str) -> list[float]:
        old, new = self.rows[: -DAYS * DAY], self.rows[-DAYS * DAY :]
        base = latest = self.train(old, "base", "--solver", solver)

        def after(rows: list[str]) -> float:
            return self.score(self.train(rows, "day", "--init-from", base))

        alike = [[row for row in new if mark in f"\n{row}"] for mark in self.of_one_class]
        lopsided = [after(rows[:size]) for rows in alike for size in SIZES]
        for day in range(DAYS):
            latest = self.train(new[day * DAY :][:DAY], f"chain{day % 2}", "--init-from", latest)
        anew = self.train(self.rows, "anew", "--solver", solver)
        worst = min(lopsided) if self.figure == "auc" else max(lopsided)
        sized = [after(new[:size]) for size in SIZES]
        return [self.score(base), *sized, worst, self.score(latest), self.score(anew)]


def lines(path: Path) -> list[str]:
    return gzip.decompress(path.read_bytes()).decode().splitlines(keepends=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    random.Random(0).shuffle(clicks := lines(data / "criteo/train.txt.gz"))
    header, *ratings = lines(data / "ml-latest-small/ratings.csv.gz")
    with tempfile.TemporaryDirectory() as name:
        (test := Path(name, "held.csv")).write_text(header + "".join(ratings[9::10]))
        del ratings[9::10]
        ratings.sort(key=lambda row: int(row.split(",")[3]))
        criteo = clicks, data / "criteo/test.txt.gz", "auc", ["\n0\t", "\n1\t"]
        logs = {
            "Criteo, AUC": Log(Path(name, "rows.txt"), "", *criteo),
            "MovieLens, RMSE": Log(
                Path(name, "rows.csv"), header, ratings, test, "rmse", [",3.0,", ",5.0,"]
            ),
        }
        table = [
            [title, f"`{solver}`", *(f"{score:.4f}" for score in log.scores(solver))]
            for title, log in logs.items()
            for solver in ("sgd", "lbfgs", "bcd")
        ]
    sizes = [f"{size:,} new rows" for size in SIZES]
    print_table(
        [
            "",
            "solver",
            "before",
            *sizes,
            "worst day of one label",
            f"{DAYS} days of {DAY}",
            "trained anew",
        ],
        table,
    )


if __name__ == "__main__":
    main()
