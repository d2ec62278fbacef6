"""Where this process stands in its job, as the program that started it says."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from looseknit.cluster.addresses import LOOPBACK, coordinator_address
from looseknit.cluster.hub.invitation import INVITE_VARIABLE
from looseknit.cluster.reports import LAUNCHER_VARIABLE
from looseknit.errors import UsageError

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the ids of batch and interactive shells


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    host: str
    port: int
    hosts_store: bool
    store_is_torchruns: bool = False

    def store_address(self) -> str:
        return self.host if self.store_is_torchruns else coordinator_address(self.host)


def find_placement(
    environ: Mapping[str, str] = os.environ, invited: bool = False
) -> Placement | None:
    """Read what our launcher, torchrun, SLURM or the user has set; None for a lone process.

    One that is `invited` to a hub needs no MASTER_ADDR.
    """
    if "RANK" in environ or environ.get("WORLD_SIZE", "1") != "1":
        return _from_rank(environ, invited or bool(environ.get(INVITE_VARIABLE)))
    if _is_slurm_task(environ):
        return _from_slurm(environ)
    return None


def was_restarted(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether this job is an automatic new attempt at the same command."""
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return any(environ.get(name, "0") != "0" for name in counts)


def is_torchruns_worker(environ: Mapping[str, str] = os.environ) -> bool:
    return "TORCHELASTIC_RUN_ID" in environ and LAUNCHER_VARIABLE not in environ


def torchrun_dies_of_slurms_warning(environ: Mapping[str, str] = os.environ) -> bool:
    """SLURM then kills its workers, whether they have saved or not."""
    handled = environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")
    return is_torchruns_worker(environ) and "SLURM_JOB_ID" in environ and "SIGUSR1" not in handled


def is_torchrun_on_one_machine(environ: Mapping[str, str] = os.environ) -> bool:
    """Nobody joins such a job, whichever of the machine's names torchrun gives it."""
    marks = "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"
    by_torchrun = LAUNCHER_VARIABLE not in environ and any(mark in environ for mark in marks)
    return by_torchrun and environ.get("LOCAL_WORLD_SIZE", "") == environ.get("WORLD_SIZE")


def _from_rank(environ: Mapping[str, str], invited: bool) -> Placement:
    rank, size = _number(environ, "RANK"), _number(environ, "WORLD_SIZE")
    if rank >= size:
        raise UsageError(f"RANK is {rank} but WORLD_SIZE is {size}. Number the workers from 0.")
    local_rank = _number(environ, "LOCAL_RANK") if "LOCAL_RANK" in environ else rank
    if size == 1 or invited:
        environ = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": "0", **environ}
    host, port = _text(environ, "MASTER_ADDR"), _number(environ, "MASTER_PORT")
    if LAUNCHER_VARIABLE in environ:
        return Placement(rank, size, local_rank, host, port, hosts_store=False)
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return Placement(rank, size, local_rank, host, port, False, store_is_torchruns=True)
    host = LOOPBACK if is_torchrun_on_one_machine(environ) else host
    return Placement(rank, size, local_rank, host, port, hosts_store=rank == 0)


def _is_slurm_task(environ: Mapping[str, str]) -> bool:
    # An sbatch script has SLURM_PROCID too, but it runs once: only srun starts the other tasks.
    # And with --pty, only the first has a shell in which to start anything.
    if "SLURM_PROCID" not in environ or "SLURM_PTY_PORT" in environ:
        return False
    if "SLURM_STEP_ID" in environ:
        return _number(environ, "SLURM_STEP_ID") < _FIRST_SPECIAL_SLURM_STEP and (
            environ.get("SLURM_STEP_NUM_TASKS") != "1"
        )
    return environ.get("ENVIRONMENT") != "BATCH" and environ.get("SLURM_NTASKS", "1") != "1"


def _from_slurm(environ: Mapping[str, str]) -> Placement:
    environ = {"SLURM_LOCALID": "0", "SLURM_JOB_ID": "0", "SLURM_STEP_ID": "0", **environ}
    rank = _number(environ, "SLURM_PROCID")
    size = _number(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    hosts = _text(
        environ, "MASTER_ADDR", "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"
    )
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
    if not environ.get("MASTER_ADDR") and not re.search(r",|\[[^\]]*-", hosts):  # one node
        first_host = LOOPBACK
    if "MASTER_PORT" in environ:
        port = _number(environ, "MASTER_PORT")
    else:  # jobs and steps that share a host must not share a port
        job, step = _number(environ, "SLURM_JOB_ID"), _number(environ, "SLURM_STEP_ID")
        port = 20000 + (job + 997 * step) % 10000
    return Placement(rank, size, _number(environ, "SLURM_LOCALID"), first_host, port, rank == 0)


def _text(environ: Mapping[str, str], *names: str) -> str:
    for name in names:
        if environ.get(name):
            return environ[name]
    raise UsageError(
        f"{names[0]} is not set. Give every worker RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, "
        "or start them with `looseknit launch`."
    )


def _number(environ: Mapping[str, str], *names: str) -> int:
    text = _text(environ, *names)
    if not text.strip().isdecimal():
        raise UsageError(f'{names[0]} is "{text}". Set it to a whole number, 0 or more.')
    return int(text)
