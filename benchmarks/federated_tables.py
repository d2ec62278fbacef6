"""a9a over five uneven sites: beside pooled training, under privacy, and with a site that lies.

python benchmarks/federated_tables.py FOLDER_WITH_A9A [--validate]

With --validate it scores rows set aside from the training file, to choose settings by.
"""

import argparse
import json
import logging
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from tables import read_a9a

from looseknit.cli import main
from looseknit.federated import simulate
from looseknit.federated.site import Site

SHARES = [0.40, 0.25, 0.17, 0.12, 0.06]
TILTS = [1.0, 0.6, 1.5, 0.5, 1.8]
"""How much likelier a positive row is to go to each site."""
PRIVATE = dict(dp_unit="example", batch_size=512, lr=0.02, rounds=5, secure=True)
SET_ASIDE, PUBLIC = 3000, 200


def write_sites(source, folder, validate):
    random = np.random.default_rng(0)
    rows = random.permutation(read_a9a(source / "a9a.gz"))
    aside, public, rows = np.split(rows, [SET_ASIDE, SET_ASIDE + PUBLIC])
    tilted = np.multiply(SHARES, TILTS) / np.dot(SHARES, TILTS)
    draws = [random.choice(5, len(rows), p=chances) for chances in (tilted, SHARES)]
    owners = np.where(rows[:, -1] > 0, *draws)
    tables = {f"site{n}": rows[owners == n] for n in range(5)}
    for name, own in tables.items():
        print(f"{name}: {len(own):,} rows, {np.mean(own[:, -1] > 0):.0%} positive")
    tables |= {"sample": public, "scored": aside if validate else read_a9a(source / "a9a.t.gz")}
    header = ",".join([*(f"x{n}" for n in range(123)), "y"])
    for name, own in tables.items():
        np.savetxt(folder / f"{name}.csv", own, "%d", ",", header=header, comments="")
    return [folder / f"site{n}.csv" for n in range(5)]


def lying(rows):
    """The site with so many rows sends its update reversed, and ten times as large."""
    honest = Site._bounded

    def bounded(self, update):
        lie = update._replace(change=-10 * update.change)
        return honest(self, lie if update.examples == rows else update)

    return mock.patch.object(Site, "_bounded", bounded)


def measure(sites, folder, seeds):
    def federated(**options):
        place = dict(out=folder / "run", overwrite=True, val=folder / "scored.csv", device="cpu")
        return simulate("table", sites, model="linear", **place | options)

    def show(name, *runs):
        each = [run["accuracy"] for run in runs]
        auc, spread = statistics.mean(r["auc"] for r in runs), f"{min(each):.4f} to {max(each):.4f}"
        print(f"{name}: accuracy {statistics.mean(each):.4f} ({spread}), auc {auc:.4f}", flush=True)

    show("federated", federated(secure=True))
    sample = str(folder / "sample.csv")
    for budget in (1, 3, 8):
        runs = (
            federated(dp_epsilon=budget, sample=sample, seed=n, **PRIVATE) for n in range(seeds)
        )
        show(f"ε = {budget}", *runs)
    with lying(len(sites[1].read_text().splitlines()) - 1):
        show("a liar, median", federated(aggregate="median"))
        # A simulation adds plain updates up without messages, so the liar needs the secure sum.
        with mock.patch("looseknit.training.probe.Probe.is_far_worse", return_value=False):
            show("a liar, mean", federated(secure=True))
    options = ["--model=linear", "--val-every=0", "--device=cpu", f"--out={folder / 'pooled'}"]
    main(["train", "table", *map(str, sites), f"--val={folder / 'scored.csv'}", *options])
    show("pooled", json.loads((folder / "pooled/summary.json").read_text()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--validate", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        sites = write_sites(given.source, Path(name), given.validate)
        measure(sites, Path(name), seeds=1 if given.validate else 5)
