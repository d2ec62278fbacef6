"""Forecasting on videos of the Stanford Drone Dataset that training has not seen.

python benchmarks/drone.py DATA    # which holds SCENE/videoN/annotations.txt
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from eth_ucy import evaluate, train
from markdown_table import print_table

PARTS = ("train", "test", "train", "val")  # videos take turns, in order of name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to training.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", choices=["val", "test"], default="test", help="val, to tune")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        for number, file in enumerate(sorted(arguments.data.glob("*/*/annotations.txt*"))):
            copy = Path(name, PARTS[number % len(PARTS)], file.relative_to(arguments.data))
            copy.parent.mkdir(parents=True)
            shutil.copyfile(file, copy)
        train(Path(name), *options)
        scores = evaluate(Path(name), arguments.part)
    rows = []
    for group in (key.removesuffix("examples") for key in scores if key.endswith("examples")):
        plain, ours, best = (
            [scores[f"{group}{kind}{error}"] for error in ("ade", "fde")]
            for kind in ("cv_", "", "min_")
        )
        gain = " / ".join(f"{1 - a / b:.0%}" for a, b in zip(ours, plain, strict=True))
        pairs = [f"{ade:.1f} / {fde:.1f}" for ade, fde in (plain, ours, best)]
        title = group.replace("/", " ").strip() or "all"
        rows.append([title, f"{scores[f'{group}examples']:,}", *pairs[:2], gain, pairs[2]])
    print_table(["", "windows", "constant velocity", "looseknit", "better by", "best of 20"], rows)


if __name__ == "__main__":
    main()
