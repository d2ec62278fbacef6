"""Putting a stopped job back in SLURM's queue."""

import logging
import os
import re
import signal
import subprocess
from collections.abc import Mapping

log = logging.getLogger(__name__)

_SECONDS = 60
_ENDED = ("COMPLET", "CANCELLED", "PREEMPTED", "PENDING", "REQUEUE")


def requeue_after(stop: int) -> None:
    """Call it once every worker has saved, because it ends the allocation."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if not job.isdecimal() or stop not in (signal.SIGUSR1, signal.SIGTERM):
        return
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # the last task's id is the whole array's
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID', job)}_{task}"
    try:
        if reason := _why_not(stop, _show("job", job)):
            log.warning("looseknit does not requeue SLURM job %s: %s.", job, reason)
        else:
            _ask("scontrol", "requeue", job)
            log.warning("SLURM job %s is requeued.", job)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("SLURM job %s could not be requeued: %s", job, error)


def _why_not(stop: int, job: Mapping[str, str]) -> str:
    if job.get("BatchFlag") == "0":
        return "sbatch did not start it"
    if job.get("Requeue") == "0":
        return "it has --no-requeue, or the cluster wants --requeue"
    if job.get("Reason") == "TimeLimit":
        return ""
    if job.get("JobState", "").startswith(_ENDED):  # a requeue would undo scancel
        return "SLURM is cancelling or requeuing it already"
    if job.get("PreemptTime", "None") != "None":
        # SLURM itself requeues only a job that outlasts its GraceTime.
        return "" if "REQUEUE" in _preempt_mode(job) else "this cluster cancels what it preempts"
    return "" if stop == signal.SIGUSR1 else "SIGTERM came before its time limit"


def _preempt_mode(job: Mapping[str, str]) -> str:
    cluster = _show("config")
    if cluster.get("PreemptType") != "preempt/qos":
        return _show("partition", job.get("Partition", "")).get("PreemptMode", "")
    own = _ask("sacctmgr", "-nP", "show", "qos", job.get("QOS", ""), "format=PreemptMode").upper()
    return cluster.get("PreemptMode", "") if "CLUSTER" in own else own


def _show(*what: str) -> dict[str, str]:
    """Of two alike the first counts, since a comment or a command further down may hold any."""
    return dict(reversed(re.findall(r"(\w+)(?:=| += )(\S*)", _ask("scontrol", "show", *what))))


def _ask(*command: str) -> str:
    return subprocess.check_output(command, text=True, errors="replace", timeout=_SECONDS)
