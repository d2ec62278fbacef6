"""`gossip` against `allreduce` at equal epochs, with four workers and shifted, flipped images."""

import argparse
import json
import subprocess
import sys
import tempfile
from statistics import median

from markdown_table import print_table

CASES = [
    "--model resnet18 --epochs 3",
    "--model resnet18 --optimizer adamw --epochs 3",
    "--model cnn --optimizer adamw --epochs 5",
    "--model cnn --epochs 5",
]
SEEDS = (0, 1, 2)


def accuracy(data: str, options: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "looseknit", "train", "image", data, "--out", out]
        command += ["--workers=4", "--augment=shift-flip", "--json"]
        output = subprocess.check_output([*command, *options.split()])
    print(options, output.decode(), file=sys.stderr, end="")
    return 100 * json.loads(output)["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train/ and test/, each of class folders")
    parser.add_argument("cases", nargs="*", default=CASES, help="options of `train image`")
    args = parser.parse_args()
    rows = []
    for case in args.cases:
        row, medians = [f"`{case}`"], []
        for strategy in ("gossip", "allreduce"):
            scores = [
                accuracy(args.data, f"{case} --strategy={strategy} --seed={s}") for s in SEEDS
            ]
            medians.append(median(scores))
            row.append(f"{medians[-1]:.1f} ({min(scores):.1f} to {max(scores):.1f})")
        rows.append([*row, f"{medians[0] - medians[1]:+.1f}"])
    print_table(["options", "gossip, %", "allreduce, %", "difference"], rows)


if __name__ == "__main__":
    main()
