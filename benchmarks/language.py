"""Steps and seconds to DDP's loss, for a GPT in a user's own loop over thin links. Needs root.

A schedule cannot be cut short, so each method trains with a whole one that ends near DDP's loss.
Its steps are then corrected along the line through two of gossip's schedules.
"""

import argparse
import importlib.util
import math
import os
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from huggingface_hub import snapshot_download
from language_runs import Setup, tokenize
from markdown_table import print_table
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

LENGTHS = {2.0: 1.1, 0.25: 1.3, 0.05: 1.5}
"""Of gossip's schedule over DDP's, by the bits that the link allows."""
PEERS_LENGTH, ALONE_LENGTHS = 1.5, (2.4, 3.6)
LEGEND = (
    "Dotted lines are extrapolated. The times of DiLoCo and PowerSGD are estimates in their "
    "favour. The grey line is the loss that DDP reaches on a fast link."
)
PEERS = {
    "PowerSGD": ["powersgd2", "powersgd8"],
    "`diloco`": ["diloco15,1,0.3", "diloco50,1,0.5", "diloco150,1,0.5"],
}
THINNEST = 0.25  # Mbit/s; on less, the final average would take most of so short a run
HIVEMIND = ["hivemind40", "hivemind80"]
INTERNET_MBIT, INTERNET_DELAY = 10, 40  # ms, one way
PRETRAINED = "distilbert/distilgpt2"


class Line(NamedTuple):
    """How much the loss falls when the steps grow by a factor of e."""

    slope: float

    @classmethod
    def through(cls, short: dict, long: dict) -> "Line":
        return cls((short["test"] - long["test"]) / math.log(long["steps"] / short["steps"]))

    def reach(self, run: dict, target: float, text: str = "test") -> tuple[float, float]:
        """Steps and seconds. What starting and finishing took stays as it is."""
        steps = run["steps"] * math.exp((run[text] - target) / self.slope)
        return steps, run["seconds"] + (steps - run["steps"]) * run["step_ms"] / 1000


def gossips_line(setup: Setup) -> Line:
    lengths = setup.steps, round(LENGTHS[0.25] * setup.steps)
    return Line.through(*(setup.run("gossip", steps, setup.rate(0.25)) for steps in lengths))


def on_link(run: dict, mbit: float) -> dict:
    """A run whose loss does not depend on the link, as quick as its bytes could possibly be."""
    seconds = max(run["seconds"], 8 * run["megabytes"] / mbit)
    return run | {"seconds": seconds, "step_ms": 1000 * seconds / run["steps"]}


def compare(setup: Setup, seeds: range, peer_seeds: range, picture: Path) -> None:
    steps = setup.steps
    ddp = [setup.run("ddp", steps, seed=seed) for seed in seeds]
    gossip = {
        bits: [
            setup.run("gossip", round(length * steps), setup.rate(bits), seed)
            for seed in (seeds if bits > 0.05 else peer_seeds)
        ]
        for bits, length in LENGTHS.items()
    }
    line = gossips_line(setup)
    short, long = (setup.run("alone", round(length * steps)) for length in ALONE_LENGTHS)
    alone = [long | {"test": loss} for loss in long["tests"][: len(seeds)]]

    def tuned(methods: list[str], mbit: float) -> tuple[str, list[dict]]:
        def run(method: str, seed: int = 0) -> dict:
            return on_link(setup.run(method, round(PEERS_LENGTH * steps), seed=seed), mbit)

        best = min(methods, key=lambda m: line.reach(run(m), ddp[0]["valid"], "valid")[1])
        return best, [run(best, seed) for seed in peer_seeds]

    rows, figure = [], Figure(figsize=(10, 3.4), layout="constrained")

    def add(link: str, name: str, runs: list[dict], line: Line = line, axes=None) -> None:
        reached = [line.reach(run, base["test"]) for run, base in zip(runs, ddp, strict=False)]
        ratios = ", ".join(f"{needed / steps:.2f}" for needed, _ in reached)
        loss, ran, took = (median(run[key] for run in runs) for key in ("test", "steps", "seconds"))
        seconds = median(seconds for _, seconds in reached)
        rows.append([link, name, f"{ran:.0f}", f"{loss:.3f}", ratios, f"{seconds:.0f}"])
        if axes:
            target = median(base["test"] for base in ddp)
            (drawn,) = axes.plot([took, seconds], [loss, target], ":")
            axes.plot(took, loss, "o", color=drawn.get_color(), label=name.split(",")[0].strip("`"))

    add("10 Gbit/s", "DDP", ddp)
    with_momentum = [setup.run("ddp-momentum", steps, seed=seed) for seed in peer_seeds]
    add("10 Gbit/s", "DDP, with gossip's momentum", with_momentum)
    for axes, (bits, runs) in zip(figure.subplots(1, 3, sharey=True), gossip.items(), strict=True):
        link = f"{setup.rate(bits):g} Mbit/s, {bits:g} bits"
        add(link, "`gossip`", runs, axes=axes)
        for name, methods in PEERS.items():
            best, runs = tuned(methods, setup.rate(bits))
            add(link, f"{name}, {best.lstrip('abcdefghijklmnopqrstuvwxyz')}", runs, axes=axes)
        add(link, "one worker", alone, Line.through(short, long), axes)
        axes.axhline(median(run["test"] for run in ddp), color="grey", linewidth=1, label="DDP")
        axes.set(title=link, xlabel="seconds, for a whole schedule", xscale="log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    sparse = [setup.run("sparseloco", round(LENGTHS[0.05] * steps), seed=s) for s in peer_seeds]
    add("0.05 bits, not timed", "SparseLoCo's rule", sparse)
    print_table(["link", "method", "steps", "loss", "steps over DDP's", "seconds"], rows)

    floor = setup.run("alone", round(ALONE_LENGTHS[0] * steps))
    for bits, runs in gossip.items():
        share = median((r["update_cpu_ms"] - floor["update_cpu_ms"]) / r["cpu_ms"] for r in runs)
        print(f"At {bits:g} bits, mixing takes {share:.1%} of a step's CPU time.")
    figure.axes[0].set_ylabel("test loss")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.supxlabel(LEGEND, fontsize="small")
    figure.savefig(picture, dpi=110)


def across_the_internet(fast: Setup, seeds: range) -> None:
    """Gossip through a hub and on direct links, and hivemind on direct links if it is installed."""
    direct = replace(fast, delay_ms=INTERNET_DELAY)
    setups, steps = (
        {"direct": direct, "through a hub": replace(direct, hub=True)},
        round(LENGTHS[2.0] * fast.steps),
    )
    by_seed = [
        [s.run("gossip", steps, INTERNET_MBIT, seed) for s in setups.values()] for seed in seeds
    ]
    runs = {
        f"`gossip`, {way}": list(each)
        for way, each in zip(setups, zip(*by_seed, strict=True), strict=True)
    }
    ddp = [fast.run("ddp", fast.steps, seed=seed) for seed in seeds]
    line = gossips_line(fast)
    if importlib.util.find_spec("hivemind"):
        tried = {
            m: direct.run(m, round(PEERS_LENGTH * fast.steps), INTERNET_MBIT) for m in HIVEMIND
        }
        best = min(tried, key=lambda m: line.reach(tried[m], ddp[0]["valid"], "valid")[1])
        runs[f"hivemind, direct, every {best.removeprefix('hivemind')} steps"] = [tried[best]]
    rows = []
    for name, each in runs.items():
        ran, loss, took = (median(run[key] for run in each) for key in ("steps", "test", "seconds"))
        needed = median(
            line.reach(run, base["test"])[1] for run, base in zip(each, ddp, strict=False)
        )
        rows.append([name, f"{ran:.0f}", f"{loss:.3f}", f"{took:.1f}", f"{needed:.0f}"])
    print_table(["method", "steps", "loss", "seconds", "seconds to the target"], rows)


def vary(setups: dict[str, Setup]) -> None:
    rows = []
    for name, setup in setups.items():
        ddp, mbit = setup.run("ddp", setup.steps), max(setup.rate(0.25), THINNEST)
        gossip = setup.run("gossip", round(LENGTHS[0.25] * setup.steps), mbit)
        losses = [f"{run['test']:.3f} after {run['steps']}" for run in (ddp, gossip)]
        rows.append([name, f"{ddp['weights']:,}", f"{mbit:g}", *losses])
    print_table(["", "trained weights", "Mbit/s", "DDP at 10 Gbit/s", "`gossip`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with NAME.{train,valid,test}.txt.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/language"), help="results are kept")
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--peer-seeds", type=int, default=3, help="also for the thinnest link")
    parser.add_argument("--hub", action="store_true", help="only the comparison through a hub")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    tokens, width = tokenize(args.data, args.out / "tokens.safetensors"), f"--width={args.width}"
    if args.hub:
        return across_the_internet(Setup(tokens, (width,)), range(3))
    compare(Setup(tokens, (width,)), range(3), range(args.peer_seeds), args.out / "language.png")
    pretrained = tokenize(args.data, args.out / "pretrained.safetensors", PRETRAINED)
    snapshot_download(PRETRAINED, allow_patterns=["config.json", "model.safetensors"])
    os.environ["HF_HUB_OFFLINE"] = "1"  # the workers' hosts reach only each other
    adapting = (f"--adapt={PRETRAINED}", "--batch=1", "--lr=2e-3", "--scored=64")
    vary(
        {
            "8 workers": Setup(tokens, (width, "--batch=4"), workers=8),
            "twice the width": Setup(tokens, (f"--width={2 * args.width}", "--lr=2e-3")),
            "Muon": Setup(tokens, (width, "--muon")),
            f"LoRA on `{PRETRAINED}`": Setup(pretrained, adapting, steps=80),
        }
    )


if __name__ == "__main__":
    main()
