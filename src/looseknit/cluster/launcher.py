"""Starts a job's workers on this machine, holds their store, and leaves none behind."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING

from looseknit.cluster.addresses import listen
from looseknit.cluster.placement import LAUNCHER_VARIABLE, find_placement
from looseknit.errors import LooseknitError, UsageError

if TYPE_CHECKING:
    from torch.distributed import Store

MOST_WORKERS = 256
_EXPLAINING_SECONDS = 2.0  # after one worker fails, for the others to say why
_STOPPING_SECONDS = 5.0


def launch(command: Sequence[str], workers: int) -> None:
    """Run `command` in each worker. If one fails, stop the others and raise its error."""
    if not 1 <= workers <= MOST_WORKERS:
        raise UsageError(f"--workers is {workers}. Give 1 to {MOST_WORKERS} for one machine.")
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    processes: list[subprocess.Popen[bytes]] = []
    with _exit_on_signals():
        try:
            for rank in range(workers):
                environment = _environment(rank, workers, port)
                # In a group of its own, a worker that read the terminal would be stopped.
                processes.append(
                    subprocess.Popen(
                        command, env=environment, stdin=subprocess.DEVNULL, process_group=0
                    )
                )
            # Imported now, torch loads while the workers start.
            from looseknit.cluster.store import serve

            store = serve(listener)
            failed = _wait_for_failure(processes)
            if failed is not None:
                _wait(processes, _EXPLAINING_SECONDS)
        except KeyboardInterrupt:
            _signal(processes, signal.SIGINT)
            raise
        finally:
            _signal(processes, signal.SIGTERM)
            _signal(processes, signal.SIGKILL)
    if failed is not None:
        raise _reported_error(store, workers) or _exit_error(failed, processes[failed].returncode)


def report_to_launcher(error: LooseknitError) -> bool:
    """In a worker of ours, hand the error to the launcher, so that it is printed only once."""
    if LAUNCHER_VARIABLE not in os.environ or (placement := find_placement()) is None:
        return False
    if os.environ[LAUNCHER_VARIABLE] != str(os.getppid()):
        return False
    from looseknit.cluster.store import connect

    try:
        store = connect(placement)
        store.set(f"error/{placement.rank}", json.dumps([error.exit_code, str(error)]))
        return bool(store.check([f"error/{placement.rank}"]))  # `set` awaits no answer
    except RuntimeError:
        return False


def _environment(rank: int, workers: int, port: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": workers,
        "LOCAL_WORLD_SIZE": workers,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        LAUNCHER_VARIABLE: os.getpid(),
        # A script's own init_process_group then uses our store, as it would torchrun's.
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    defaults = {"OMP_NUM_THREADS": str(max(1, (cores or 1) // workers))}
    return defaults | dict(os.environ) | {name: str(value) for name, value in place.items()}


def _wait_for_failure(processes: list[subprocess.Popen[bytes]]) -> int | None:
    while True:
        codes = [process.poll() for process in processes]
        if any(codes):  # a death by signal is the cause of the other exits, if there is one
            return min((code, rank) for rank, code in enumerate(codes) if code)[1]
        if None not in codes:
            return None
        time.sleep(0.05)


def _wait(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def _signal(processes: list[subprocess.Popen[bytes]], stop: signal.Signals) -> None:
    """Each worker leads a process group, which holds its loader processes too."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, stop)
    _wait(processes, _STOPPING_SECONDS)


def _reported_error(store: "Store", workers: int) -> LooseknitError | None:
    """A user's mistake before any other error, since the others follow from it."""
    keys = [key for rank in range(workers) if store.check([key := f"error/{rank}"])]
    if not keys:
        return None
    code, message = max((json.loads(store.get(key)) for key in keys), key=lambda error: error[0])
    return UsageError(message) if code == UsageError.exit_code else LooseknitError(message)


def _exit_error(rank: int, code: int) -> LooseknitError:
    how = (
        f"exited with code {code}" if code > 0 else f"ended on a signal ({signal.strsignal(-code)})"
    )
    return LooseknitError(f"Worker {rank} {how}, so the job was stopped.")


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    def exit_now(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    watched = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, exit_now) for number in watched}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
