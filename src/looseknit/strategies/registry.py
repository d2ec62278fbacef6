"""Strategies by name."""

from dataclasses import fields
from typing import Any

from looseknit.errors import UsageError, unknown_name
from looseknit.strategies import ADPSGD, DPSGD, OSGP, SGP, AllReduce, DiLoCo, Gossip, Local
from looseknit.strategies.base import Strategy

STRATEGIES: dict[str, type[Strategy]] = {
    kind.name: kind for kind in (Gossip, SGP, OSGP, DPSGD, ADPSGD, Local, DiLoCo, AllReduce)
}


def create_strategy(name: str, **options: Any) -> Strategy:
    if name not in STRATEGIES:
        raise unknown_name("strategy", name, STRATEGIES)
    for option in options:
        takers = [n for n, kind in STRATEGIES.items() if option in {f.name for f in fields(kind)}]
        if name not in takers:
            raise UsageError(
                f"--{option.replace('_', '-')} has no effect on {name}. "
                f"Leave it out, or use --strategy {' or '.join(takers)}."
            )
    return STRATEGIES[name](**options)
