"""Training a round's clients, here or in several processes. Few updates exist at a time."""

import mmap
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

import torch
from torch import Tensor

from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.layout import State, load_state
from looseknit.federated.local import Learner
from looseknit.federated.plan import Account
from looseknit.federated.updates import Update
from looseknit.tasks.task import Examples

Train = Callable[[Sequence[str], int], Iterator[Update]]
"""Takes clients and the round. Each update lasts until the next is asked for."""

_job: Callable[[str, int, int], tuple[int, float]]
"""In a process of the pool, which inherits it."""


@contextmanager
def training(
    learner: Learner,
    start: State,
    clients: Mapping[str, Examples],
    accounts: Mapping[str, Account],
    workers: int,
) -> Iterator[Train]:
    """`start` is the global model's own tensors, and `learner` has another model."""
    if workers == 1:
        yield lambda names, round: (
            learner.update(start, clients[n], round, accounts.get(n)) for n in names
        )
        return
    if any(tensor.is_cuda for tensor in start.values()):
        raise UsageError("--workers is for cores. Leave it out, or give --device cpu.")
    shared = {name: _shared_like(tensor) for name, tensor in start.items()}
    slots = [_shared_like(torch.empty(learner.layout.size)) for _ in range(2 * workers)]

    def job(name: str, round: int, slot: int) -> tuple[int, float]:
        change, examples, loss = learner.update(shared, clients[name], round, accounts.get(name))
        slots[slot].copy_(change)
        return examples, loss

    def train(names: Sequence[str], round: int) -> Iterator[Update]:
        load_state(shared, start)
        running: deque[tuple[int, Future[tuple[int, float]]]] = deque()
        for number in range(len(names) + len(slots)):
            if number >= len(slots):
                slot, future = running.popleft()
                yield Update(slots[slot], *future.result())
            if number < len(names):
                slot = number % len(slots)
                running.append((slot, pool.submit(_run, names[number], round, slot)))

    forking = multiprocessing.get_context("fork")  # a user's task need not be importable
    pool = ProcessPoolExecutor(workers, forking, _begin, (job, os.getpid()))
    try:
        yield train
    except BrokenProcessPool:
        raise LooseknitError("A worker died. To go on, run the same command again.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _shared_like(tensor: Tensor) -> Tensor:
    """Not torch's shared memory, of which a container may have very little."""
    pages = torch.frombuffer(mmap.mmap(-1, tensor.nbytes + 8), dtype=torch.uint8)
    return pages[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def _begin(job: Callable[[str, int, int], tuple[int, float]], parent: int) -> None:
    global _job
    _job = job
    torch.set_num_threads(1)  # the parent's threads are not here to be waited for
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _run(name: str, round: int, slot: int) -> tuple[int, float]:
    return _job(name, round, slot)
