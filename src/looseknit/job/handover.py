"""How a new or returning worker becomes a copy of a live one, at the same point of its loop.

The state passes through a temporary file at each end. So the donor trains on while it is sent, and
the newcomer changes nothing until it has it all.
"""

import io
from collections.abc import Callable
from typing import IO

from looseknit.cluster.membership import FINISHED, Admit
from looseknit.cluster.parcels import receive_parcel, send_parcel
from looseknit.cluster.reports import LeftOutError
from looseknit.errors import UsageError, WorkerLostError
from looseknit.files.spool import spooling
from looseknit.job.agreement import changes
from looseknit.job.setup import Setup
from looseknit.job.snapshot import FORMAT_VERSION, load_training_state, open_snapshot, take_snapshot
from looseknit.job.worker import DIVERGED, Worker
from looseknit.replica.packing import load, pack

_LINK = "handover"
_ATTEMPTS = 10


def admit_candidates(worker: Worker) -> None:
    """Call it between two steps. Whichever member gets there first hands over its state."""
    roster, membership = worker.roster, worker.roster.membership
    for candidate in membership.candidates:
        status = roster.lookout.statuses.get(candidate)
        offer = Admit(roster.id, candidate, roster.meetings)
        if status and status.ready and membership.allows(offer) and worker.replica.is_sound():
            roster.propose(offer)
            if membership.admissions.get(candidate) == offer:
                send_parcel(worker.cluster, candidate, _LINK, _welcome(worker))


def join(worker: Worker, idle: Callable[[], None]) -> None:
    with _fetch(worker, idle) as file:
        snapshot, own = open_snapshot(file, "The job's state"), worker.roster.own
        if "refusal" in snapshot:
            raise UsageError(snapshot["refusal"])
        if listed := changes(snapshot["facts"], worker.facts, "in the job"):
            raise UsageError(f"This worker differs:{listed}\nGive it the job's model and settings.")
        worker.replica.optimizer.zero_grad()
        worker.replica.load_parameters(snapshot["parameters"])
        load_training_state(worker, snapshot)
        worker.token, worker.generation, own.saves, own.saved = snapshot["job"]
        worker.setup = Setup(**load(snapshot["setup"]))
        worker.late, worker.random_states = True, None
        worker.start_mixer(snapshot["mixer"])


def _welcome(worker: Worker) -> IO[bytes]:
    own = worker.roster.own
    job = [worker.token, worker.generation, own.saves, own.saved]
    try:
        with spooling() as file:
            file.writelines(take_snapshot(worker, job=job))
    except UsageError as error:  # no reason to stop those that are training
        refusal = f"Worker {worker.roster.rank} cannot hand on the job's state. {error}"
        return io.BytesIO(b"".join(pack({"format_version": FORMAT_VERSION, "refusal": refusal})))
    return file


def _fetch(worker: Worker, idle: Callable[[], None]) -> IO[bytes]:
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
            file = receive_parcel(worker.cluster, membership.admissions[roster.id].by, _LINK)
        except WorkerLostError:
            if roster.failure:
                raise
        else:
            roster.lookout.left_behind = False
            return file
    idle()
    because = " Training diverged on it." * (excuse == DIVERGED)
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
