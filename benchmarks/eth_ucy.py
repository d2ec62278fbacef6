"""Forecasting on ETH/UCY, leaving one scene out.

python benchmarks/eth_ucy.py DATA    # which holds biwi_eth.txt and the other seven files
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from markdown_table import print_table
from processes import LOOSEKNIT, measure

FILES = {  # its test scene, and the frame at which its validation part begins
    "biwi_eth": ("eth", 10240),
    "biwi_hotel": ("hotel", 14400),
    "students001": ("univ", 3550),
    "students003": ("univ", 4320),
    "crowds_zara01": ("zara1", 7110),
    "crowds_zara02": ("zara2", 8420),
    "crowds_zara03": (None, 6030),
    "uni_examples": (None, 5940),
}
SCENES = ["eth", "hotel", "univ", "zara1", "zara2"]


def write_fold(data: Path, folder: Path, left_out: str) -> Path:
    for name, (scene, cut) in FILES.items():
        rows = np.loadtxt(next(data.glob(f"{name}.txt*")))
        early = rows[:, 0] < cut
        parts = {"test": rows} if scene == left_out else {"train": rows[early], "val": rows[~early]}
        for part, chosen in parts.items():
            (folder / part).mkdir(parents=True, exist_ok=True)
            np.savetxt(folder / part / f"{name}.txt", chosen, "%.12g", "\t")
    return folder


def train(fold: Path, *options: str) -> float:
    """Returns the seconds that it took."""
    command = [*LOOSEKNIT, "train", "tracks", fold, *options, "--out", fold / "run", "--overwrite"]
    return measure(command).seconds


def evaluate(fold: Path, part: str, *options: str) -> dict[str, float]:
    command = [*LOOSEKNIT, "evaluate", fold / "run", fold / part, *options, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def row(title: str, scores: list[dict[str, float]], prefix: str) -> list[str]:
    pairs = [(each[f"{prefix}ade"], each[f"{prefix}fde"]) for each in scores]
    return [title, *(f"{ade:.3f} / {fde:.3f}" for ade, fde in [*pairs, np.mean(pairs, axis=0)])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to training.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=["attention", "pooling", "naive"])
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    parser.add_argument("--part", choices=["val", "test"], default="test", help="val, to tune")
    arguments, options = parser.parse_known_args()
    tables, notes = {1: [], 2: []}, []
    with tempfile.TemporaryDirectory() as folder:
        folds = [write_fold(arguments.data, Path(folder, s), s) for s in arguments.scenes]
        for model in arguments.models:
            longest = max(train(fold, "--model", model, *options) for fold in folds)
            for least, rows in tables.items():
                scores = [evaluate(fold, arguments.part, f"--min-agents={least}") for fold in folds]
                rows += [] if rows else [row("constant velocity", scores, "cv_")]
                rows.append(row(model, scores, ""))
                rows += [row("best of 20", scores, "min_")] if model == "attention" else []
            ours, plain = (np.mean([s[f"{x}collisions"] for s in scores]) for x in ("", "cv_"))
            notes.append([model, f"{longest:.0f}", f"{ours:.1%}", f"{plain:.1%}"])
    for least, rows in tables.items():
        print_table([f"--min-agents {least}", *arguments.scenes, "mean"], rows)
    print_table(["", "longest fold, s", "collisions", "of constant velocity"], notes)


if __name__ == "__main__":
    main()
