"""All that one worker trains with, and its standing in the job."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from looseknit.cluster.cluster import Cluster
from looseknit.cluster.roster import NotAMemberError
from looseknit.errors import LooseknitError, WorkerLostError
from looseknit.job.position import Position
from looseknit.job.setup import Setup
from looseknit.replica import Replica
from looseknit.replica.growth import EXPLODED, SUSPECT, Growth
from looseknit.replica.heap import release_fragments
from looseknit.replica.packing import load
from looseknit.strategies.base import Mixer, Strategy

_MOST_RELAPSES = 3
_COMPARING_SECONDS = 2.0
DIVERGED = "has weights that exploded or are not finite"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass
class Worker:
    replica: Replica
    state: Mapping[str, Stateful]
    strategy: Strategy
    facts: dict[str, str]
    """What all workers must have in common."""
    cluster: Cluster
    min_workers: int
    setup: Setup

    mixer: Mixer = field(init=False)
    position: Position = field(default_factory=Position)
    token: str = ""
    """Tells this job from any other."""
    generation: int = 0
    """Of this job's checkpoints."""
    is_founder: bool = True
    """False if this process came to a job that had begun."""
    reads_steps: bool = False
    """Whether its loop has asked for `job.step`, and so may know when it is done."""
    entering: bool = False
    """The position was restored, and the loop has yet to get there."""
    late: bool = False
    """It came by itself, so the others are past whatever its loop does before it gets there."""
    random_states: dict[str, Any] | None = None
    """To be set when it does."""
    after_batches: tuple[Any, dict[str, Any]] | None = None
    """The schedules as they were when this epoch's batches ran out: a resume repeats the rest."""
    _relapses: int = 0

    def __post_init__(self) -> None:
        self.roster = self.cluster.roster

    @property
    def apart(self) -> bool:
        """While it is, it neither mixes, meets nor saves."""
        return not self.roster.is_member or (self.entering and self.late)

    def start_mixer(self, saved: Mapping[str, Any] | None = None) -> None:
        """`saved` is from a snapshot, and is read straight into what the new mixer holds."""
        self.replica.growth = Growth(self.replica.weights)
        self.replica.statistics.repair()
        self.mixer = Mixer(self.replica.weights)  # frees what an earlier one held
        self.mixer = self.strategy._start(self.replica, self.cluster)
        if saved is not None:
            self.mixer.load_state_dict(load(saved, into=self.mixer.state_dict()))
        release_fragments(self.replica.weights)

    def unless_left_out(self) -> contextlib.AbstractContextManager[None]:
        """Leave the block if this worker stops being a member: it can ask to return later."""
        return contextlib.suppress(*[] if self.strategy._lock_step else [NotAMemberError])

    def verify(self) -> None:
        """That the job may go on, and that this worker's weights are recent enough to mix."""
        if self.strategy._free_running and self.roster.was_left_behind() and self.roster.is_member:
            self.roster.knock("was frozen while the others trained on, and starts from their state")
        self.roster.check()
        self.require_enough(self.roster.membership.version)

    def note_step(self) -> None:
        replica, growth = self.replica, self.replica.growth
        replica.statistics.after_step()
        rates = (group.get("lr") for group in replica.optimizer.param_groups)
        growth.after_step([rate if isinstance(rate, int | float) else 0.0 for rate in rates])
        self.roster.own.norm = float(f"{growth.usual:.2g}")
        if growth.may_jump:
            excess = growth.excess()
            self.roster.own.norm = float(f"{growth.norm:.2g}")
            if not self._stands_out(excess, EXPLODED):
                growth.accept()

    def _stands_out(self, excess: float, limit: float) -> bool:
        """Not if the data's scale or mixing is the cause: then another's weights are as large."""
        if not limit < excess < math.inf:
            return excess > limit
        roster, norm = self.roster, excess * self.replica.growth.usual

        def is_usual() -> bool:
            norms = [other.norm for other in roster.others()]
            return not norms or norm < limit * max(norms)

        usual = roster.wait(is_usual, seconds=_COMPARING_SECONDS)
        return not usual and any(other.norm for other in roster.others())

    def verify_weights(self, wait: bool = True) -> None:
        """Before they mix. Without `wait`, what a GPU finds is acted on a step later."""
        if len(self.roster.membership.members) <= 1:
            return
        limit = EXPLODED if self.strategy._lock_step else SUSPECT
        excess = self.replica.growth.excess(wait)
        if self._stands_out(excess, limit):
            self._relapses += 1
            if self.strategy._lock_step or self._relapses > _MOST_RELAPSES:
                times = f", {self._relapses} times" * (self._relapses > 1)
                raise LooseknitError(
                    f"Training diverged on worker {self.roster.rank}{times}. Lower the learning "
                    "rate or clip the gradient, and check its data for NaN and for outliers."
                )
            self.roster.knock(DIVERGED)
            self.roster.check()
        elif excess > limit:
            self.replica.growth.accept()

    def require_enough(self, version: int) -> None:
        fewest = self.roster.membership.view_at(version).fewest
        if self.strategy._lock_step and fewest < self.roster.founders:
            raise WorkerLostError(self.cluster.first_loss())
        if fewest < self.min_workers:
            membership = self.roster.membership
            view = next(view for view in membership.views if view.fewest < self.min_workers)
            raise WorkerLostError(
                f"{membership.fate(view.lost)} That left fewer than {self.min_workers} workers."
            )
