"""From a file to a saved factorization machine, against xLearn and Vowpal Wabbit.

pip install wheel setuptools vowpalwabbit && pip install --no-build-isolation xlearn==0.40a1
python benchmarks/fm.py
"""

import argparse
import functools
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from clicks import new_numbers, write_clicks
from markdown_table import print_table
from processes import LOOSEKNIT, Cost, measure, medians
from sklearn.metrics import log_loss

DIM, EPOCHS = 16, 3
XLEARN_GRID = [
    dict(normalise=normalise, lr=lr, penalty=penalty)
    for normalise, rates in ((True, (0.1, 0.2, 0.5)), (False, (0.005, 0.01, 0.02)))
    for lr, penalty in itertools.product(rates, (2e-5, 2e-3))
]
VW_RATES = (0.02, 0.05, 0.1)

_XLEARN = """
import json, sys, xlearn
model, data, out, options = xlearn.create_fm(), sys.argv[2], sys.argv[3], json.loads(sys.argv[1])
if not options.pop("normalise"):
    model.disableNorm()
if len(sys.argv) > 4:
    model.setTest(data)
    model.setSigmoid()
    model.predict(out, sys.argv[4])
else:
    model.setTrain(data)
    model.setQuiet()
    model.fit({"task": "binary", "lambda": options.pop("penalty"), **options}, out)
"""


class Contest:
    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.numbers = folder, new_numbers()
        for seed, (part, size) in enumerate(
            dict(train=rows, val=rows // 10, test=rows // 10).items()
        ):
            write_clicks(folder / f"{part}.svm", size, seed, numbers=self.numbers)
            write_clicks(folder / f"{part}.vw", size, seed, for_vw=True, numbers=self.numbers)

    def ours(self, threads: int, data: str = "train.svm", epochs: int = EPOCHS) -> Cost:
        options = [f"--dim={DIM}", f"--epochs={epochs}", "--val-share=0", f"--threads={threads}"]
        run = ["--out", self.folder / "run", "--overwrite"]
        return measure([*LOOSEKNIT, "train", "fm", self.folder / data, *options, *run])

    def our_loss(self, part: str) -> float:
        files = [self.folder / "run", self.folder / f"{part}.svm", "--out", self.folder / "p.csv"]
        measure([*LOOSEKNIT, "predict", *files])
        return self._loss(part, np.loadtxt(self.folder / "p.csv", skiprows=1))

    def xlearn(self, threads: int, settings: dict, cached: bool = False) -> Cost:
        if not cached:
            (self.folder / "train.svm.bin").unlink(missing_ok=True)
        options = json.dumps(settings | dict(k=DIM, epoch=EPOCHS, nthread=threads))
        files = [self.folder / "train.svm", self.folder / "xlearn.model"]
        return measure([sys.executable, "-c", _XLEARN, options, *files])

    def xlearn_loss(self, part: str, settings: dict) -> float:
        files = [self.folder / name for name in (f"{part}.svm", "xlearn.model", "p.txt")]
        measure([sys.executable, "-c", _XLEARN, json.dumps(settings), *files])
        return self._loss(part, np.loadtxt(files[-1]))

    def vw(self, rate: float) -> Cost:
        """One pass of a linear model. It parses on a second thread."""
        options = ["--ftrl", f"--ftrl_alpha={rate}", "--loss_function=logistic", "-b", 22]
        return self._vw("train", *options, "-f", self.folder / "vw.model")

    def vw_loss(self, part: str) -> float:
        self._vw(part, "-t", "-i", self.folder / "vw.model", "-p", self.folder / "p.txt")
        return self._loss(part, 1 / (1 + np.exp(-np.loadtxt(self.folder / "p.txt"))))

    def _vw(self, part: str, *options: object) -> Cost:
        data = self.folder / f"{part}.vw"
        return measure([sys.executable, "-m", "vowpalwabbit", "--quiet", "-d", data, *options])

    def _loss(self, part: str, predictions: np.ndarray) -> float:
        with (self.folder / f"{part}.svm").open() as lines:
            labels = [line[0] == "1" for line in lines]
        return log_loss(labels, np.nan_to_num(predictions, nan=0.5))


def against_peers(contest: Contest) -> None:
    def xlearn_on_val(settings: dict) -> float:
        contest.xlearn(2, settings, cached=True)
        print(f"xLearn, {settings}: {(loss := contest.xlearn_loss('val', settings)):.4f}")
        return loss

    def vw_on_val(rate: float) -> float:
        contest.vw(rate)
        return contest.vw_loss("val")

    best, rate = min(XLEARN_GRID, key=xlearn_on_val), min(VW_RATES, key=vw_on_val)
    print(f"Best on the validation rows: xLearn {best}; Vowpal Wabbit's rate {rate}\n")
    runs = {}
    for t in (1, 2):
        runs["looseknit", t] = lambda t=t: (*contest.ours(t), contest.our_loss("test"))
        runs["xLearn", t] = lambda t=t: (
            *contest.xlearn(t, best),
            contest.xlearn_loss("test", best),
        )
    runs["looseknit, one epoch", 2] = lambda: (*contest.ours(2, epochs=1), contest.our_loss("test"))
    runs["Vowpal Wabbit, linear, one pass", 2] = lambda: (
        *contest.vw(rate),
        contest.vw_loss("test"),
    )
    results = medians(runs)
    rows = [
        [
            name,
            str(t),
            f"{s:.1f}",
            f"{results['xLearn', t][0] / s:.1f}x",
            f"{mb:,.0f}",
            f"{loss:.4f}",
        ]
        for (name, t), (s, mb, loss) in results.items()
    ]
    print_table(["", "threads", "seconds", "against xLearn", "peak MB", "test logloss"], rows)


def by_size(contest: Contest, rows: int) -> None:
    sizes = {"tiny.svm": 1000, "train.svm": rows, "large.svm": 10 * rows}
    for name in ("tiny.svm", "large.svm"):
        write_clicks(contest.folder / name, sizes[name], seed=3, numbers=contest.numbers)
    results = medians({name: functools.partial(contest.ours, 2, name) for name in sizes})
    table = [
        [f"{sizes[name]:,}", f"{seconds:.2f}", f"{1e6 * seconds / sizes[name]:.2f}", f"{mb:,.0f}"]
        for name, (seconds, mb) in results.items()
    ]
    print_table(["rows", "seconds", "µs a row", "peak MB"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["peers", "sizes"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        contest = Contest(Path(folder), arguments.rows)
        contest.ours(2)  # fills the cache of compiled kernels
        if arguments.only != "sizes":
            against_peers(contest)
        if arguments.only != "peers":
            by_size(contest, arguments.rows)


if __name__ == "__main__":
    main()
