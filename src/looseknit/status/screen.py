"""A status in words and tables, with what is wrong first."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from looseknit.cluster.control.pulse import FINISHED, RUNNING, STARTING, STOPPED
from looseknit.status.sources import IDLE, SILENT, Status

_MOST_LINKS = 32  # beyond that, only the slowest are listed
_HEADLINES = {
    IDLE: "No job has run here yet.",
    SILENT: "The job has given no sign of life for {age_seconds:.0f} s. This is its last status.",
    STARTING: "The job is starting.",
    RUNNING: "The job is running.",
    FINISHED: "The job has finished.",
    STOPPED: "The job has stopped without finishing.",
}


def problems(status: Status) -> list[str]:
    return list(_problems(status)) if status["state"] == RUNNING else []


def screen(status: Status) -> RenderableType:
    headline = _HEADLINES.get(status["state"], "").format_map(status)
    if status["state"] == STOPPED and status["time"] is None:  # a folder knows only its own
        headline = "The job has stopped without finishing, or goes on without this machine."
    parts: list[RenderableType] = [Text(headline)]
    parts += [Text(_printable(problem), "bold red") for problem in problems(status)]
    if status["workers"]:
        parts += ["", _workers(status["workers"])]
    if links := status["links"]:
        worst = sorted(links, key=lambda link: (-link["stuck_seconds"], link["mbit_s"]))
        parts += ["", _links(links if len(links) <= _MOST_LINKS else worst[:_MOST_LINKS])]
        if len(links) > _MOST_LINKS:
            parts.append(Text(f"These are the slowest of {len(links)} links. --json has all."))
    if figures := {
        k: v for k, v in status.get("metrics", {}).items() if k not in ("time", "seconds")
    }:
        said = ", ".join(f"{name} {value:.6g}" for name, value in figures.items())
        parts += ["", Text(_printable(f"Its last figures: {said}"))]
    return Group(*parts)


def _problems(status: Status) -> Iterator[str]:
    for worker in status["workers"]:
        if worker["silent_seconds"]:
            yield f"Worker {worker['rank']} has not answered for {worker['silent_seconds']:.0f} s."
    for link in (link for link in status["links"] if link["stuck_seconds"]):
        yield "The link from {from} to {to} has been stuck for {stuck_seconds:.0f} s.".format_map(
            link
        )


def _workers(workers: list[dict[str, Any]]) -> Table:
    table = _table("worker", "step", "loss", "steps a second", "from the mean", "state")
    for worker in workers:
        silent = f"SILENT for {worker['silent_seconds']:.0f} s" * bool(worker["silent_seconds"])
        _add_row(
            table,
            *(worker["rank"], f"{worker['step']:,}", _shown("{:.4g}", worker["loss"])),
            _shown("{:g}", worker["steps_per_second"] or None),
            _shown("{:.2%}", worker["distance"]),
            silent or worker["state"],
            alarm=bool(silent),
        )
    return table


def _links(links: list[dict[str, Any]]) -> Table:
    table = _table("from", "to", "Mbit/s", "last swap", "state")
    for link in links:
        state = "up" if link["via"] is None else f"through worker {link['via']}"
        stuck = f"STUCK for {link['stuck_seconds']:.0f} s" * bool(link["stuck_seconds"])
        last = _shown("{:.1f} s ago", link["last_swap_seconds"])
        cells = link["from"], link["to"], f"{link['mbit_s']:g}", last, stuck or state
        _add_row(table, *cells, alarm=bool(stuck))
    return table


def _table(*titles: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, justify="left" if title == "state" else "right")
    return table


def _add_row(table: Table, *cells: object, alarm: bool) -> None:
    table.add_row(*(Text(_printable(str(cell))) for cell in cells), style="bold red" * alarm)


def _shown(form: str, value: float | None) -> str:
    return "-" if value is None else form.format(value)


def _printable(text: str) -> str:
    """Another member wrote some of it, and the terminal must not obey that."""
    return "".join(c if c.isprintable() else "?" for c in text)
