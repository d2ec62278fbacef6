"""How a new or returning worker becomes a copy of a live one, at the same point of its loop."""

from collections.abc import Callable

from looseknit.cluster.membership import FINISHED, Admit
from looseknit.cluster.parcels import receive_parcel, send_parcel
from looseknit.cluster.reports import LeftOutError
from looseknit.errors import UsageError, WorkerLostError
from looseknit.job.agreement import changes
from looseknit.job.packing import pack
from looseknit.job.snapshot import (
    FORMAT_VERSION,
    Snapshot,
    is_sound,
    load_parameters,
    load_training_state,
    open_snapshot,
    take_snapshot,
)
from looseknit.job.worker import NOT_FINITE, Worker

_LINK = "handover"
_ATTEMPTS = 10


def admit_candidates(worker: Worker) -> None:
    """Call it between two steps. Whichever member gets there first hands over its state."""
    roster, membership = worker.roster, worker.roster.membership
    for candidate in membership.candidates:
        status = roster.lookout.statuses.get(candidate)
        offer = Admit(roster.id, candidate, roster.meetings)
        if status and status.ready and membership.allows(offer) and is_sound(worker):
            roster.propose(offer)
            if membership.admissions.get(candidate) == offer:
                send_parcel(worker.cluster, candidate, _LINK, _welcome(worker))


def join(worker: Worker, idle: Callable[[], None]) -> None:
    snapshot, roster = _fetch(worker, idle), worker.roster
    if "refusal" in snapshot:
        raise UsageError(snapshot["refusal"])
    if listed := changes(snapshot["facts"], worker.facts, "in the job"):
        raise UsageError(f"This worker differs:{listed}\nGive it the job's model and settings.")
    load_parameters(worker, snapshot)
    load_training_state(worker, snapshot)
    worker.token, worker.generation, roster.own.saves, roster.own.saved = snapshot["job"]
    worker.late, worker.random_states = True, None
    worker.optimizer.zero_grad()
    worker.start_mixer()
    worker.mixer.load_state_dict(snapshot["mixer"])


def _welcome(worker: Worker) -> bytes:
    own = worker.roster.own
    try:
        return take_snapshot(worker, job=[worker.token, worker.generation, own.saves, own.saved])
    except UsageError as error:  # no reason to stop those that are training
        return pack({"format_version": FORMAT_VERSION, "refusal": str(error)})


def _fetch(worker: Worker, idle: Callable[[], None]) -> Snapshot:
    roster, membership = worker.roster, worker.roster.membership
    excuse = membership.lost.get(worker.roster.id) or next(reversed(membership.lost.values()), "")
    for _ in range(_ATTEMPTS):
        if roster.id not in membership.candidates:
            roster.knock("lost the worker that was handing it the job's state")
        if membership.members == (roster.id,):
            break
        if not _await_answer(worker, idle) or not membership.members:
            break
        try:
            roster.check()
            worker.cluster.follow_founders()
            data = receive_parcel(worker.cluster, membership.admissions[roster.id].by, _LINK)
        except WorkerLostError:
            if roster.failure:
                raise
        else:
            roster.lookout.left_behind = False
            return open_snapshot(data, "The job's state")
    idle()
    because = " Training diverged: its weights are not finite." * (excuse == NOT_FINITE)
    if FINISHED in membership.lost.values():
        raise LeftOutError(f"The job has finished without worker {roster.rank}.{because}")
    kind = LeftOutError if set(membership.members) - {roster.id} else WorkerLostError
    raise kind(f"No worker could give worker {roster.rank} its state.{because}")


def _await_answer(worker: Worker, idle: Callable[[], None]) -> bool:
    roster, membership = worker.roster, worker.roster.membership
    holder, began = membership.holder_of(roster.rank), roster.clock.now()

    def watch() -> None:
        idle()
        outlasted = roster.clock.now() - began > roster.limits.lease
        if outlasted and holder in membership.members and holder != roster.id:
            raise UsageError(f"The job already has a worker {roster.rank}. Set another RANK.")

    roster.own.ready = True
    try:
        return roster.wait(
            lambda: roster.id not in membership.candidates or not membership.members, watch
        )
    finally:
        roster.own.ready = False
