"""Follows a worker's place in its loop: it mixes after each step, and acts in the gaps.

`states.py` says where those are.
"""

from collections.abc import Callable

from looseknit.job.barriers import Barriers
from looseknit.job.lone_calls import BY_ALL, NEVER, Call, Mark, waiting_calls
from looseknit.job.recovery import transfer
from looseknit.job.recovery.checkpoint import Checkpointer
from looseknit.job.states import Action, Occurrence, Place, next_place
from looseknit.job.worker import Worker

_STAGES = {Place.IN_BATCH: 1, Place.STEPPED: 1, Place.AFTER_BATCHES: 2, Place.AFTER_LAST_STEP: 2}
_STEPS_OF_DOUBT = 10


class LoopTracker:
    def __init__(
        self, worker: Worker, barriers: Barriers, checkpointer: Checkpointer | None
    ) -> None:
        self._worker, self._group = worker, worker.group
        self._barriers, self._checkpointer = barriers, checkpointer
        self.place, self._has_counted = Place.OUTSIDE_EPOCHS, False
        self.number = 0
        """That `job.steps` has given, or is about to."""
        self.is_balanced = False
        """Whether faster workers take more of the loop."""
        self.has_found_it_leads = False
        """By `job.is_leader`, since the last step."""
        self.on_leaving_early: list[Callable[[], None]] = []

    @property
    def in_epochs(self) -> bool:
        return self.place not in (Place.OUTSIDE_EPOCHS, Place.IN_STEPS)

    def skip_what_is_left(self) -> None:
        """Of any loop that was left early, so that a resume does not go back into it."""
        for skip in self.on_leaving_early:
            skip()

    def call(self, may_guess: bool = False) -> Call:
        """For a barrier that the loop asks for now."""
        mark, place = self._mark(), self.place
        if place is Place.OUTSIDE_EPOCHS and self._has_counted:
            return BY_ALL  # workers may leave a loop at different places
        is_dealt_evenly = place in (Place.IN_BATCH, Place.STEPPED) and not self.is_balanced
        may_guess &= is_dealt_evenly or place is Place.OUTSIDE_EPOCHS
        if may_guess and self.has_found_it_leads:
            steps = -1 if self._barriers.has_called_alone else 2 * mark.steps + _STEPS_OF_DOUBT
            return Call(mark._replace(steps=steps), is_guess=True)
        return Call(mark._replace(steps=NEVER))

    def after_step(self) -> None:
        worker = self._worker
        worker.position.steps += 1
        self._group.own.steps = worker.position.steps
        self._group.own.work += 1
        self._barriers.steps += 1
        worker.note_step()
        worker.note(Occurrence.COUNTED_STEPS)
        self.has_found_it_leads = False
        self._mix()
        if unfrozen := worker.replica.unfrozen():
            self._barriers.thaw(unfrozen, self.call())
        if not self.in_epochs:
            worker.position.in_epochs &= worker.is_behind_its_state
            worker.after_batches = None
        self.note(Occurrence.STEP_TAKEN)

    def rejoin_if_left_out(self) -> None:
        worker = self._worker
        self._group.refresh()
        if worker.policy.spares_members and Action.FETCH_STATE in worker.note(
            Occurrence.MAY_REJOIN
        ):
            transfer.join(worker, self.stop_if_asked)

    def stop_if_asked(self) -> None:
        if self._checkpointer:
            self._checkpointer.stop_if_asked()

    def note(self, event: Occurrence) -> None:
        worker = self._worker
        self.place, actions = next_place(self.place, event)
        self._has_counted |= event is Occurrence.LOOP_LEFT
        if Action.REJOIN_IF_LEFT_OUT in actions:
            self.rejoin_if_left_out()
        if Action.SAVE_IF_ASKED not in actions or worker.apart or worker.is_behind_its_state:
            return
        with worker.unless_left_out():
            worker.verify()
            if worker.min_workers > 1:
                worker.require_enough(self._group.known_to_replica())
            if self._checkpointer:
                position = worker.position
                steps = position.steps if event is Occurrence.STEP_TAKEN else 0
                place = [position.epoch, position.number, position.done, steps]
                self._checkpointer.between_steps(place)
            if self._has_passed_a_call():
                self._barriers.assist()
            if Action.ADMIT_CANDIDATES in actions:
                transfer.admit_candidates(worker)

    def _mark(self) -> Mark:
        position, stage = self._worker.position, _STAGES.get(self.place, 0)
        number = self.number if self.place is Place.IN_STEPS else position.number
        return Mark(position.epoch, number, stage, self._barriers.steps_since_last)

    def _has_passed_a_call(self) -> bool:
        if self._worker.policy.shares_gradients:
            return False
        has_passed = any(self._mark() > mark for mark in waiting_calls(self._group))
        return self._group.siblings.first("the end of a step", has_passed)

    def _mix(self) -> None:
        worker = self._worker
        if worker.apart and worker.policy.spares_members:
            return
        with worker.unless_left_out():
            worker.verify()
            if worker.policy.mixes_every_step:
                worker.verify_weights(wait=False)  # the others mix only at barriers
            with worker.replica.copies.following():
                request = worker.mixer.step()
            if worker.policy.mixes_every_step and not worker.policy.shares_gradients:
                worker.replica.share_weights()
            self._barriers.request(request)
