"""A run that has not finished is used from its last checkpoint."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.commands import ROOT
from support.federation import TASK, Rows, write_rows
from support.language import write_sums, write_tiny_model
from support.sparse import command, predictions, train, write_libsvm
from torch import nn

import looseknit
from looseknit.replica.packing import load, pack, unpack
from looseknit.runs.checkpoints import Checkpoints, Name
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session

RELEASED = ROOT / "tests/runs/formats"


def exported(run, out):
    command("export", run, "--to=safetensors", "--out", out)
    return load_file(out)


def unfinish(run):
    """As a kill between the last checkpoint and the model would leave it."""
    identity = json.loads((run / "identity.json").read_text())
    (run / "identity.json").write_text(json.dumps(identity | {"finished": False}))
    (run / "model.safetensors").unlink()


def own_run(folder):
    Session(RunFolder(folder), {}).begin({}, {})
    return folder


def save(run, epoch, rank, parameters, buffers=(), **more):
    snapshot = dict(format_version=1, facts={}, position={"steps": 10 * epoch + rank})
    snapshot |= dict(parameters=parameters, buffers=dict(buffers)) | more
    draft = Checkpoints(run / "checkpoints").draft(
        Name(1, epoch, 0), rank, 2, lambda: pack(snapshot)
    )
    draft.publish()
    return draft.file


def test_workers_are_averaged_under_the_models_own_names(tmp_path, capsys):
    run = own_run(tmp_path / "run")
    names = dict(a="_orig_mod.a", tied="_orig_mod.a", mean="m", count="n", unit="u", base=None)
    facts = {"parameter _orig_mod.base": "float32 (2,), frozen with checksum 0000000a"}
    for rank, (value, unit) in enumerate([(1.0, [1.0, 0.0]), (4.0, [-1.0, 0.0])]):
        weights = {"_orig_mod.a": torch.full((2, 3), value).T, "0 of the optimizer": torch.ones(1)}
        buffers = dict(m=torch.tensor([value, 7]), n=torch.tensor(5 + rank), u=torch.tensor(unit))
        save(run, 2, rank, weights, buffers, names=names, facts=facts)
    state = {key: x.tolist() for key, x in exported(run, tmp_path / "a.safetensors").items()}
    mean = [[2.5] * 2] * 3
    assert state == dict(a=mean, tied=mean, mean=[2.5, 7], count=5, unit=[1, 0])
    said = capsys.readouterr().err
    assert "run001-epoch0002-0000, at step 21, after epoch 2: the mean of 2 workers' files" in said
    assert "lacks base." in said
    assert "strict=False" in said


def test_a_damaged_file_gives_way_to_the_checkpoint_before(tmp_path, capsys):
    run, out = own_run(tmp_path / "run"), tmp_path / "a.safetensors"
    command("export", run, "--to=safetensors", "--out", out, code=2)
    assert "no model and no checkpoint" in capsys.readouterr().err
    files = {
        (epoch, rank): save(run, epoch, rank, {"w": torch.tensor([10.0 * epoch + rank])})
        for epoch in (1, 2)
        for rank in (0, 1)
    }
    for damaged, expected in [((2, 1), 10.5), ((1, 0), 20), ((2, 0), 11)]:
        files[damaged].write_bytes(b"?")
        assert exported(run, out)["w"].item() == expected
        assert f"{files[damaged]} is damaged" in capsys.readouterr().err
    files[1, 1].write_bytes(b"?")
    command("export", run, "--to=safetensors", "--out", out, code=2)
    assert "Every checkpoint" in capsys.readouterr().err


def test_a_users_loop_is_exported_finished_or_not(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))

    model, run = build(), tmp_path / "run"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, run=run) as job:
        for _ in job.epochs(2):
            model(torch.randn(4, 2)).pow(3).sum().backward()
            optimizer.step()
    finished = exported(run, tmp_path / "a.safetensors")
    unfinish(run)
    (run / "model.safetensors").write_bytes(b"the script's own")
    for state in (finished, exported(run, tmp_path / "b.safetensors")):
        (fresh := build()).load_state_dict(state)
        torch.testing.assert_close(fresh.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["gossip", "osgp", "powersgd", "diloco"])
def test_released_checkpoints_of_a_users_loop_are_exported(tmp_path, name):
    run = RELEASED / f"1-{name}"
    files = sorted(run.glob("checkpoints/*/*"))
    saved = [load(unpack(io.BytesIO(file.read_bytes()))) for file in files]
    one, other = (each["parameters"] | each["buffers"] for each in saved)
    model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    model.load_state_dict(exported(run, tmp_path / "a.safetensors"))
    for key, tensor in model.state_dict().items():
        mean = (one[key] + other[key]) / 2
        torch.testing.assert_close(tensor, mean if tensor.is_floating_point() else one[key])


def test_a_released_checkpoint_of_a_task_is_evaluated(capsys):
    command("evaluate", RELEASED / "1-unfinished", "digits", "--json", "--device=cpu")
    out, said = capsys.readouterr()
    assert json.loads(out)["accuracy"] > 0.7
    assert "no finished model" in said
    assert "after epoch 3 of 5" in said


def test_a_released_round_of_a_federation_predicts(tmp_path):
    run = ROOT / "tests/federated/formats/1/unfinished"
    saved, model = load_file(next(run.glob("checkpoints/*/*"))), Rows().build_model()
    model.load_state_dict(exported(run, tmp_path / "a.safetensors"))
    torch.testing.assert_close(model.state_dict(), {key: saved[key] for key in model.state_dict()})
    (row,) = looseknit.load(run, task=TASK).predict([torch.ones(4)])
    assert row == {"input": "0"} | next(Rows().predictions(model.eval()(torch.ones(1, 4))))


def test_frozen_first_weights_of_a_users_task_are_made_again(tmp_path):
    (file := tmp_path / "task.py").write_text(
        "from torch import nn\n"
        "from support.federation import Rows\n"
        "class Frozen(Rows):\n"
        "    def build_model(self):\n"
        "        return nn.Sequential(nn.Linear(4, 5).requires_grad_(False), nn.Linear(5, 3))\n"
    )
    run, task, data = tmp_path / "run", f"{file}:Frozen", write_rows(tmp_path / "a.txt", 20, 0)
    command("train", task, data, "--epochs=1", "--seed=7", "--device=cpu", "--out", run)
    finished = looseknit.load(run, task=task).predict_files(data)
    unfinish(run)
    assert looseknit.load(run, task=task).predict_files(data) == finished


def test_a_lora_run_takes_its_frozen_weights_from_where_it_got_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base, run = write_tiny_model(Path("base"), "gpt2").absolute(), tmp_path / "run"
    options = ["--model=base", "--lora=2", "--context=16", "--steps=2", "--device=cpu"]
    command("train", "lm", write_sums(Path("a.jsonl"), 12), *options, "--out", run)
    finished = load_file(shutil.copy(run / "model.safetensors", tmp_path))
    unfinish(run)
    monkeypatch.chdir(run)
    torch.testing.assert_close(exported(run, tmp_path / "a.safetensors"), finished, atol=0, rtol=0)
    assert "at step 2 of 2" in capsys.readouterr().err
    weights = bytearray((base / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (base / "model.safetensors").write_bytes(weights)
    command("generate", run, "3 and", "--device=cpu", code=2)
    assert "is not the one that" in capsys.readouterr().err


def test_fm_predicts_from_a_checkpoint_in_the_labels_units(tmp_path, capsys):
    X = np.random.default_rng(0).uniform(0, 1, (300, 3)) * [1, 500, 1e6]
    data = write_libsvm(tmp_path / "a.svm", X, 2e4 + X @ [3000, 8, -0.005])
    finished = predictions(run := train(tmp_path / "run", data, "--epochs=3", "--dim=2"), data)
    unfinish(run)
    np.testing.assert_array_equal(predictions(run, data), finished)
    assert "no finished model" in capsys.readouterr().err
    released = ROOT / "tests/fm/formats/1"
    command("evaluate", released / "unfinished", released / "shop.csv", "--json")
    assert json.loads(capsys.readouterr().out)["auc"] > 0.6
