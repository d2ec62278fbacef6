"""Jobs under real SLURM. `make test-slurm` runs them."""

import functools
import json

import pytest
from support.commands import ROOT
from support.guides import Reader
from support.slurm import running_slurm, why_there_is_no_slurm

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900)]

# It trains until it is told to end. Each worker notes the step at which each of its lives began.
LOOP = """
import os, sys, time, torch, looseknit
from pathlib import Path
place = Path(sys.argv[1] + os.environ.get("SLURM_ARRAY_TASK_ID", ""))
place.mkdir(exist_ok=True)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
run = None if "no-run" in sys.argv else place / "run"
with looseknit.distribute(model, optimizer, run=run) as job:
    first = job.step
    for step in range(10**9):
        job.model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.1)
        if step == 2:
            with (place / f"lives{job.rank}").open("a") as lives:
                print(first, file=lives)
        if step >= 2 and job.sum((place / "end").exists()):
            break
"""
LAUNCHED = "looseknit launch loop.py"
TORCHRUN = (
    "python -m torch.distributed.run --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=node1:29400"
)


@pytest.fixture
def slurm(tmp_path):
    if reason := why_there_is_no_slurm():
        pytest.skip(reason)
    (tmp_path / "loop.py").write_text(LOOP)
    with running_slurm(tmp_path) as cluster:
        yield cluster


def lives(slurm, place, rank=0):
    file = slurm.folder / place / f"lives{rank}"
    return [*map(int, file.read_text().split())] if file.exists() else []


def training(slurm, command, *options, place="a"):
    job = slurm.submit("--time=60", *options, "--wrap", command)
    slurm.wait(job, lambda: lives(slurm, place))
    return job


def has_saved(slurm, place="a"):
    return any(slurm.folder.glob(f"{place}/run/checkpoints/*/worker0*"))


def assert_resumes_and_ends(slurm, job, place="a"):
    assert slurm.await_rest(job) == ("PENDING", 1)
    (slurm.folder / place / "end").touch()
    slurm.hurry(job)
    slurm.wait(job, lambda: len(lives(slurm, place)) == 2)
    assert slurm.await_rest(job) == ("COMPLETED", 1)
    assert lives(slurm, place)[1] >= 3


def epochs_in(run):
    metrics = run / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [json.loads(line)["epoch"] for line in lines]


def test_the_guides_job_saves_on_usr1_is_requeued_and_finishes(slurm):
    run, shell = slurm.folder / "run", functools.partial(slurm.run, "bash", "-c")
    with Reader("slurm.md", slurm.folder, shell) as reader:
        job = reader.run("sbatch").split()[-1]
        slurm.wait(job, lambda: epochs_in(run))
        reader.run("scancel")
        assert slurm.await_rest(job) == ("PENDING", 1)
        slurm.hurry(job)
        slurm.wait(job, lambda: "Resuming from" in slurm.output(job))
        assert slurm.await_rest(job) == ("COMPLETED", 1)
        reader.finish()
    assert epochs_in(run) == list(range(1, 51))
    assert json.loads((run / "summary.json").read_text())["accuracy"] > 0.9


def test_the_example_is_requeued_before_its_time_limit_and_after_losing_a_node(slurm):
    example = [ROOT / "examples/train.sbatch", "digits", "run", "--device=cpu", "--epochs=10000"]
    job = slurm.submit("--gpus-per-node=2", *example)
    epochs = functools.partial(epochs_in, slurm.folder / "run")
    slurm.wait(job, epochs)

    def await_epochs(more):
        total = len(epochs()) + more
        slurm.wait(job, lambda: len(epochs()) >= total)

    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+120")  # so SLURM sends USR1
    assert slurm.await_rest(job) == ("PENDING", 1)
    assert "DUE TO TIME LIMIT" not in slurm.output(job)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    slurm.hurry(job)
    await_epochs(1)
    slurm.cut_power("node2")
    await_epochs(3)
    assert slurm.facts(job)["NodeList"] == "node1"
    slurm.run("scancel", "--signal=USR1", job)
    assert slurm.await_rest(job) == ("PENDING", 2)
    slurm.hurry(job)
    await_epochs(1)
    assert slurm.facts(job)["NodeList"] == "node[1,3]"
    assert (done := epochs()) == list(range(1, len(done) + 1))


def test_a_task_for_each_worker_is_requeued_at_the_time_limit(slurm):
    job = training(slurm, "srun python loop.py a", "--nodes=2")
    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    assert_resumes_and_ends(slurm, job)
    assert len(lives(slurm, "a", rank=1)) == 2


def test_the_last_task_of_an_array_requeues_itself_alone(slurm):
    array = slurm.submit("--array=0-1", "--wrap", "srun python loop.py a")
    first, last = f"{array}_0", f"{array}_1"
    slurm.wait(last, lambda: lives(slurm, "a0") and lives(slurm, "a1"))
    assert slurm.facts(last)["JobId"] == array
    slurm.run("scancel", "--signal=USR1", last)
    assert_resumes_and_ends(slurm, last, "a1")
    assert [slurm.facts(first)[name] for name in ("JobState", "Restarts")] == ["RUNNING", "0"]


@pytest.mark.parametrize("partition", ["requeuing", "graceful", "cancelling"])
def test_a_preempted_job_saves_and_returns_if_its_partition_says_so(slurm, partition):
    job = training(slurm, f"srun {LAUNCHED} a", f"--partition={partition}", "--exclusive")
    slurm.submit("--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true")
    if partition == "cancelling":
        assert slurm.await_rest(job) == ("FAILED", 0)
        assert has_saved(slurm)
    else:
        assert_resumes_and_ends(slurm, job)


def test_a_cancelled_job_saves_and_stays_cancelled(slurm):
    job = training(slurm, f"srun {LAUNCHED} a")
    slurm.run("scancel", job)
    assert slurm.await_rest(job) == ("CANCELLED", 0)
    assert has_saved(slurm)


def test_a_scripts_own_timeout_saves_and_the_script_goes_on(slurm):
    """SIGALRM is how `timeout` learns that the time is up."""
    wait = "until [ -s a/lives0 ]; do sleep 0.2; done"
    job = training(slurm, f"timeout 1h {LAUNCHED} a & {wait}; kill -ALRM $!; wait $!; echo code $?")
    assert slurm.await_rest(job) == ("COMPLETED", 0)
    assert "code 124" in slurm.output(job)
    assert has_saved(slurm)


@pytest.mark.parametrize(("option", "run"), [("--no-requeue", "run"), ("--requeue", "no-run")])
def test_usr1_does_not_requeue_a_job_that_declines_or_cannot_resume(slurm, option, run):
    job = training(slurm, f"srun {LAUNCHED} a {run}", option)
    slurm.run("scancel", "--signal=USR1", job)
    assert slurm.await_rest(job) == ("FAILED", 0)
    assert has_saved(slurm) == ("it has --no-requeue" in slurm.output(job)) == (run == "run")


def test_torchrun_is_requeued_if_it_passes_usr1_on(slurm):
    signals = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
    job = training(slurm, f"srun {TORCHRUN} {signals} loop.py a", "--nodelist=node1,node2")
    slurm.run("scancel", "--signal=USR1", job)
    assert_resumes_and_ends(slurm, job)
    assert "torchrun dies of" not in slurm.output(job)


def test_torchrun_restarts_a_job_whose_hosts_count_differently(slurm):
    (slurm.folder / "worker.sh").write_text(
        'echo $$ > $SLURMD_NODENAME.worker; echo "count $TORCHELASTIC_RESTART_COUNT"\n'
        "exec python loop.py a"
    )
    command = f"srun {TORCHRUN} --max-restarts=1 --no-python sh worker.sh"
    job = training(slurm, command, "--nodelist=node1,node2")
    slurm.wait(job, lambda: lives(slurm, "a", rank=1))
    slurm.run("sh", "-c", "kill -KILL $(cat node2.worker)")
    slurm.wait(job, lambda: len(lives(slurm, "a")) == len(lives(slurm, "a", rank=1)) == 2)
    (slurm.folder / "a" / "end").touch()
    assert slurm.await_rest(job) == ("COMPLETED", 0)
    assert [slurm.output(job).count(f"count {count}") for count in (0, 1)] == [3, 1]
    assert "torchrun dies of SIGUSR1" in slurm.output(job)
