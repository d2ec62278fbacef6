"""Rounds of the stochastic solver on several workers, against one worker."""

import numpy as np
import pytest
import safetensors.numpy
from support.sparse import (
    as_rows,
    clicks,
    metrics,
    model_bytes,
    summary,
    train,
    write_libsvm,
)
from support.teams import on_team, team_command

from looseknit.fm.engine import Pace
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.model import Model
from looseknit.fm.recipe import Recipe
from looseknit.fm.rows import no_rows
from looseknit.fm.saving import Saver
from looseknit.fm.sharded.engine import ShardedEngine
from looseknit.fm.sharded.local_training import TrainingRound
from looseknit.fm.sharded.schedule import _REQUESTS
from looseknit.fm.sharded.working_set import Numbering, WorkingSets
from looseknit.fm.solvers.sgd import rule_of

ALL_EPOCHS = "--early-stopping=0"


@pytest.mark.parametrize("seed", range(4))
def test_a_working_set_has_its_rows_features_once_each_and_their_slots(seed, monkeypatch):
    monkeypatch.setattr("looseknit.fm.sharded.working_set._WORTH_KEEPING", 5)

    def work(team):
        random, engine = (
            np.random.default_rng([seed, team.rank]),
            ShardedEngine(Model(0), 1, team, None),
        )
        X = random.normal(size=(80, 300)) * (random.random((80, 300)) < 0.04)
        source = engine.meet(as_rows(X, random.normal(size=80)))
        owned = [np.array(ids, np.uint64) for ids in team.gather(engine.model.index.ids.tolist())]
        numbering = Numbering([source], team, engine.model.index)
        sets, last = WorkingSets(numbering, keyed := numbering.keyed[0]), None
        groups = [
            np.arange(first, first + size) for first in (0, 20, 30) for size in (0, 3, 20, 30)
        ]
        for group in random.integers(len(groups), size=60):  # the same rows, or some of them, recur
            chosen = random.permutation(groups[group])
            own = sets.find(keyed, chosen) or sets.make(keyed, chosen)
            ids = np.concatenate(
                [there[slots] for there, slots in zip(owned, own.slots, strict=True)]
            )
            got, right = own.rows.take(own.chosen), source.take(chosen)
            assert sorted(ids) == sorted(set(right.keys))
            assert list(ids[got.keys]) == list(right.keys)
            if last:
                here, there = own.shared_with(last[0])
                assert list(ids[here]) == list(last[1][there])
                assert set(ids[here]) == set(ids) & set(last[1])
            last = own, ids
        team.gather(None)

    on_team(3, work)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("size", [0, 1, 77, 60_000])
def test_rows_are_dealt_evenly_and_an_epoch_has_each_once(size, shuffle):
    def work(team):
        engine, own = ShardedEngine(Model(0), 1, team, None), size * (team.rank == 0)
        dealt = engine.meet(engine.deal(as_rows(np.ones((own, 1)), np.arange(own))))
        rows, _ = engine.keep(dealt, no_rows())
        order = engine.input_order(rows)
        if shuffle:
            order = engine.shuffled(rows, np.arange(rows.size), np.random.default_rng(0))
        return rows.labels[order].tolist()

    shares = on_team(3, work)
    assert sorted(np.concatenate(shares)) == list(range(size))
    assert np.ptp([len(share) for share in shares]) <= 1
    assert all(share == sorted(share) for share in shares) == (size < 2 or not shuffle)


@pytest.mark.parametrize(("size", "dim"), [(2, 16), (3, 5), (5, 20), (4, 0)])
def test_rows_that_share_no_feature_are_learned_as_by_one_worker(tmp_path, together, size, dim):
    """However the rates are scaled, a feature that is touched once takes exactly one step."""
    random = np.random.default_rng(size)
    X = np.kron(np.eye(30), np.ones(2)) * random.choice([0.5, 1, 40], 60)
    data = write_libsvm(tmp_path / "a.svm", X, np.arange(30) % 2)
    options = [data, "--no-intercept", "--val-share=0", "--epochs=4", "--lr=0.5", "--l2=0.1"]
    options += [
        "--dim",
        dim,
        "--l1=0",
        *["--v-threshold=0", "--v-init=0.3", "--v-lr=0.2"] * bool(dim),
    ]
    one, many = train(tmp_path / "one", *options), together(size, tmp_path / "many", *options)
    one, many = (safetensors.numpy.load(model_bytes(run)) for run in (one, many))
    for ids, weights in ("ids", "w"), ("V_ids", "V"):
        got, right = (model[weights][np.argsort(model[ids])] for model in (many, one))
        np.testing.assert_allclose(got, right, rtol=0.01, atol=0.003)  # they travel as bfloat16
        assert len(right) == (60 if dim or weights == "w" else 0)


def test_gradients_add_up_over_rounds_and_workers_until_they_outgrow_l1():
    recipe = Recipe(solver="sgd", loss="squared", dim=0, seed=0, epochs=1, early_stopping=0)
    rule = rule_of(recipe)._replace(l1=np.float32(100), intercept=False)

    def work(team):
        engine = ShardedEngine(Model(0), 1, team, None)
        rows = engine.meet(as_rows(np.ones((24, 1)), np.ones(24)))
        engine.model.settle(threshold=0)
        engine.train(rows, np.arange(24), Pace(1, 24), Objective(False), rule)
        return engine.model.parameters.cells[1:].tolist()

    ((w, z, root, _),) = [cell for cells in on_team(3, work) for cell in cells]
    assert (w, z, root) == pytest.approx((0, 72, 72**0.5))


@pytest.mark.parametrize("seed", range(3))
def test_rounds_that_come_again_give_the_same_model_with_fewer_requests(seed, monkeypatch):
    """In each pass, a worker may take its rounds as before, or in another order."""
    recipe = Recipe(solver="sgd", loss="squared", dim=0, seed=0, epochs=1, early_stopping=0)

    def work(team):
        random, tags, send = np.random.default_rng([seed, team.rank]), [], team.send
        team.send = lambda tag, parts: tags.append(tag) or send(tag, parts)
        engine = ShardedEngine(Model(0), 1, team, None)
        X = random.normal(size=(40, 200)) * (random.random((40, 200)) < 0.05)
        rows, _ = engine.keep(engine.meet(as_rows(X, random.normal(size=40))), no_rows())
        engine.model.settle(threshold=0)
        for _ in range(12):
            order = np.roll(np.arange(40), 10 * (random.random() < 0.15))
            engine.train(rows, order, Pace(2, 60), Objective(False), rule_of(recipe))
        return engine.model.parameters.cells.tolist(), tags.count(_REQUESTS)

    anew = on_team(3, work)
    monkeypatch.setattr("looseknit.fm.sharded.working_set._WORTH_KEEPING", 5)
    for (cells, requests), (right, every_time) in zip(on_team(3, work), anew, strict=True):
        assert cells == right
        assert 4 < requests < every_time == 48


@pytest.mark.parametrize("size", [2, 8])
def test_rows_sorted_by_label_are_learned_as_well_as_by_one_worker(tmp_path, together, size):
    X, y = clicks(6000)
    parts = [write_libsvm(tmp_path / f"{n}.svm", X[y == n], y[y == n]) for n in (0, 1)]
    options = [*parts, "--val", write_libsvm(tmp_path / "v.svm", *clicks(3000, 1)), "--epochs=3"]
    one, many = train(tmp_path / "one", *options), together(size, tmp_path / "many", *options)
    assert summary(many)["auc"] > summary(one)["auc"] - 0.005
    assert summary(many)["logloss"] < summary(one)["logloss"] + 0.01
    assert summary(many)["train_examples"] == 6000


@pytest.mark.parametrize(
    ("options", "threads"),
    [(["--memory=100KB"], 1), (["--keep-negatives=0.5"], 1), (["--max-delay=3"], 1), ([], 2)],
    ids=str,
)
def test_options_do_as_well_as_on_one_worker(tmp_path, together, options, threads):
    data = write_libsvm(tmp_path / "a.svm", *clicks(3000))
    one = train(tmp_path / "one", data, "--epochs=2", *options)
    many = together(2, tmp_path / "many", data, "--epochs=2", *options, threads=threads)
    assert summary(many)["auc"] == pytest.approx(summary(one)["auc"], abs=0.01)


@pytest.mark.parametrize(("delay", "batches"), [(1, 1), (2, 1), (5, 3)])
def test_two_rounds_fit_in_the_delay(tmp_path, monkeypatch, together, delay, batches):
    sizes, begin = set(), TrainingRound.__init__

    def watched(round, training, own, *rest):
        sizes.add(len(own.chosen))
        begin(round, training, own, *rest)

    monkeypatch.setattr(TrainingRound, "__init__", watched)
    data = write_libsvm(tmp_path / "a.svm", *clicks(1200))
    together(2, tmp_path / "run", data, "--epochs=2", "--batch-size=10", "--max-delay", delay)
    assert max(sizes) == 10 * batches


@pytest.mark.parametrize("options", [[], ["--memory=100KB"]], ids=str)
def test_a_run_resumes_in_mid_epoch_bit_for_bit(tmp_path, monkeypatch, together, options):
    data = write_libsvm(tmp_path / "a.svm", *clicks(3000))
    options = [data, "--epochs=2", ALL_EPOCHS, *options]
    whole, pause, pauses = together(3, tmp_path / "whole", *options), Saver.pause, []

    def die_at_the_third(saver, epoch=None):
        pause(saver, epoch)
        pauses.append(saver)
        if pauses.count(saver) == 3:
            assert epoch is None
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "pause", die_at_the_third)
        arguments = [
            *options,
            "--checkpoint-seconds=1e-9",
            "--threads=1",
            "--out",
            run := tmp_path / "run",
        ]
        assert team_command(patch, 3, "train", "fm", *arguments) == [130] * 3
    resume = ["resume", run, "--workers=3", "--checkpoint-seconds=600"]
    assert team_command(monkeypatch, 3, *resume) == [0] * 3
    assert metrics(run, "epoch") == [1, 2]
    assert model_bytes(run) == model_bytes(whole)
