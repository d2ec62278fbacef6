"""Workers as real processes, on real sockets."""

import os
import signal
import subprocess
import sys

import pytest
from support.forked import Command, looseknit
from support.sparse import (
    assert_same_model,
    clicks,
    metrics,
    train,
    write_dealt,
    write_libsvm,
)
from support.workers import free_port, wait_until

IN_ORDER = ["--no-shuffle", "--val-share=0", "--epochs=2", "--max-delay=0", "--v-lr=0.05"]
LONG = ["--batch-size=9999", "--max-delay=0", "--val-share=0", "--v-lr=0.01", "--epochs=150"]


def has_checkpoint(run):
    wait_until(lambda: any(run.glob("checkpoints/*/manifest.json")))


@pytest.mark.parametrize("starter", ["torchrun", "slurm"])
def test_they_equal_one_worker_with_unequal_and_empty_input(tmp_path, monkeypatch, starter):
    monkeypatch.setattr("looseknit.fm.data.tally.RowTally.mean_weight", 1.0)  # despite the fillers
    sizes = [330, 0, 95] if starter == "slurm" else [0, 130]
    parts, joined = write_dealt(tmp_path, sizes, batch_size=20)
    one = train(tmp_path / "one", joined, *IN_ORDER, "--batch-size", 20 * len(sizes))
    arguments = ["train", "fm", *parts, *IN_ORDER, "--batch-size=20", "--out", tmp_path / "many"]
    command, port = ["-m", "looseknit", *map(str, arguments)], str(free_port())
    if starter == "torchrun":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        jobs = [subprocess.Popen([sys.executable, *torchrun, "--master-port", port, *command])]
    else:
        step = dict(SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="3", SLURM_STEP_NODELIST="127.0.0.1")
        ranks = (os.environ | step | dict(SLURM_PROCID=str(n), MASTER_PORT=port) for n in range(3))
        jobs = [subprocess.Popen([sys.executable, *command], env=env) for env in ranks]
    assert {job.wait(timeout=200) for job in jobs} == {0}
    assert_same_model(one, tmp_path / "many", features=61)


def test_a_killed_worker_is_restarted_and_a_signal_saves(tmp_path):
    data, run = write_libsvm(tmp_path / "a.svm", *clicks(500)), tmp_path / "run"
    options = ["--workers=2", "--max-restarts=1", "--checkpoint-epochs=1", "--overwrite"]
    with Command("train", "fm", data, *LONG, *options, "--out", run) as job:
        has_checkpoint(run)
        os.kill(job.worker(1), signal.SIGKILL)
        wait_until(lambda: any(run.glob("checkpoints/run002*/manifest.json")))
        job.send_signal(signal.SIGTERM)
        said = job.ending(128 + signal.SIGTERM).stderr
    assert "Resuming in epoch" in said
    assert "Traceback" not in said
    looseknit("resume", run, "--checkpoint-epochs=99")
    assert metrics(run, "epoch") == list(range(1, 151))
    assert_same_model(run, train(tmp_path / "one", data, *LONG), features=60)


def test_a_frozen_worker_stops_the_job_with_advice(tmp_path):
    data, run = write_libsvm(tmp_path / "a.svm", *clicks(500)), tmp_path / "run"
    options = ["--workers=2", "--timeout=3", "--checkpoint-epochs=1", "--epochs=99999"]
    with Command("train", "fm", data, *LONG[:-1], *options, "--out", run) as job:
        has_checkpoint(run)
        os.kill(job.worker(0), signal.SIGSTOP)
        said = job.ending(1).stderr
    assert f"looseknit resume {run}" in said.splitlines()[-1]
    assert "Traceback" not in said


def test_one_workers_bad_line_is_the_jobs_one_message(tmp_path):
    parts, _ = write_dealt(tmp_path, [50, 50], batch_size=20)
    parts[1].write_text(parts[1].read_text() + "1 7:x\n")
    said = looseknit("train", "fm", *parts, "--workers=2", "--out", tmp_path / "run", code=2).stderr
    assert said.splitlines()[-1].startswith(f"looseknit: {parts[1]}, line 51")
    assert "Traceback" not in said
