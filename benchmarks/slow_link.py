"""Time to within 0.3 points of DDP's accuracy on Fashion-MNIST, over slow links.

A schedule that ends at zero cannot be cut short, so each method trains with whole schedules, half
an epoch apart, until its median accuracy is known on both sides of the target. Needs root.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import median

from fashion_loop import MODELS
from fashion_runs import LINKS, SEEDS, STEPS_AN_EPOCH, run, step_ms
from slow_link_report import MARGIN, Curve, report

RUNG = 0.5  # epochs
LONGEST = 4
RANKS = (4, 8, 16)
TUNING_MS = 15_000  # for each of DDP's epochs


def tune_powersgd(data: Path, model: str, epochs: float) -> str:
    """The rank with the lowest validation loss after equal time at 100 Mbit/s."""
    losses = {}
    for method in (f"powersgd{rank}" for rank in RANKS):
        steps = round(TUNING_MS * epochs / step_ms(data, method, "100 Mbit/s", model))
        losses[method] = run(data, method, "100 Mbit/s", steps, model, "--validate")["loss"]
    return min(losses, key=losses.get)


def next_length(curve: Curve, target: float) -> float | None:
    lengths = sorted(curve.runs)
    if curve.accuracy(lengths[0]) >= target and lengths[0] > RUNG:
        return lengths[0] - RUNG
    if curve.accuracy(lengths[-1]) < target and lengths[-1] < LONGEST:
        return lengths[-1] + RUNG
    return None


def measure(data: Path, model: str, base: float, links: list[str]) -> dict:
    powersgd = tune_powersgd(data, model, base)
    # The peers' accuracy does not depend on the link, so each trains on one. Gossip's does.
    trained = [("ddp", "loopback"), (powersgd, "100 Mbit/s")]
    trained += [("gossip", link) for link in links]
    timed = [(method, link) for method in ("ddp", powersgd) for link in links]
    timed = [pair for pair in timed if pair not in trained]

    curves, paces = {pair: Curve() for pair in trained}, defaultdict(list)
    lengths = dict.fromkeys(trained, base)
    while lengths:
        for seed in SEEDS:  # interleaved, so that a change in the machine's speed falls on all
            for pair, epochs in lengths.items():
                steps = round(epochs * STEPS_AN_EPOCH)
                result = run(data, *pair, steps, model, f"--seed={seed}")
                curves[pair].runs.setdefault(epochs, []).append(result)
            for pair in [*timed, ("floor", "loopback")]:
                if len(paces[pair]) < len(SEEDS):
                    paces[pair].append(step_ms(data, *pair, model))
        target = curves["ddp", "loopback"].accuracy(base) - MARGIN
        lengths = {pair: e for pair in trained if (e := next_length(curves[pair], target))}

    return {
        "target": target,
        "powersgd": powersgd,
        "links": links,
        "runs": [[*pair, list(curve.runs.items())] for pair, curve in curves.items()],
        "step_ms": [[*pair, median(times)] for pair, times in paces.items()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--model", choices=MODELS, default="cnn")
    parser.add_argument("--epochs", type=float, default=2.0, help="DDP's, which set the target")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["100 Mbit/s", "loopback"])
    parser.add_argument("--out", type=Path, default=Path("runs/slow_link"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results = measure(args.data, f"--model={args.model}", args.epochs, args.links)
    (args.out / "results.json").write_text(json.dumps(results))
    report(results, args.out / "slow_link.png")


if __name__ == "__main__":
    main()
