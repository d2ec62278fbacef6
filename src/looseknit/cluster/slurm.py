"""Putting a stopped job back in SLURM's queue."""

import logging
import os
import re
import signal
import subprocess

log = logging.getLogger(__name__)

_SECONDS = 60


def requeue_after(stop: int) -> None:
    """Call it once every worker has saved, because it ends the allocation."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if not job.isdecimal() or stop not in (signal.SIGUSR1, signal.SIGTERM):
        return
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # the last task's id is the whole array's
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID', job)}_{task}"
    try:
        if stop == signal.SIGUSR1 or not _is_being_ended(job):
            _scontrol("requeue", job)
            log.warning("SLURM job %s is requeued.", job)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("SLURM job %s could not be requeued: %s", job, error)


def _is_being_ended(job: str) -> bool:
    """By scancel, which a requeue would undo, or by preemption, after which SLURM requeues."""
    facts = _scontrol("show", "job", job)
    return bool(re.search(r"JobState=(COMPL|CANCEL|PREEMPT)\w* (?!Reason=TimeLimit)", facts))


def _scontrol(*arguments: str) -> str:
    return subprocess.check_output(["scontrol", *arguments], text=True, timeout=_SECONDS)
