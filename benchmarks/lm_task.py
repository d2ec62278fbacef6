"""`looseknit train lm` with its defaults as a compressor of WikiText-2, beside xz.

python benchmarks/lm_task.py DATA    # which holds wikitext-2.{train,valid,test}.txt.gz
"""

import argparse
import gzip
import json
import lzma
import os
import tempfile
from pathlib import Path

from markdown_table import print_table
from processes import LOOSEKNIT, measure


def xz(text: bytes) -> int:
    """The bits that `xz -9e` writes."""
    return 8 * len(lzma.compress(text, preset=9 | lzma.PRESET_EXTREME))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to training.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", choices=["valid", "test"], default="test", help="valid, to tune")
    arguments, options = parser.parse_known_args()
    files = [arguments.data / f"wikitext-2.{part}.txt.gz" for part in ("train", arguments.part)]
    with tempfile.TemporaryDirectory() as run:
        os.environ["LOOSEKNIT_CACHE"] = f"{run}/cache"  # so that the time includes tokenizing
        command = ["train", "lm", files[0], "--val", files[1], "--out", run]
        cost = measure([*LOOSEKNIT, *command, "--workers=2", "--steps=600", *options])
        scores = json.loads(Path(run, "summary.json").read_text())
    train, held_out = (gzip.decompress(file.read_bytes()) for file in files)
    primed = xz(train + held_out) - xz(train)
    print_table(
        [f"{arguments.part}, {len(held_out):,} bytes", "bits a byte"],
        [
            ["`xz -9e`", f"{xz(held_out) / len(held_out):.3f}"],
            ["`xz -9e`, after the training text", f"{primed / len(held_out):.3f}"],
            ["`train lm`", f"{scores['bits_per_byte']:.3f}"],
        ],
    )
    print(f"Training and scoring took {cost.seconds:.0f} s, and {cost.megabytes:.0f} MB a worker.")


if __name__ == "__main__":
    main()
