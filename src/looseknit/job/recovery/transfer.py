"""How a new or returning worker becomes a copy of a live one, at the same point of its loop.

The state passes through a temporary file at each end. So the donor trains on while it is sent, and
the newcomer changes nothing until it has it all.
"""

import contextlib
import io
from collections.abc import Callable
from typing import IO

from looseknit.cluster.control.events import FINISHED, Admit
from looseknit.cluster.file_transfer import receive_file, send_file
from looseknit.cluster.group import NotAMemberError
from looseknit.cluster.reports import LeftOutError
from looseknit.cluster.transport.link import LinkDownError
from looseknit.errors import UsageError, WorkerLostError
from looseknit.files.spool import spooling
from looseknit.job.agreement import changes
from looseknit.job.data.random_states import fresh_random_states
from looseknit.job.recovery.snapshot import (
    FORMAT_VERSION,
    load_training_state,
    open_snapshot,
    own_part,
    snapshot_of,
)
from looseknit.job.setup import Setup
from looseknit.job.states import Occurrence
from looseknit.job.worker import DIVERGED, Worker
from looseknit.replica.packing import load, pack

_LINK = "state"
_ADMITTING_SECONDS = 0.5
_ATTEMPTS = 10


def admit_candidates(worker: Worker) -> None:
    """Call it between two steps. Whichever member gets there first hands over its state."""
    group, siblings = worker.group, worker.group.siblings
    offers = (Admit(group.id, each, group.barriers) for each in group.membership.candidates)
    due = [offer for offer in offers if _is_due(worker, offer)]
    has_due, has_made = siblings.first("the end of a step", [bool(due), bool(worker.offers)])
    for offer in due if has_due and worker.is_sound() else ():
        if _is_due(worker, offer):
            worker.offers.append(offer)
            group.propose(offer, _ADMITTING_SECONDS)
    if has_due or has_made:
        for newcomer in siblings.first("a newcomer", _take_admitted(worker)):
            if file := _welcome(worker):
                send_file(group, newcomer, _LINK, file)


def admit_returning(worker: Worker) -> None:
    """At the end of the loop, for those who are back from a partition only now."""
    group = worker.group

    def all_are_ready() -> bool:
        statuses = map(group.statuses.get, group.membership.candidates)
        return all(status and status.ready for status in statuses)

    group.wait(all_are_ready, group.check, group.limits.timeout)
    admit_candidates(worker)


def turn_away_newcomers(worker: Worker) -> None:
    """At a barrier, where there is no state to give to one that was admitted too late."""
    for newcomer in _take_admitted(worker):
        send_file(worker.group, newcomer, _LINK, io.BytesIO())


def _is_due(worker: Worker, offer: Admit) -> bool:
    membership, statuses = worker.group.membership, worker.group.statuses
    are_ready = (w in statuses and statuses[w].ready for w in membership.replica_of(offer.worker))
    return membership.allows(offer) and offer not in worker.offers and all(are_ready)


def _take_admitted(worker: Worker) -> list[int]:
    """Those who have become members by this worker's offers, and are owed an answer."""
    group, admitted = worker.group, []
    for offer in list(worker.offers):
        is_current = offer.by == group.id and offer.barriers == group.barriers
        if is_current and group.membership.admissions.get(offer.worker) == offer:
            admitted.append(offer.worker)
        elif is_current and offer.worker in group.membership.candidates:
            continue
        worker.offers.remove(offer)
    return admitted


def join(worker: Worker, idle: Callable[[], None]) -> None:
    if (file := _fetch(worker, idle)) is None:  # all the others are gone, so its own state stands
        worker.start_mixer()
        worker.note(Occurrence.LOADED)
        return
    with file, worker.group.siblings.open_firsts(file) as state:
        snapshot, own = open_snapshot(state, "The job's state"), worker.group.own
        if "refusal" in snapshot:
            raise UsageError(snapshot["refusal"])
        if listed := changes(snapshot["facts"], worker.facts, "in the job"):
            raise UsageError(f"This worker differs:{listed}\nGive it the job's model and settings.")
        snapshot = own_part(snapshot, worker) or snapshot
        for optimizer in worker.replica.optimizers.given:
            optimizer.zero_grad()
        worker.replica.load_parameters(snapshot["parameters"])
        load_training_state(worker, snapshot)
        if not worker.token:
            steps, device = worker.position.steps, worker.replica.weights.device
            worker.random_states = fresh_random_states(steps, device) if steps else None
        worker.token, worker.generation, own.saves, own.saved, worker.resumed_at = snapshot["job"]
        worker.setup = Setup(**load(snapshot["setup"]))
        worker.start_mixer(snapshot["mixer"])
    worker.note_state_loaded()


def _welcome(worker: Worker) -> IO[bytes] | None:
    """On the first worker of the replica."""
    own = worker.group.own
    job = [worker.token, worker.generation, own.saves, own.saved, worker.resumed_at]
    try:
        with snapshot_of(worker, job=job) as data:
            if data is None:
                return None
            with spooling() as file:
                file.writelines(data())
    except UsageError as error:  # no reason to stop those that are training
        refusal = f"Worker {worker.group.rank} cannot hand on the job's state. {error}"
        return io.BytesIO(b"".join(pack({"format_version": FORMAT_VERSION, "refusal": refusal})))
    return file


def _fetch(worker: Worker, idle: Callable[[], None]) -> IO[bytes] | None:
    group, has_own_state = worker.group, bool(worker.token)
    own = (w for w, address in group.membership.addresses.items() if address == group.address)
    has_diverged = DIVERGED in map(group.membership.lost.get, own)
    for _ in range(_ATTEMPTS):
        group.rejoin("lost the worker that was handing it the job's state")
        if group.is_leader and has_own_state and not has_diverged:
            return None
        if group.is_leader or not _await_answer(worker, idle):
            break
        with contextlib.suppress(NotAMemberError, LinkDownError):
            group.check()
            # The state crosses to the replica's first worker, which tells the others that it has.
            first, *others = group.membership.replica_of(group.id)
            donor = group.membership.admissions[first].by if first == group.id else first
            file = receive_file(group, donor, _LINK)
            if file.seek(0, io.SEEK_END):
                for other in others if first == group.id else ():
                    send_file(group, other, _LINK, io.BytesIO(b"here"))
                group.agent.pauses.left_behind = False
                return file
            file.close()
    idle()
    because = " Training diverged on it." * has_diverged
    if FINISHED in group.membership.lost.values():
        raise LeftOutError(f"The job has finished without worker {group.rank}.{because}")
    kind = LeftOutError if set(group.membership.members) - {group.id} else WorkerLostError
    raise kind(
        f"No worker could give worker {group.rank} its state: they have ended, or are out of "
        f"reach.{because}"
    )


def _await_answer(worker: Worker, idle: Callable[[], None]) -> bool:
    group = worker.group
    holder, began = group.membership.holder_of(group.rank), group.now()

    def watch() -> None:
        idle()
        outlasted = group.now() - began > group.limits.lease + group.limits.timeout
        if outlasted and holder in group.membership.members and holder != group.id:
            raise UsageError(f"The job already has a worker {group.rank}. Set another RANK.")

    def is_answered() -> bool:
        return group.id not in group.membership.candidates or group.is_stranded

    group.own.ready = True
    group.hurry()
    try:
        return group.wait(is_answered, watch) and not group.is_stranded
    finally:
        group.own.ready = False
