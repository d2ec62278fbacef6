"""Process groups of torch's, for DDP and for factorization machines, which need every worker."""

import functools
import logging
import re
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from looseknit.cluster.group import Group
from looseknit.cluster.hub.invitation import refusal_of
from looseknit.cluster.transport.gloo import gloo_group, sever, with_collectives
from looseknit.cluster.transport.nccl import gpu_behind, nccl_group, prove
from looseknit.errors import WorkerLostError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_THREADS = 4
_EXPLAINING_SECONDS = 4.0
_NCCL_TIMEOUTS = 12  # how many of the job's it gets to connect: two minutes, by default
_BROKEN_GROUP = re.compile("gloo/transport|caused pair closure")
_LONGEST_ERROR = 600
_NCCL_FAILS = "NCCL does not work between these GPUs, so allreduce uses gloo, which is slower."
_NCCL_ADVICE = (
    "NCCL_DEBUG=INFO shows more. Under SLURM, ask for --gpus-per-node and not --gpus-per-task, "
    "which hides the GPUs of a node from each other."
)


class NcclTrial(NamedTuple):
    """Both are empty where NCCL does not apply."""

    backend: Any = None
    failure: str = ""


def new_process_group(group: Group, of_counterparts: bool = False) -> dist.ProcessGroup:
    """Of all the founders, or of this one's counterparts. It fails once any founder is lost."""
    step = group.siblings.size if of_counterparts else 1
    workers = range(group.id % step, group.founders, step)
    nccl, failure = try_nccl(group, group.device, workers)
    if failure and group.is_leader:
        log.warning("%s", failure)
    open_store, rank = _store_opener(group, workers), workers.index(group.id)

    def connect() -> tuple[dist.Store, Any]:
        store, lease = open_store(), group.limits.lease
        return store, gloo_group(store, rank, len(workers), group.host, lease, _THREADS)

    connected = _in_background(group, connect)
    group.await_members(connected.done)
    try:
        store, gloo = connected.result()
    except (OSError, RuntimeError) as error:
        raise WorkerLostError(f"The workers cannot connect: {error}") from None
    gloo.set_timeout(timedelta(seconds=group.limits.patience))
    process_group = with_collectives(gloo, store, nccl)
    _once_on_loss(group, lambda: sever(gloo))
    group.refresh()
    if group.first_loss():
        raise WorkerLostError(group.first_loss())
    return process_group


def try_nccl(group: Group, device: torch.device, workers: range | None = None) -> NcclTrial:
    """Every founder calls it. Either all get a backend, or none does."""
    workers = workers or range(group.founders)
    gpus = group.barrier(gpu_behind(device))
    group.require_all()
    if len(set(gpus.values()) - {None}) < len(gpus) or len(workers) == 1:  # NCCL shares no GPU
        return NcclTrial()
    timeout, made = group.limits.timeout, Future[Any]()
    seconds, open_store = _NCCL_TIMEOUTS * timeout, _store_opener(group, workers)

    def connect() -> None:
        rank, patience = workers.index(group.id), group.limits.patience
        made.set_result(nccl_group(open_store(), rank, len(workers), group.host, patience))
        prove(made.result(), device, seconds)

    def abort() -> None:  # on a thread, as it may block for minutes
        made.add_done_callback(lambda _: group.runtime.spawn(made.result().abort))

    def is_over() -> bool:
        return tried.done() or bool(group.first_loss())

    def another_is_done() -> bool:
        return any(other.barrier > group.barriers for other in group.others())

    give_up, tried = _once_on_loss(group, abort), _in_background(group, connect)
    # Once another has its sum, ours is near. If it has failed, ours will never come.
    group.wait(lambda: is_over() or another_is_done(), seconds=seconds)
    group.wait(is_over, seconds=timeout)
    outcomes = group.barrier(_in_brief(tried.exception()) if tried.done() else None)
    group.require_all()
    if set(outcomes.values()) == {""}:
        return NcclTrial(made.result())
    give_up()
    errors = [f"On worker {worker}: {error}" for worker, error in outcomes.items() if error]
    cause = errors[0] if errors else "It did not connect in time"
    return NcclTrial(failure=f"{_NCCL_FAILS} {cause}. {_NCCL_ADVICE}")


def explain(group: Group, error: BaseException) -> WorkerLostError | None:
    """The loss behind an error from a link or from a process group, if that is what it is."""
    in_gloo = isinstance(error, RuntimeError) and _BROKEN_GROUP.search(str(error))
    if not isinstance(error, WorkerLostError | dist.DistBackendError) and not in_gloo:
        return None
    if group.wait(group.first_loss, seconds=_EXPLAINING_SECONDS):
        return WorkerLostError(group.first_loss())
    if in_gloo:
        return WorkerLostError(
            "A connection between two workers broke, or one kept the others waiting too long."
        )
    return WorkerLostError(str(error)) if isinstance(error, WorkerLostError) else None


def _store_opener(group: Group, workers: range) -> Callable[[], dist.Store]:
    """Under keys that no other group has, as long as a barrier lies between any two."""
    if (open_store := group.environment.open_store) is None:
        raise refusal_of("A process group of torch's")
    return functools.partial(
        open_store, f"{group.rendezvous.job}/group{group.barriers}/{workers[0]}"
    )


def _in_background(group: Group, call: Callable[[], Result]) -> Future[Result]:
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)
        group.agent.notify()

    group.runtime.spawn(run)
    return outcome


def _once_on_loss(group: Group, action: Callable[[], None]) -> Callable[[], None]:
    """Returns a way to have it done sooner."""
    due = [action]

    def act() -> None:
        while due:
            due.pop()()

    group.on_loss.append(act)
    return act


def _in_brief(error: BaseException | None) -> str:
    if error is None:
        return ""
    return " ".join(str(error).split())[:_LONGEST_ERROR].rstrip(".") or type(error).__name__
