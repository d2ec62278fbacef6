"""Every strategy's accuracy and step time on Fashion-MNIST, with its defaults. Needs root."""

import argparse
from pathlib import Path
from statistics import median

from fashion_runs import SEEDS, STEPS_AN_EPOCH, run, step_ms
from markdown_table import print_table

from looseknit.strategies.registry import STRATEGIES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's IDX files")
    data = parser.parse_args().data
    trained = {name: run(data, name, "1 Gbit/s", 2 * STEPS_AN_EPOCH) for name in STRATEGIES}
    paces = [{name: step_ms(data, name, "100 Mbit/s") for name in STRATEGIES} for _ in SEEDS]
    print_table(
        ["strategy", "accuracy, %", "MB a step", "ms a step, 1 Gbit/s", "ms a step, 100 Mbit/s"],
        [
            [
                f"`{name}`",
                f"{100 * result['accuracy']:.1f}",
                f"{result['megabytes'] / result['steps']:.2f}",
                f"{result['step_ms']:.0f}",
                f"{median(pace[name] for pace in paces):.0f}",
            ]
            for name, result in trained.items()
        ],
    )


if __name__ == "__main__":
    main()
