"""The page. It has no script, and loads nothing."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib import resources

from looseknit.report.charts import Curve, colour_of, line_chart
from looseknit.report.history import Figures, History

_NOT_SCORES = ("epoch", "round", "step", "seconds", "time", "examples", "delta")
_MOST_SCORES, _HEADLINE_SCORES = 24, 3
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Html(str):
    """Markup. Any other string is text, and is escaped."""


def page_of(runs: Sequence[History]) -> str:
    title = f"looseknit: {', '.join(run.name for run in runs)}"
    style = (resources.files("looseknit.report") / "style.css").read_text()
    body = [_tag("h1", "Training report"), _overview(runs), *_learning(runs)]
    body += [part for run in runs if run.workers for part in _workers(run)]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{_tag('title', title)}<style>{style}</style>{_tag('body', *body)}</html>\n"
    )


def _overview(runs: Sequence[History]) -> Html:
    scores = dict.fromkeys(name for run in runs for name in _score_names([run])[:_HEADLINE_SCORES])
    rows = []
    for number, run in enumerate(runs):
        last = run.metrics[-1] if run.metrics else {}
        ends = [last, *(readings[-1] for readings in run.workers.values())]
        if run.kept_epoch:
            last = next((line for line in run.metrics if line.get("epoch") == run.kept_epoch), last)
        unit = next((name for name in ("round", "epoch") if name in last), "step")
        rows.append(
            [
                _keyed(number, run.name),
                ", ".join(filter(None, (run.task, run.strategy))),
                "finished" if run.finished else "unfinished",
                f"{unit} {last[unit]:g}{', kept' * bool(run.kept_epoch)}" if unit in last else "",
                f"{max(end.get('seconds', 0) for end in ends):,.1f}",
                *(f"{last[name]:.4g}" if name in last else "" for name in scores),
            ]
        )
    return _table(["run", "of", "state", "at", "seconds", *scores], rows, words=4)


def _learning(runs: Sequence[History]) -> Iterator[Html]:
    yield _tag("h2", "Learning")
    if not (names := _score_names(runs)):
        yield _tag("p", "No figures yet. They come after each epoch or round, or from job.record.")
    for name in names:
        timed, counted = [], []
        for number, run in enumerate(runs):
            key = run.name, colour_of(number)
            timed.append(Curve(*key, _points(run.metrics, "seconds", name), run.events))
            counted.append(Curve(*key, _points(run.metrics, _count_of(run), name)))
        counts = {_count_of(run) for run, curve in zip(runs, counted, strict=True) if curve.points}
        along = " or ".join(f"{count}s" for count in sorted(counts))
        yield _charts(line_chart(name, "seconds", timed), line_chart(name, along, counted))


def _workers(run: History) -> Iterator[Html]:
    yield _tag("h2", f"Workers of {run.name}")
    rows = [_worker_row(rank, readings[-1]) for rank, readings in sorted(run.workers.items())]
    header = ["", "time", "computing, s", "waiting, s", "steps", "sent, MB"]
    yield _table(header, rows, words=2)

    def chart(title: str, name: str, unit: float = 1.0) -> str:
        curves = [
            Curve(
                f"worker {rank}",
                colour_of(rank),
                [(x, y / unit) for x, y in _changes(_points(readings, "seconds", name), name)],
                [event for event in run.events if (event.worker or 0) == rank],
            )
            for rank, readings in sorted(run.workers.items())
        ]
        return line_chart(title, "seconds", curves, from_zero=True)

    charts = [chart("Steps", "step")]
    if len(run.workers) > 1:
        charts += [chart("Seconds spent waiting", "waiting"), chart("MB sent", "sent", 1e6)]
        charts.append(chart("Distance from the mean model, % of its length", "distance", 0.01))
    yield _charts(*charts)
    if run.events:
        yield _tag("h3", "Failures (\N{MULTIPLICATION SIGN}) and returns (▲)")
        rows = [
            [
                f"{seconds:,.1f} s",
                f"The run {what}."
                if worker is None
                else _keyed(worker, f"Worker {worker} {what}."),
            ]
            for seconds, worker, what in run.events
        ]
        yield _table(["at", ""], rows, words=2)


def _worker_row(rank: int, last: Figures) -> list[str]:
    share = 100 * last["computing"] / max(last["computing"] + last["waiting"], 1e-9)
    fill = f'<i style="width:{share:.1f}%;background:{colour_of(rank)}"></i>'
    bar = Html(f'<span class="bar">{fill}</span> {share:.0f}% computing')
    numbers = [f"{last['computing']:,.1f}", f"{last['waiting']:,.1f}", f"{last['step']:,.0f}"]
    return [_keyed(rank, f"worker {rank}"), bar, *numbers, f"{last['sent'] / 1e6:,.1f}"]


def _score_names(runs: Sequence[History]) -> list[str]:
    names = dict.fromkeys(name for run in runs for line in run.metrics for name in line)
    scores = sorted(
        names, key=lambda name: (name != "train_loss", name in ("clients", "objective"))
    )
    return [name for name in scores if name not in _NOT_SCORES][:_MOST_SCORES]


def _count_of(run: History) -> str:
    return next((n for n in ("step", "round") if run.metrics and n in run.metrics[0]), "epoch")


def _points(lines: Iterable[Figures], x: str, y: str) -> list[tuple[float, float]]:
    return [(line[x], line[y]) for line in lines if x in line and y in line]


def _changes(points: list[tuple[float, float]], name: str) -> list[tuple[float, float]]:
    """A distance is measured now and then, and repeated in between."""
    if name != "distance":
        return points
    return [point for n, point in enumerate(points) if not n or point[1] != points[n - 1][1]]


def _keyed(number: int, text: str) -> Html:
    return Html(f'<i class="key" style="background:{colour_of(number)}"></i>{escape(text)}')


def _charts(*charts: str) -> Html:
    return Html(f'<div class="charts">{"".join(charts)}</div>')


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> Html:
    """Columns after the first `words` hold numbers."""

    def row(tag: str, cells: Sequence[str]) -> Html:
        kinds = (tag if n < words else f'{tag} class="number"' for n in range(len(cells)))
        return _tag("tr", *map(_tag, kinds, cells))

    return _tag("table", row("th", header), *(row("td", cells) for cells in rows))


def _tag(opening: str, *children: str) -> Html:
    inside = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{opening}>{inside}</{opening.split()[0]}>\n")
