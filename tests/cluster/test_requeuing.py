"""When a job requeues itself. The facts are as SLURM 22.05 prints them; test_slurm.py runs it."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from looseknit.cluster import slurm

RUNNING = dict(JobState="RUNNING", Reason="None", Requeue=1, BatchFlag=1, PreemptTime="None")
PREEMPTED = dict(PreemptTime="2026-01-01T10:00:00")


@pytest.fixture
def requeued(monkeypatch):
    def after(stop, facts, by="partition_prio", qos=""):
        job, jobs = RUNNING | dict(Partition="requeue", QOS="low") | facts, []

        def answer(*command):
            match command:
                case "scontrol", "requeue", name:
                    return jobs.append(name)
                case "scontrol", "show", "job", _:
                    lines = (f"   {name}={value}" for name, value in job.items())
                    return "\n".join([*lines, "   Command=train.sbatch Requeue=0"])
                case "scontrol", "show", "config":
                    return f"PreemptMode     = REQUEUE\nPreemptType     = preempt/{by}\n"
                case "scontrol", "show", "partition", name:
                    return f"PartitionName={name}\n   OverTimeLimit=NONE PreemptMode={name.upper()}"
                case "sacctmgr", *_, "low", "format=PreemptMode":
                    return f"{qos}\n"

        monkeypatch.setattr(slurm, "_ask", answer)
        slurm.requeue_after(stop)
        return jobs

    monkeypatch.setenv("SLURM_JOB_ID", "40")
    return after


@pytest.mark.parametrize(
    ("stop", "facts", "expected"),
    [
        (SIGUSR1, {}, True),
        (SIGUSR1, dict(JobState="SIGNALING"), True),
        (SIGUSR1, dict(JobState="COMPLETING"), False),  # cancelled while it saved
        (SIGUSR1, dict(Requeue=0), False),
        (SIGUSR1, dict(BatchFlag=0), False),
        (SIGUSR1, PREEMPTED | dict(Partition="cancel"), False),
        (SIGINT, {}, False),
        (SIGTERM, {}, False),
        (SIGTERM, dict(JobState="COMPLETING"), False),
        (SIGTERM, dict(JobState="COMPLETING", Reason="TimeLimit"), True),
        (SIGTERM, dict(JobState="COMPLETING", Reason="TimeLimit", Requeue=0), False),
        (SIGTERM, PREEMPTED, True),
        (SIGTERM, PREEMPTED | dict(JobState="COMPLETING"), False),
        (SIGTERM, PREEMPTED | dict(Partition="cancel"), False),
    ],
)
def test_a_job_is_requeued_only_if_it_is_meant_to_go_on(requeued, stop, facts, expected):
    assert requeued(stop, facts) == ["40"] * expected


@pytest.mark.parametrize(("mode", "expected"), [("requeue", 1), ("cancel", 0), ("cluster", 1)])
def test_a_qos_that_preempts_decides(requeued, mode, expected):
    assert requeued(SIGTERM, PREEMPTED, by="qos", qos=mode) == ["40"] * expected


def test_a_task_of_an_array_requeues_itself_alone(requeued, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "40")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    assert requeued(SIGUSR1, {}) == ["40_3"]
