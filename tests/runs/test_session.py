"""A run folder's life, for any kind of run: nothing in it is lost, and no damage goes unseen."""

import errno
import random
import stat
from itertools import count

import numpy as np
import pytest
import safetensors.numpy

from looseknit import LooseknitError, UsageError
from looseknit.runs import checkpoints, session
from looseknit.runs.checkpoints import Checkpoints, Name
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session


@pytest.fixture(params=["disk", "store"])
def out(request, tmp_path):
    return RunFolder.at(f"{'memory:/' if request.param == 'store' else ''}{tmp_path}/run[1]")


def begun(out, rate, overwrite=False):
    run = Session(out, {"lr": rate}, overwrite)
    run.find_run()
    run.begin({"rate": rate}, {}, {"tokenizer.json": str(rate)})
    run.folder.record({"epoch": 1})
    save(run.folder, rate)
    return run


def save(folder, epoch):
    name = Name(1, epoch, 0)
    Checkpoints(folder.checkpoints).draft(name, 0, 1, lambda: [bytes(1000)]).publish()


def finish(run):
    rate = run.command["lr"]
    run.finish([safetensors.numpy.save({"w": np.full(50, rate)})], {"rate": rate})


def rates_in(out):
    """By the model, the config, the summary, the tokenizer and the checkpoints."""
    model = safetensors.numpy.load(out.model.read_bytes())["w"][0]
    found = {model, out.read_config()["task"]["rate"], out.read_summary()["rate"]}
    saved = {name.epoch for name, _ in Checkpoints(out.checkpoints).shards()}
    return found | {int(out.read_text("tokenizer.json"))} | saved


def test_only_the_same_command_goes_on_and_only_if_unfinished(out):
    first = begun(out, 1)
    with pytest.raises(UsageError, match=r"already holds a run.*--overwrite"):
        begun(out, 2)
    again = begun(out, 1)
    assert (again.resumes, again.id) == (True, first.id)
    finish(again)
    with pytest.raises(UsageError, match="already holds a run"):
        begun(out, 1)


def test_the_slower_of_two_commands_leaves_the_others_model(out):
    (slower := Session(out, {"lr": 2})).find_run()
    finish(begun(out, 1))
    with pytest.raises(UsageError, match="already holds a run"):
        slower.begin({}, {})
    assert rates_in(out) == {1}


def test_a_run_whose_folder_was_taken_writes_no_model(out):
    (first := Session(out, {"lr": 1})).begin({}, {})
    finish(begun(out, 2))
    with pytest.raises(LooseknitError, match="Another run has taken"):
        finish(first)
    assert rates_in(out) == {2}


def test_overwrite_keeps_the_old_run_until_the_new_model_is_whole(out):
    finish(begun(out, 1))
    begun(out, 2, overwrite=True)
    begun(out, 3, overwrite=True)
    assert (rates_in(out), out.latest().command()) == ({1}, {"lr": 3})
    resumed = begun(out, 3)
    assert resumed.resumes
    finish(resumed)
    assert rates_in(out) == {3}
    assert out.has_whole_model() and not out.replacement.path.exists()


def test_a_kill_as_runs_change_places_loses_neither_and_mixes_none(tmp_path, monkeypatch):
    for fatal in range(6):
        finish(begun(out := RunFolder(tmp_path / str(fatal)), 1))
        run, calls = begun(out, 2, overwrite=True), count()

        def reading(path, calls=calls, fatal=fatal, real=session.reading):
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return real(path)

        with monkeypatch.context() as patch:
            patch.setattr(session, "reading", reading)
            try:
                finish(run)
            except KeyboardInterrupt:
                assert not out.model.exists() and out.latest().has_whole_model()
        if not out.model.exists():
            finish(begun(out, 2))
        assert rates_in(out) == {2}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_someone_elses_file_is_replaced_only_when_told_and_keeps_its_mode(tmp_path, name):
    for file in (theirs := tmp_path / name, tmp_path / "notes.txt"):
        file.write_text("mine")
    theirs.chmod(0o600)
    with pytest.raises(UsageError, match=f"{name} is not from a looseknit run"):
        begun(RunFolder(tmp_path), 1)
    run = begun(RunFolder(tmp_path), 1, overwrite=True)
    assert theirs.read_text() == "mine" or name == "tokenizer.json"
    finish(run)
    assert rates_in(RunFolder(tmp_path)) == {1}
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert stat.S_IMODE(theirs.stat().st_mode) == 0o600


def test_any_damage_to_the_model_is_seen_and_reopens_the_run(tmp_path):
    finish(begun(out := RunFolder(tmp_path), 1))
    whole, chance = out.model.read_bytes(), random.Random(0)
    for place in chance.sample(range(whole.index(b'"w"'), len(whole)), 60):
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for data in (flipped, whole[:place], whole + b"\0", bytes(len(whole))):
            out.model.write_bytes(data)
            with out.model.open("rb") as file, pytest.raises(UsageError, match="looseknit resume"):
                out.require_whole(file)
    finish(begun(out, 1))
    assert out.model.read_bytes() == whole


@pytest.mark.parametrize("room", [1, 2, 3])
def test_a_small_disk_keeps_getting_checkpoints_and_never_loses_its_last(
    tmp_path, monkeypatch, room
):
    def copied(blocks, file, real=checkpoints._copied):
        if len(list(tmp_path.rglob("*.safetensors"))) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(blocks, file)

    monkeypatch.setattr(checkpoints, "_copied", copied)
    for epoch in range(6):
        if epoch and room == 1:
            with pytest.raises(UsageError, match="No space"):
                save(RunFolder(tmp_path), epoch)
        else:
            save(RunFolder(tmp_path), epoch)
    epochs = [name.epoch for name, _ in Checkpoints(tmp_path / "checkpoints").shards()]
    assert epochs == {1: [0], 2: [4, 5], 3: [3, 4, 5]}[room]
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize("failures", [2, 3])
def test_a_finish_tries_again_and_makes_room(tmp_path, monkeypatch, failures):
    run, calls = begun(RunFolder(tmp_path), 1), count()
    save(run.folder, 0)
    (run.folder.saved()[-1] / ".worker0.0123456789abcdef.part").touch()

    def write_model(*arguments, real=session.write_model):
        if next(calls) < failures:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(session, "write_model", write_model)
    monkeypatch.setattr(session, "PAUSES", (0, 0))
    if failures == 3:
        with pytest.raises(LooseknitError, match=r"No space.*looseknit resume"):
            run.persistently(lambda: finish(run))
        assert not run.folder.is_finished()
    else:
        run.persistently(lambda: finish(run))
        assert rates_in(run.folder) == {1}
    assert not list(tmp_path.rglob("*.part"))
