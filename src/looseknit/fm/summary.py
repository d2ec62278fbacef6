"""A finished run's `summary.json`."""

from typing import Any

from looseknit.fm.data.loading import Facts
from looseknit.fm.engine import Engine
from looseknit.fm.fit import Figures, FitHistory


def summarise(
    engine: Engine, history: FitHistory, scores: Figures, facts: Facts, seconds: float
) -> dict[str, Any]:
    """Every worker calls it at once."""
    cells = engine.model.parameters.cells
    own = [len(cells) - 1, (cells["w"] != 0).sum(), (cells["row"] > 0).sum()]
    features, weights, factors = map(int, engine.team.total(own))
    assert history.best
    summary: dict[str, Any] = history.best | scores
    summary |= {"epoch": int(history.best["epoch"]), "examples": int(scores["examples"])}
    summary |= {"epochs": history.epoch, "held_out": facts.held.rows > 0}
    summary |= {"train_examples": facts.train.rows, "bad_rows": facts.bad}
    summary |= {"features": features, "weights": weights, "factors": factors}
    return summary | {"workers": engine.team.size, "seconds": round(seconds, 3)}
