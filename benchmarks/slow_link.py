"""Time to within 0.3 points of DDP's 2-epoch accuracy on Fashion-MNIST, over slow links.

A schedule that ends at zero cannot be cut short, so each method trains with whole schedules, half
an epoch apart, until its median accuracy is known on both sides of the target. Needs root.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import median

from fashion_runs import DELAYED, LINKS, SEEDS, STEPS_AN_EPOCH, run, step_ms
from slow_link_report import MARGIN, Curve, report

RUNG = 0.5  # epochs
LONGEST = 4
RANKS = (2, 4, 8, 16)
TUNING_MS = 30_000


def tune_powersgd(data: Path) -> str:
    """The rank with the lowest validation loss after equal time at 100 Mbit/s."""
    losses = {}
    for method in (f"powersgd{rank}" for rank in RANKS):
        steps = round(TUNING_MS / step_ms(data, method, "100 Mbit/s"))
        losses[method] = run(data, method, "100 Mbit/s", steps, "--validate")["loss"]
    return min(losses, key=losses.get)


def next_length(curve: Curve, target: float) -> float | None:
    lengths = sorted(curve.runs)
    if curve.accuracy(lengths[0]) >= target and lengths[0] > RUNG:
        return lengths[0] - RUNG
    if curve.accuracy(lengths[-1]) < target and lengths[-1] < LONGEST:
        return lengths[-1] + RUNG
    return None


def measure(data: Path) -> dict:
    powersgd = tune_powersgd(data)
    # The peers' accuracy does not depend on the link, so each trains on one. Gossip's does.
    trained = [("ddp", "loopback"), (powersgd, "100 Mbit/s")]
    trained += [("gossip", link) for link in LINKS if link != DELAYED]
    timed = [(method, link) for method in ("ddp", powersgd) for link in LINKS]
    timed = [pair for pair in timed if pair not in trained]

    curves, paces = {pair: Curve() for pair in trained}, defaultdict(list)
    lengths = dict.fromkeys(trained, 2.0)
    while lengths:
        for seed in SEEDS:  # interleaved, so that a change in the machine's speed falls on all
            for pair, epochs in lengths.items():
                steps = round(epochs * STEPS_AN_EPOCH)
                result = run(data, *pair, steps, f"--seed={seed}")
                curves[pair].runs.setdefault(epochs, []).append(result)
            for pair in [*timed, ("floor", "loopback")]:
                if len(paces[pair]) < (1 if pair[1] == DELAYED else len(SEEDS)):
                    paces[pair].append(step_ms(data, *pair))
        target = curves["ddp", "loopback"].accuracy(2.0) - MARGIN
        lengths = {pair: e for pair in trained if (e := next_length(curves[pair], target))}

    return {
        "target": target,
        "powersgd": powersgd,
        "runs": [[*pair, list(curve.runs.items())] for pair, curve in curves.items()],
        "step_ms": [[*pair, median(times)] for pair, times in paces.items()],
        "floor": run(data, "floor", "loopback", 2 * STEPS_AN_EPOCH),
        "delayed": run(data, "gossip", DELAYED, 3 * STEPS_AN_EPOCH),
        "ddp_megabytes_a_step": run(data, "ddp", "1 Gbit/s", 50)["megabytes"] / 50,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--out", type=Path, default=Path("runs/slow_link"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results = measure(args.data)
    (args.out / "results.json").write_text(json.dumps(results))
    report(results, args.out / "slow_link.png")


if __name__ == "__main__":
    main()
