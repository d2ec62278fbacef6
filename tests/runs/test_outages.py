"""A store that goes away, or refuses, and comes back."""

import errno
import json
import threading
import uuid

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.sparse import clicks, command, train, write_libsvm
from support.workers import wait_until

import looseknit
from looseknit.files import outbox, paths
from looseknit.files.paths import AccessError
from looseknit.runs import session
from looseknit.runs.checkpoints import Checkpoints, DamagedError, Name
from looseknit.runs.folder import RunFolder
from looseknit.runs.session import Session


class Store:
    """In memory. Before each request it calls `fault`, with the request's kind and path."""

    def __init__(self, monkeypatch):
        self.url, self.fault = f"memory://{uuid.uuid4().hex}/run", None
        self.folder = RunFolder.at(self.url)
        for kind in ("info", "ls", "_open", "put_file", "rm_file"):
            monkeypatch.setattr(MemoryFileSystem, kind, self._faulty(kind))

    def _faulty(self, kind):
        request = getattr(MemoryFileSystem, kind)

        def faulty(system, path, *arguments, **options):
            if fault := self.fault:
                fault(kind, path)
            return request(system, path, *arguments, **options)

        return faulty

    def recorded(self):
        return [json.loads(line)["n"] for line in self.folder.metrics.read_text().splitlines()]


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(paths, "PAUSES", (0, 0))
    monkeypatch.setattr(session, "PAUSES", (0, 0))
    monkeypatch.setattr(outbox, "SILENCE_SECONDS", 0.2)
    return Store(monkeypatch)


def go_away(*_):
    raise ConnectionError("Could not connect")


def refuse_tensors(kind, path):
    if kind == "_open" and path.endswith(".safetensors"):
        raise PermissionError(errno.EACCES, "Access Denied")


def loop(run, epochs, in_epoch=lambda _: None):
    model, trained = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with looseknit.distribute(model, optimizer, run=run) as job:
        for epoch in job.epochs(epochs):
            in_epoch(epoch)
            model(torch.ones(1)).backward()
            optimizer.step()
            job.record({"n": epoch})
            trained.append(epoch)
    return trained


@pytest.mark.parametrize("hangs", [False, True])
def test_the_loop_trains_through_an_outage_and_loses_nothing(store, hangs):
    """The store comes back only when the loop has got to its last epoch."""
    is_back, gave_up = threading.Event(), []

    def hang(*_):
        if not is_back.wait(20):
            gave_up.append(True)
            go_away()

    def in_epoch(epoch):
        store.fault = (hang if hangs else go_away) if 1 <= epoch < 6 else None
        if epoch == 6:
            is_back.set()

    assert loop(store.url, 7, in_epoch) == store.recorded() == list(range(7))
    assert not gave_up
    assert store.folder.has_whole_model()
    assert loop(store.url, 8) == [7]


def test_a_run_does_not_finish_until_its_metrics_are_stored(store):
    def refuse_metrics(kind, path):
        if kind == "put_file" and path.endswith("metrics.jsonl"):
            go_away()

    store.fault = refuse_metrics
    with pytest.raises(looseknit.LooseknitError, match=r"metrics\.jsonl cannot be written"):
        loop(store.url, 1)
    assert not store.folder.is_finished()


def test_a_job_that_stops_waits_for_what_it_recorded_and_its_newest_checkpoint(store):
    checkpoints, drafts = Checkpoints(store.folder.checkpoints), []
    with Session(store.folder, {}).locked():
        store.fault = go_away
        for epoch in range(4):
            store.folder.record({"n": epoch})
            drafts.append(checkpoints.draft(Name(1, epoch, 0), 0, 1, lambda: [b"state"]))
            with pytest.raises(AccessError, match="Could not connect"):
                drafts[-1].publish()
        store.fault = None
    assert store.recorded() == [0, 1, 2, 3]
    assert [name.epoch for name, _ in checkpoints.shards()] == [0, 3]
    assert not any(draft.local.exists() for draft in drafts)


def test_an_upload_whose_answer_is_lost_is_not_recorded_twice(store, monkeypatch):
    upload, lost = MemoryFileSystem.put_file, []

    def lose_first_answer(*arguments, **options):
        upload(*arguments, **options)
        if not lost:
            lost.append(True)
            go_away()

    monkeypatch.setattr(MemoryFileSystem, "put_file", lose_first_answer)
    with Session(store.folder, {}).locked():
        store.folder.record({"n": 0})
        wait_until(lambda: lost)
        store.folder.record({"n": 1})
    assert store.recorded() == [0, 1]


def test_only_a_wrong_or_missing_file_is_damage(store):
    checkpoints, failures = Checkpoints(store.folder.checkpoints), iter([True, True])
    checkpoints.draft(Name(1, 1, 0), 0, 1, lambda: [b"state"]).publish()
    (saved,) = checkpoints.shards()
    store.fault = lambda *_: next(failures, False) and go_away()
    with checkpoints.open(*saved) as file:
        assert file.read() == b"state"
    store.fault = go_away
    folder = store.folder
    for read in (lambda: checkpoints.open(*saved), folder.saved, folder.identity, folder.command):
        with pytest.raises(AccessError, match="Could not connect"):
            read()
    store.fault = None
    checkpoints.file(*saved).unlink()
    with pytest.raises(DamagedError, match="is missing"):
        checkpoints.open(*saved)


def test_a_refusal_is_named_and_no_earlier_checkpoint_is_taken(store):
    loop(store.url, 2)
    store.fault = lambda kind, path: "epoch0002" in path and refuse_tensors(kind, path)
    with pytest.raises(looseknit.UsageError, match="cannot be read: Access Denied"):
        loop(store.url, 3)
    store.fault = None
    assert loop(store.url, 3) == [2]


def test_fm_names_a_refusal_too(store, tmp_path, capsys):
    train(store.url, write_libsvm(tmp_path / "a.svm", *clicks(100)), "--epochs=1")
    store.folder.model.unlink()
    store.fault = refuse_tensors
    command("resume", store.url, code=2)
    assert "Access Denied. The checkpoint may well be whole" in capsys.readouterr().err
