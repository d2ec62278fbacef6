import json
import os
import shutil
import signal

import pytest
from support.commands import ROOT
from support.forked import Command, looseknit
from support.pictures import colour_folders
from support.workers import wait_until

from looseknit.cli import main
from looseknit.cluster.slurm import requeue_after

TRAIN = ["train", "image", "digits", "--device=cpu", "--epochs=8", "--json"]


def has_an_epoch(run):
    wait_until(lambda: any(run.glob("checkpoints/*epoch0002*/worker0*")))


def epochs_in(run):
    return [json.loads(line)["epoch"] for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def slurm(tmp_path):
    """An environment whose `scontrol` notes its arguments, and prints the file `state`."""
    (tmp_path / "state").write_text("JobState=RUNNING Reason=None")
    (tmp_path / "calls").touch()
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\ncd {tmp_path}; echo "$@" >> calls; cat state')
    (tmp_path / "scontrol").chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}


def test_sigkill_then_resume_gives_the_same_file(tmp_path):
    options = [*TRAIN, "--workers=2", "--strategy=osgp", "--checkpoint-seconds=0.2"]
    with Command(*options, "--out", tmp_path / "a") as job:
        has_an_epoch(tmp_path / "a")
        job.process.kill()
    resumed, whole = (
        looseknit("resume", tmp_path / "a", "--json"),
        looseknit(*options, "--out", tmp_path),
    )
    assert "Resuming from" in resumed.stderr
    assert json.loads(resumed.stdout) | {"seconds": 0} == json.loads(whole.stdout) | {"seconds": 0}
    assert len({file.read_bytes() for file in tmp_path.rglob("model.safetensors")}) == 1
    assert epochs_in(tmp_path / "a") == list(range(1, 9))


@pytest.mark.parametrize(
    ("workers", "stop"), [(2, signal.SIGUSR1), (2, signal.SIGINT), (1, signal.SIGTERM)]
)
def test_a_signal_saves_and_requeues_and_the_same_command_goes_on(tmp_path, slurm, workers, stop):
    command = [*TRAIN, "--out", run := tmp_path / "run"]
    with Command(*command, "--workers", workers, env=os.environ | slurm) as job:
        has_an_epoch(run)
        job.send_signal(stop)
        assert f"looseknit resume {run}" in job.ending(128 + stop).stderr
    assert (tmp_path / "calls").read_text().count("requeue 42") == (stop == signal.SIGUSR1)
    assert main([*map(str, command), "--lr=0.1"]) == 2
    assert main([*map(str, command)]) == 0
    assert epochs_in(run) == list(range(1, 9))
    assert json.loads((run / "summary.json").read_text())["accuracy"] > 0.95


@pytest.mark.parametrize(("reason", "requeues"), [("None", 0), ("TimeLimit", 1)])
def test_a_cancelled_job_is_not_requeued(tmp_path, slurm, monkeypatch, reason, requeues):
    (tmp_path / "state").write_text(f"JobId=42\n  JobState=COMPLETING Reason={reason} Dependency=")
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    requeue_after(signal.SIGTERM)
    assert (tmp_path / "calls").read_text().count("requeue") == requeues


def test_a_requeued_script_passes_over_the_command_that_had_finished(tmp_path, monkeypatch):
    command = ["train", "image", "digits", "--epochs=1", "--out", str(tmp_path)]
    assert (main(command), main(command)) == (0, 2)
    written = (tmp_path / "model.safetensors").stat().st_mtime_ns
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert (main(command), main([*command, "--lr=0.01"])) == (0, 2)
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == written


def test_a_second_job_on_the_same_folder_is_refused(tmp_path, capsys):
    command = ["train", "image", "digits", "--epochs=1000", "--out", str(tmp_path)]
    with Command(*command) as job:
        wait_until((tmp_path / "metrics.jsonl").exists)
        for second in ([*command, "--overwrite"], ["resume", str(tmp_path)]):
            assert main(second) == 2
            assert "Another job is running" in capsys.readouterr().err
        assert job.process.is_alive()


def test_resume_finds_the_data_from_elsewhere_and_notices_a_change(tmp_path, monkeypatch, capsys):
    data = colour_folders(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    assert main(["train", "image", "data", "--out=run", "--epochs=2"]) == 0
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    (tmp_path / "run" / "model.safetensors").unlink()
    monkeypatch.chdir(tmp_path / "run")
    (data / "red").rename(data / "rose")
    assert main(["resume", "."]) == 2
    assert "data has changed" in capsys.readouterr().err
    (data / "rose").rename(data / "red")
    for _ in range(2):  # then it has finished
        assert main(["resume", ".", "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == summary


def test_every_format_of_checkpoint_resumes(tmp_path):
    for kept in (ROOT / "tests/runs/formats").glob("*-unfinished"):
        run = shutil.copytree(kept, tmp_path / kept.name)
        result = looseknit("resume", run, "--json")
        assert "Resuming from" in result.stderr
        assert "epoch 1/" not in result.stderr
        assert json.loads(result.stdout)["accuracy"] > 0.8
    assert list(tmp_path.iterdir())
