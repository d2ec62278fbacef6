"""Replicas under the launcher, with real signals."""

import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from support.forked import Command, looseknit
from support.language import TINY, write_rhymes
from support.workers import wait_until

SCRIPT = """
import json, os, sys, time, torch, looseknit
from pathlib import Path
from torch.distributed.fsdp import fully_shard
place, rank = Path(sys.argv[1]), looseknit.worker().rank
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
fully_shard(model, mesh=looseknit.replica_mesh())
optimizer = torch.optim.Adam(model.parameters(), 0.02)
torch.manual_seed(rank)
with looseknit.distribute(model, optimizer, run=place / "run", timeout=3) as job:
    for step in job.steps(10**6):
        x = torch.randn(16, 4)
        loss = (job.model(x) - x[:, :3] / 2).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.01)
        with (place / f"steps{rank}").open("a") as file:
            print(json.dumps([os.getpid(), step, loss.item()]), file=file)
        if step % 10 == 0 and job.sum((place / "enough").exists()):
            break
weights = {name: tensor.full_tensor().tolist() for name, tensor in model.state_dict().items()}
(place / f"weights{rank}").write_text(json.dumps(weights))
"""


def lives(place, rank):
    """By process, its steps and losses."""
    found, file = {}, place / f"steps{rank}"
    for line in file.read_text().split("\n")[:-1] if file.exists() else ():
        process, *figures = json.loads(line)
        found.setdefault(process, []).append(figures)
    return found


def await_life(place, number, ranks, steps=15):
    """Returns the process of the last of them."""

    def has_trained(rank):
        return sum(len(life) >= steps for life in lives(place, rank).values()) >= number

    wait_until(lambda: all(map(has_trained, ranks)), 60, pause=0.1)
    return list(lives(place, ranks[-1]))[-1]


def test_replicas_learn_and_come_back_from_a_death_a_freeze_and_a_stop(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    launch = "launch", "--workers=4", "--replica-size=2"
    with Command(*launch, "--max-restarts=1", script, tmp_path) as command:
        os.kill(await_life(tmp_path, 1, [0, 2, 3, 1], steps=40), signal.SIGKILL)
        await_life(tmp_path, 2, [0, 1])
        os.kill(await_life(tmp_path, 1, [3]), signal.SIGSTOP)
        await_life(tmp_path, 2, [2, 3])
        command.send_signal(signal.SIGUSR1)
        logs = command.ending(128 + signal.SIGUSR1).stderr
    assert "Worker 1 ended on a signal (Killed). Restarting its replica (1 of 1)" in logs
    assert "Worker 3 was silent for 3 s. Restarting its replica, to join again" in logs
    assert "Traceback" not in logs
    for rank in range(4):
        first, second = lives(tmp_path, rank).values()
        assert second[0][0] >= first[-1][0] - 3
        assert second[0][1] < first[0][1] / 5

    stopped_at = max(life[-1][0] for life in lives(tmp_path, 0).values())
    (tmp_path / "enough").touch()
    looseknit("launch", "--workers=3", "--replica-size=3", script, tmp_path)
    (step, loss), *_ = list(lives(tmp_path, 0).values())[-1]
    assert step >= stopped_at  # the other replica may not have taken its part of that step
    assert loss < 0.05
    stored = {k: v.tolist() for k, v in load_file(tmp_path / "run" / "model.safetensors").items()}
    assert [json.loads((tmp_path / f"weights{rank}").read_text()) for rank in range(3)] == [
        stored
    ] * 3


def test_train_gives_the_same_model_from_copies_and_from_shards(tmp_path):
    data, models, summaries = write_rhymes(tmp_path / "rhymes.txt", 200), [], []
    for name, options in {
        "alone": ["--batch-size=4"],
        "copies": ["--batch-size=2", "--workers=2", "--replica-size=2"],
        "shards": ["--batch-size=2", "--workers=2", "--replica-size=2", "--shard"],
    }.items():
        run = ["train", "lm", data, *TINY, "--steps=10", "--device=cpu", "--out", tmp_path / name]
        summaries.append(json.loads(looseknit(*run, *options, "--json").stdout))
        models.append(load_file(tmp_path / name / "model.safetensors"))
    for model, summary in zip(models[1:], summaries[1:], strict=True):
        torch.testing.assert_close(model, models[0], rtol=0, atol=1e-3)
        assert summary["examples"] == summaries[0]["examples"]
        assert summary["loss"] == pytest.approx(summaries[0]["loss"], rel=1e-3)


def test_convolutions_can_be_sharded(tmp_path):
    options = ["--steps=2", "--device=cpu", "--workers=2", "--replica-size=2", "--shard"]
    looseknit("train", "image", "digits", *options, "--out", tmp_path / "run")
    assert any(t.ndim == 4 for t in load_file(tmp_path / "run/model.safetensors").values())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["image", "digits", "--workers=3", "--replica-size=2"], "a multiple of that"),
        (["image", "digits", "--shard"], "no effect without --replica-size"),
        (["fm", __file__, "--workers=2", "--replica-size=2"], "Leave --replica-size out"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, arguments, words):
    assert words in looseknit("train", *arguments, "--out", tmp_path / "run", code=2).stderr
