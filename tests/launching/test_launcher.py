import contextlib
import json
import os
import signal
from pathlib import Path

import pytest
from support import commands
from support.commands import in_background
from support.forked import Command, looseknit
from support.workers import free_port, wait_until

REPORT = """
import json, os, sys
print(json.dumps([os.environ["RANK"], os.environ["WORLD_SIZE"], sys.argv[1:]]) + "\\n", end="")
"""
SLEEP = """
import os, subprocess, sys, time
print(f"{os.getpid()}\\n{subprocess.Popen(['sleep', '200']).pid}\\n", end="", flush=True)
print("a log line", file=sys.stderr)
if os.environ["RANK"] == sys.argv[1]:
    sys.exit(7)
time.sleep(200)
"""
FAULTY = """
import os, signal, sys, time, torch, looseknit
from pathlib import Path
place, strategy, victim = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with looseknit.distribute(model, optimizer, strategy, run=place / "run") as job:
    for epoch in job.epochs(1000):
        (place / f"trains{job.rank}").touch()
        if (job.rank, epoch) == (victim, 2) and not (place / "died").exists():
            (place / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        job.model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.2)
        if job.sum(1) >= int(sys.argv[4]) and job.sum(epoch > 3):
            break
    print(f"{job.rank} {job.step}\\n", end="")
"""
PAUSED = """
import os, signal, subprocess, torch, looseknit
model = torch.nn.Linear(2, 2)
for block in range(2):
    if block and os.environ["RANK"] == "0":
        subprocess.Popen(["sh", "-c", f"sleep 11; kill -CONT {os.getpid()}"])
        signal.raise_signal(signal.SIGSTOP)
    with looseknit.distribute(model, torch.optim.SGD(model.parameters()), timeout=2) as job:
        print(f"{job.sum(1):g}\\n", end="", flush=True)
"""
LISTENING = """
import os, torch, looseknit
from pathlib import Path
model = torch.nn.Linear(2, 2)
with looseknit.distribute(model, torch.optim.SGD(model.parameters(), 1)) as job, job.averaged():
    files = [*Path("/proc/self/fd").iterdir(), *Path(f"/proc/{os.getppid()}/fd").iterdir()]
    ours = {os.path.realpath(file).split("[")[-1][:-1] for file in files}
    tables = Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()
    for row in map(str.split, tables.splitlines()):
        if row[3] == "0A" and row[9] in ours:
            print(row[1].split(":")[0] + "\\n", end="")
"""


def script(folder, text):
    (folder / "script.py").write_text(text)
    return folder / "script.py"


def assert_gone(pids):
    def runs(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{int(pid)}/stat").read_text().split()[2] != "Z"

    wait_until(lambda: not any(map(runs, pids)), seconds=10)


def test_what_follows_the_script_is_the_scripts(tmp_path):
    arguments = ["--workers", "9", "--help", "a b", "--", "-x"]
    result = commands.looseknit("launch", "--workers", 2, script(tmp_path, REPORT), *arguments)
    lines = result.stdout.splitlines()
    assert sorted(map(json.loads, lines)) == [[rank, "2", arguments] for rank in "01"]


def test_workers_given_too_late_is_pointed_out(tmp_path):
    assert "one worker" in looseknit("launch", script(tmp_path, REPORT), "--workers", 2).stderr


def test_an_error_before_training_stops_all(tmp_path):
    result = commands.looseknit("launch", "--workers", 3, script(tmp_path, SLEEP), 1, code=1)
    assert "Worker 1 exited with code 7" in result.stderr
    assert "[1] a log line" in result.stderr.splitlines()
    assert_gone(result.stdout.split())


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_stopped_launcher_leaves_no_worker_and_no_child_of_one(tmp_path, stop):
    with in_background("launch", "--workers=2", script(tmp_path, SLEEP), "none") as launcher:
        pids = [launcher.stdout.readline() for _ in range(4)]
        launcher.send_signal(stop)
        assert launcher.wait(60) == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert_gone(pids)


def test_a_script_with_nothing_to_resume_from_is_not_requeued(tmp_path):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\ntouch {tmp_path}/called")
    (tmp_path / "scontrol").chmod(0o755)
    slurm = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}
    with Command("launch", script(tmp_path, SLEEP), "none", env=os.environ | slurm) as job:
        wait_until(lambda: job.stdout)
        job.send_signal(signal.SIGUSR1)
        job.ending(128 + signal.SIGUSR1)
    assert not (tmp_path / "called").exists()


def faulty(folder, strategy, victim, until_workers):
    return script(folder, FAULTY), folder, strategy, victim, until_workers


def finishers(output):
    return sorted(int(line.split()[0]) for line in output.splitlines())


def test_the_job_finishes_without_worker_0(tmp_path):
    result = looseknit("launch", "--workers=2", *faulty(tmp_path, "gossip", 0, 1))
    assert finishers(result.stdout) == [1]
    assert {"[1] Worker 0 died.", "Worker 0 ended on a signal (Killed)."} <= set(
        result.stderr.splitlines()
    )
    assert (tmp_path / "run" / "model.safetensors").exists()


@pytest.mark.parametrize("restarts", [0, 1])
def test_an_exception_fails_the_job_unless_its_worker_returns(tmp_path, restarts):
    raising = script(tmp_path, FAULTY.replace("os.kill(os.getpid(), signal.SIGKILL)", "{}['a']"))
    arguments = ["--workers=2", f"--max-restarts={restarts}", raising, tmp_path, "gossip", 1]
    result = looseknit("launch", *arguments, 1 + restarts, code=1 - restarts)
    assert ("Worker 1 left with KeyError: 'a'. The others finished" in result.stderr) != restarts
    assert (tmp_path / "run" / "model.safetensors").exists()


@pytest.mark.parametrize("strategy", ["gossip", "allreduce"])
def test_a_dead_worker_is_restarted(tmp_path, strategy):
    options = ["--workers", 2, "--max-restarts", 1]
    result = looseknit("launch", *options, *faulty(tmp_path, strategy, 0, 2))
    assert finishers(result.stdout) == [0, 1]
    assert ("Starting the job again" in result.stderr) == (strategy == "allreduce")


@pytest.mark.parametrize(("strategy", "least"), [("sgp", []), ("gossip", ["--min-workers=2"])])
def test_a_job_that_cannot_go_on_names_the_lost_worker(tmp_path, strategy, least):
    result = looseknit("launch", "--workers=2", *least, *faulty(tmp_path, strategy, 1, 1), code=1)
    assert result.stderr.splitlines()[-1].startswith("looseknit: Worker 1 ended on a signal")
    assert "To resume" in result.stderr.splitlines()[-1]


def test_a_restart_that_worked_is_spent(tmp_path):
    arguments = [script(tmp_path, FAULTY + "    os.kill(os.getpid(), signal.SIGKILL)")]
    result = looseknit(
        "launch", "--workers=2", "--max-restarts=1", *arguments, tmp_path, "gossip", 0, 2, code=1
    )
    assert result.stderr.count("Restarting") == 1
    assert "Starting the job again" not in result.stderr


def test_a_worker_that_is_paused_between_two_jobs_is_waited_for(tmp_path):
    assert looseknit("launch", "--workers=2", script(tmp_path, PAUSED)).stdout.split() == ["2"] * 4


def test_hosts_start_a_job_together_and_another_joins(tmp_path):
    launch = ["launch", "--coordinator", f"127.0.0.1:{free_port()}"]
    job = faulty(tmp_path, "gossip", -1, 3)
    with (
        Command(*launch, "--hosts=2", *job) as first,
        Command(*launch, "--hosts=2", *job) as second,
    ):
        wait_until((tmp_path / "trains0").exists)
        hosts = [looseknit(*launch, "--join", *job), first.ending(), second.ending()]
    outputs = [host.stdout for host in hosts]
    assert finishers(outputs[0]) == [2]
    assert finishers("".join(outputs)) == [0, 1, 2]
    assert len({output.split()[1] for output in outputs}) == 1


def test_a_host_that_loses_the_coordinator_for_good_finishes_the_job(tmp_path):
    launch = ["launch", "--coordinator", f"127.0.0.1:{free_port()}", "--hosts=2"]
    job = faulty(tmp_path, "gossip", -1, 1)
    with Command(*launch, *job) as coordinator:
        wait_until(lambda: "Waiting" in coordinator.stderr)
        with Command(*launch, *job) as other:
            wait_until((tmp_path / "trains1").exists)
            coordinator.process.kill()
            ending = other.ending()
    assert finishers(ending.stdout) == [1]
    assert "[1] Worker 0 died." in ending.stderr
    assert (tmp_path / "run" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--join", "needs --coordinator"),
        ("--hosts 2", "needs --coordinator"),
        ("--coordinator node1", "HOST:PORT"),
        ("--coordinator 127.0.0.1:99999", "HOST:PORT"),
        ("--min-workers 2", "raise --workers"),
        ("--max-restarts -1", "--max-restarts"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, words):
    assert words in looseknit("launch", *options.split(), script(tmp_path, REPORT), code=2).stderr


@pytest.mark.skipif(not Path("/proc/net/tcp6").exists(), reason="needs Linux's /proc")
def test_every_socket_of_a_local_job_is_on_loopback(tmp_path):
    output = looseknit("launch", "--workers", 2, script(tmp_path, LISTENING)).stdout
    assert set(output.split()) == {"0100007F"}
