"""The engine for this process: whole, or one shard of a job's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from looseknit.cluster.fault_settings import FaultSettings
from looseknit.cluster.placement import find_placement
from looseknit.cluster.reports import report
from looseknit.fm.engine import Engine
from looseknit.fm.model import Model


@contextmanager
def working(
    dim: int, threads: int, faults: FaultSettings, advice: str, max_delay: int | None = None
) -> Iterator[Engine]:
    """`advice` is what to tell the user if the job is cut short."""
    placement = find_placement()
    report(began=True, lock_step=True, advice=advice, patience=faults.patience)
    if placement is None or placement.size == 1:
        yield Engine(Model(dim), threads, max_delay)
    else:
        from looseknit.fm.sharded.engine import ShardedEngine
        from looseknit.fm.sharded.team import joined_team

        logging.getLogger("looseknit.fm").setLevel(logging.ERROR if placement.rank else 0)
        with joined_team(faults, advice) as team:
            yield ShardedEngine(Model(dim), threads, team, max_delay)
    report(finished=list(range(placement.size if placement else 1)), needed=[])
