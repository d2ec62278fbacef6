"""The tables and the plot of `slow_link.py`."""

from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

from fashion_runs import STEPS_AN_EPOCH
from markdown_table import print_table
from matplotlib.figure import Figure

MARGIN = 0.003


@dataclass
class Curve:
    """One method's runs on one link, by the length of the schedule in epochs."""

    runs: dict[float, list[dict]] = field(default_factory=dict)

    def median(self, figure: str, epochs: float) -> float:
        return median(result.get(figure, float("nan")) for result in self.runs[epochs])

    def accuracy(self, epochs: float) -> float:
        return self.median("accuracy", epochs)

    def at(self, target: float, figure: str) -> float:
        """The figure where accuracy reaches the target, on a line between two schedules."""
        for short, long in pairwise(sorted(self.runs)):
            below, above = self.accuracy(short), self.accuracy(long)
            if below < target <= above:
                part = (target - below) / (above - below)
                return (1 - part) * self.median(figure, short) + part * self.median(figure, long)
        return float("nan")

    def at_pace(self, step_ms: float) -> "Curve":
        """The same training on a link where only its step was timed."""
        return Curve(
            {
                epochs: [
                    r | {"seconds": r["steps"] * step_ms / 1000, "step_ms": step_ms} for r in runs
                ]
                for epochs, runs in self.runs.items()
            }
        )


def report(results: dict, picture: Path) -> None:
    target, powersgd = results["target"], results["powersgd"]
    names = {"gossip": "gossip", powersgd: f"PowerSGD, rank {powersgd[8:]}", "ddp": "DDP"}
    trained = {(method, link): Curve(dict(runs)) for method, link, runs in results["runs"]}
    any_link = {method: curve for (method, _), curve in trained.items()}
    paces = {(method, link): pace for method, link, pace in results["step_ms"]}
    curves = trained | {
        pair: any_link[pair[0]].at_pace(pace) for pair, pace in paces.items() if pair[0] in names
    }

    print(f"Target: {target:.2%}. A star marks a time that is steps x measured step time.\n")
    rows = []
    for link in results["links"]:
        for method, name in names.items():
            curve = curves[method, link]
            seconds, steps = curve.at(target, "seconds"), curve.at(target, "steps")
            star = "" if (method, link) in trained else "*"
            ratio = seconds / curves["gossip", link].at(target, "seconds")
            pace = curve.at(target, "step_ms")
            epochs = f"{steps / STEPS_AN_EPOCH:.2f}"
            rows.append([link, name, epochs, f"{pace:.0f}", f"{seconds:.0f}{star}", f"{ratio:.2f}"])
    print_table(["link", "method", "epochs", "ms a step", "seconds", "over gossip's"], rows)

    rows = []
    for (method, link), curve in trained.items():
        for epochs, runs in sorted(curve.runs.items()):
            accuracies = ", ".join(f"{100 * result['accuracy']:.2f}" for result in runs)
            seconds = f"{curve.median('seconds', epochs):.0f}"
            rows.append([names[method], link, f"{epochs:g}", accuracies, seconds])
    print_table(["method", "link", "epochs", "accuracy by seed, %", "seconds"], rows)

    print(f"With no exchange until the end, a step takes {paces['floor', 'loopback']:.0f} ms.")
    plot(curves, names, target).savefig(picture, dpi=110)


def plot(curves: dict[tuple[str, str], Curve], names: dict[str, str], target: float) -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    links = [link for method, link in curves if method == "gossip"]
    panels = figure.subplots(1, len(links), sharey=True, squeeze=False)[0]
    for axes, link in zip(panels, links, strict=True):
        for method, name in names.items():
            curve = curves[method, link]
            lengths = sorted(curve.runs)
            seconds = [curve.median("seconds", epochs) for epochs in lengths]
            axes.plot(seconds, [100 * curve.accuracy(e) for e in lengths], "o-", label=name)
        axes.axhline(100 * target, color="grey", linestyle="--", linewidth=1, label="target")
        axes.set(title=link, xlabel="seconds, for a whole schedule", xlim=(0, None))
    panels[0].set_ylabel("test accuracy, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure
