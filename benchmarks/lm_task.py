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
from namespaces import slow_network
from processes import LOOSEKNIT, Cost, measure


def xz(text: bytes) -> int:
    """The bits that `xz -9e` writes."""
    return 8 * len(lzma.compress(text, preset=9 | lzma.PRESET_EXTREME))


def on_two_workers(command: list, mbit: float | None) -> Cost:
    if mbit is None:
        return measure([*command, "--workers=2"])
    with slow_network(2, mbit) as network:
        os.environ["OMP_NUM_THREADS"] = "1"  # the hosts share this machine's cores
        hosts = ["--workers=1", "--hosts=2", f"--coordinator={network.address(0)}:29400"]
        return measure(*(network.command(host, [*command, *hosts]) for host in range(2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to training.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", choices=["valid", "test"], default="test", help="valid, to tune")
    parser.add_argument("--mbit", type=float, help="of a link between two hosts; needs root")
    arguments, options = parser.parse_known_args()
    files = [arguments.data / f"wikitext-2.{part}.txt.gz" for part in ("train", arguments.part)]
    with tempfile.TemporaryDirectory() as run:
        os.environ["LOOSEKNIT_CACHE"] = f"{run}/cache"  # so that the time includes tokenizing
        command = ["train", "lm", files[0], "--val", files[1], "--out", run]
        cost = on_two_workers([*LOOSEKNIT, *command, "--steps=600", *options], arguments.mbit)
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
