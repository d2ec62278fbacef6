"""All that one worker trains with, and its standing in the job."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from looseknit.cluster.control.events import Admit
from looseknit.cluster.control.membership import Membership
from looseknit.cluster.group import Group, NotAMemberError
from looseknit.cluster.reports import LeftOutError, own_life
from looseknit.errors import LooseknitError, WorkerLostError
from looseknit.job.data.position import Position
from looseknit.job.data.random_states import fresh_random_states, set_random_states
from looseknit.job.setup import Setup
from looseknit.job.states import (
    APART,
    BEHIND_ITS_STATE,
    Action,
    Actions,
    Occurrence,
    Standing,
    next_standing,
)
from looseknit.replica import Replica
from looseknit.replica.growth import EXPLODED, SUSPECT, Growth
from looseknit.replica.heap import release_fragments
from looseknit.replica.packing import load
from looseknit.strategies.base import Mixer, Strategy
from looseknit.strategies.policies import Policy

_MOST_RELAPSES = 3
_COMPARING_SECONDS = 2.0
DIVERGED = "has weights that exploded or are not finite"


class TooFewWorkersError(WorkerLostError):
    pass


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
    group: Group
    min_workers: int
    setup: Setup

    mixer: Mixer = field(init=False)
    standing: Standing = Standing.STARTING
    position: Position = field(default_factory=Position)
    token: str = ""
    """Tells this job from any other."""
    generation: int = 0
    """Of this job's checkpoints."""
    is_founder: bool = True
    """False if this process came to a job that had begun."""
    reads_steps: bool = False
    """Whether its loop has asked for `job.step`, and so may know when it is done."""
    resumed_at: tuple[int, int] = (0, 0)
    """The epoch in which the job began, and how many of its examples were then done."""
    random_states: dict[str, Any] | None = None
    """To be set when the loop comes to the position that was restored."""
    draws_apart: bool = False
    """Whether its random numbers are known to be its own."""
    after_batches: tuple[list[Any], dict[str, Any]] | None = None
    """The schedules as they were when this epoch's batches ran out: a resume repeats the rest."""
    offers: list[Admit] = field(default_factory=list)
    """To candidates that have not been given its state yet."""
    has_begun: bool = False
    """It has had a state to train from."""
    _relapses: int = 0

    def __post_init__(self) -> None:
        self._relapses = own_life() if self.group.siblings.size > 1 else 0
        self.group.on_exclusion = self._note_exclusion

    @property
    def policy(self) -> Policy:
        return self.strategy._policy

    @property
    def apart(self) -> bool:
        """While it is, it neither mixes, comes to barriers nor saves."""
        return self.standing in APART

    @property
    def is_behind_its_state(self) -> bool:
        return self.standing in BEHIND_ITS_STATE

    def note(self, event: Occurrence) -> Actions:
        """Change its standing. Returns the actions that are not its own to take."""
        self.standing, actions = next_standing(self.standing, event)
        if Action.SET_RANDOM_STATES in actions and self.random_states:
            set_random_states(self.random_states, self.replica.weights.device)
            self.random_states = None
        return actions

    def note_state_loaded(self) -> None:
        self.has_begun = True
        self.note(Occurrence.LOADED_IN_EPOCHS if self.position.in_epochs else Occurrence.LOADED)

    def draw_apart(self) -> None:
        """Worker 0 keeps the numbers that one process would draw."""
        if not self.draws_apart and self.group.rank:
            device = self.replica.weights.device
            set_random_states(fresh_random_states(self.group.rank, device), device)
        self.draws_apart = True

    def start_mixer(self, saved: Mapping[str, Any] | None = None) -> None:
        """`saved` is from a snapshot, and is read straight into what the new mixer holds."""
        self.replica.growth = Growth(self.replica.weights)
        self.replica.statistics.repair()
        self.mixer = Mixer(self.replica.weights)  # frees what an earlier one held
        self.mixer = self.strategy._start(self.replica, self.group)
        if saved is not None:
            self.mixer.load_state_dict(load(saved, into=self.mixer.state_dict()))
        release_fragments(self.replica.weights)

    def unless_left_out(self) -> contextlib.AbstractContextManager[None]:
        """Leave the block if this worker stops being a member: it can ask to return later."""
        return contextlib.suppress(*[NotAMemberError] * self.policy.spares_members)

    def verify(self) -> None:
        """That the job may go on, and that this worker's weights are recent enough to mix."""
        if self.policy.keeps_own_pace and self.group.was_left_behind() and self.group.is_member:
            self.group.rejoin("was frozen while the others trained on")
        self.group.check()
        if self.group.siblings.size == 1 or not self.policy.spares_members:
            self.require_enough(self.group.membership)  # a replica asks between steps, as one

    def is_sound(self) -> bool:
        """Each worker of the replica must ask."""
        return all(self.group.siblings.gather("saving", self.replica.is_sound()))

    def note_step(self) -> None:
        self.replica.after_step()
        growth = self.replica.growth
        self.group.own.norm = float(f"{growth.usual:.2g}")
        if self.group.meter.wants_sample:
            self._feed_meter()
        if growth.may_jump:
            excess = growth.excess()
            self.group.own.norm = float(f"{growth.norm:.2g}")
            if not self._stands_out(excess, EXPLODED):
                growth.accept()

    def _feed_meter(self) -> None:
        meter, weights = self.group.meter, self.replica.weights
        meter.wants_sample = False
        meter.read_losses()
        if not self.group.alone and not self.group.siblings.index:
            meter.sample = weights.sample().half().cpu().numpy()
            share, norm = len(meter.sample) / weights.count, self.replica.growth.norm
            meter.sample_scale = 1 / (math.sqrt(share) * norm) if 0 < norm < math.inf else 0.0

    def _stands_out(self, excess: float, limit: float) -> bool:
        """Not if the data's scale or mixing is the cause: then another's weights are as large."""
        if not limit < excess < math.inf:
            return excess > limit
        group, norm = self.group, excess * self.replica.growth.usual

        def is_usual() -> bool:
            norms = [other.norm for other in group.others()]
            return not norms or norm < limit * max(norms)

        usual = group.wait(is_usual, seconds=_COMPARING_SECONDS)
        return not usual and any(other.norm for other in group.others())

    def verify_weights(self, wait: bool = True) -> None:
        """Before they mix. Without `wait`, what a GPU finds is acted on a step later."""
        if self.group.replicas <= 1:
            return
        limit = SUSPECT if self.policy.spares_members else EXPLODED
        excess = self.replica.growth.excess(wait)
        if self._stands_out(excess, limit):
            self._relapses += 1
            if not self.policy.spares_members or self._relapses > _MOST_RELAPSES:
                times = f", {self._relapses} times" * (self._relapses > 1)
                raise LooseknitError(
                    f"Training diverged on worker {self.group.rank}{times}. Lower the learning "
                    "rate or clip the gradient, and check its data for NaN and for outliers."
                )
            self.group.rejoin(DIVERGED)
            self.group.check()
        elif excess > limit:
            self.replica.growth.accept()

    def require_enough(self, membership: Membership) -> None:
        fewest = membership.views[-1].fewest
        if not self.policy.spares_members and fewest < membership.founders:
            raise WorkerLostError(self.group.first_loss())
        if fewest < self.min_workers:
            view = next(view for view in membership.views if view.fewest < self.min_workers)
            raise TooFewWorkersError(
                f"{membership.fate(view.lost)} That left fewer than {self.min_workers} workers."
            )

    def _note_exclusion(self) -> None:
        before = self.standing
        self.note(Occurrence.EXCLUDED)
        is_news = self.has_begun and self.standing is not before
        if is_news and self.group.siblings.size > 1 and self.policy.spares_members:
            raise LeftOutError(f"The job has gone on without worker {self.group.rank}'s replica.")
