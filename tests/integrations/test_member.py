"""What holds under both libraries."""

import json
import shutil
import signal
from dataclasses import replace
from itertools import pairwise

import pytest
from support.forked import looseknit
from support.trainers import RATE, Plan, with_lightning, with_transformers
from support.workers import Team, outcomes, wait_until

from looseknit import UsageError
from looseknit.integrations import member
from looseknit.integrations.lightning import GossipStrategy
from looseknit.integrations.transformers import GossipTrainer
from looseknit.strategies import Local

IN_STEP = {"strategy": Local(sync_every=1)}
under_both = pytest.mark.parametrize("train", [with_lightning, with_transformers])


def on_own_disks(train, plans):
    with Team(len(plans)) as team:
        workers = [team.start(rank, train, plan) for rank, plan in enumerate(plans)]
        return [worker.outcome() for worker in workers]


def die_at(step, train, plan):
    with Team(1) as team:
        team.start(0, train, replace(plan, signals={(0, step): signal.SIGKILL})).process.join(60)


def status_of(run):
    return json.loads(looseknit("status", run, "--json").stdout)


def runs(folder):
    return sorted((folder / "_looseknit").iterdir())


@under_both
def test_a_signal_and_a_resume_from_one_disk_change_nothing(tmp_path, train):
    plan = Plan(tmp_path / "plain", streams=True, accumulation=2, options=IN_STEP)
    plain = train(0, replace(plan, batch_size=4, options=None))
    plans = [replace(plan, folder=tmp_path / name) for name in "ab"]
    stops = on_own_disks(train, [replace(p, signals={(1, 6): signal.SIGUSR1}) for p in plans])
    assert [stop.code for stop in stops] == [128 + signal.SIGUSR1] * 2
    assert 6 < plans[0].taken(0)[-1].number + 1 < 16
    shutil.copytree(runs(plans[0].folder)[0], runs(plans[1].folder)[0], dirs_exist_ok=True)
    shutil.rmtree(plans[0].folder / "_looseknit")

    for outcome in on_own_disks(train, plans):
        assert outcome == pytest.approx(plain)
    together = zip(plans[0].taken(0), plans[1].taken(1), strict=True)
    assert [a.batch + b.batch for a, b in together] == [step.batch for step in plan.taken(0)]


@under_both
def test_workers_join_and_return_at_the_jobs_step(tmp_path, train):
    options = {"timeout": 2, "run": tmp_path / "run"}
    plan = Plan(tmp_path, 120, options, every=20, dawdles_until=tmp_path / "all are back")

    def jumps(rank):
        numbers = [step.number for step in plan.taken(rank)]
        return [n for before, n in zip([-1, *numbers], numbers, strict=False) if n != before + 1]

    with Team(3) as team:
        signals = {(0, 3): signal.SIGKILL, (1, 6): signal.SIGSTOP}
        _, frozen, steady = team.start_all(train, replace(plan, signals=signals))
        wait_until(lambda: len(plan.taken(1)) > 6 and len(plan.taken(2)) > 6)
        restarted, newcomer = team.start(0, train, plan), team.start(3, train, plan)
        wait_until(lambda: jumps(0) and jumps(3) and len(plan.taken(2)) > 21)
        frozen.signal(signal.SIGCONT)
        assert "eval_loss" in status_of(tmp_path / "run")["metrics"]
        wait_until(lambda: jumps(1))
        plan.dawdles_until.touch()
        first, *others = (worker.result() for worker in (steady, frozen, restarted, newcomer))

    assert others == [first] * 3
    assert (first.w_at_end, first.steps, first.validations) == (first.w, 120, 6)
    for rank in (0, 1, 3):
        assert (back := jumps(rank)[0]) > 5
        assert all(step.w and step.momentum for step in plan.taken(rank) if step.number == back)
        for step in plan.taken(rank):
            assert step.rate == pytest.approx(RATE * (1 - step.number / 120))
    assert plan.taken(3)[-1].batch not in [plan.taken(rank)[-1].batch for rank in range(3)]

    status = status_of(tmp_path / "run")
    assert {worker["step"] for worker in status["workers"]} == {120}
    assert all(worker["loss"] > 0 for worker in status["workers"])
    variance = (24**2 - 1) / 12
    assert status["metrics"]["eval_loss"] == pytest.approx(variance + (first.w - 11.5) ** 2)
    looseknit("report", tmp_path / "run", "--out", tmp_path / "report.html")
    assert "train_loss" in (tmp_path / "report.html").read_text()


def test_a_stream_is_shared_out_anew_among_the_workers_at_a_checkpoint(tmp_path):
    """Training outlasts the test, so it does not matter how late a worker comes."""
    plan = Plan(tmp_path, 3000, streams=True, every=3, dawdles_until=tmp_path / "never")

    def check(ranks):
        def settled():
            batches = [{step.number: step.batch for step in plan.taken(rank)} for rank in ranks]
            numbers = sorted(set.intersection(*map(set, batches)))
            return [[x for own in batches for x in own[n]] for n in numbers if n >= first]

        wait_until(lambda: all(map(plan.taken, ranks)))
        first = max(plan.taken(rank)[-1].number for rank in range(3)) + 2 * plan.every
        wait_until(lambda: len(settled()) > 6)
        size = 2 * len(ranks)
        for before, step in pairwise(settled()):
            start = int(before[-1]) + 1
            start *= start + size <= 24  # or the next pass begins
            assert step == list(range(start, start + size))

    with Team(2) as team:
        founder, _ = team.start_all(with_transformers, plan)
        wait_until(lambda: plan.taken(0) and plan.taken(1))
        team.start(2, with_transformers, plan)
        check([0, 1, 2])
        founder.signal(signal.SIGKILL)
        check([1, 2])


@under_both
def test_all_go_on_from_the_latest_of_the_librarys_checkpoints(tmp_path, train):
    """Worker 0 has an old one, worker 1 the latest, in the stream's third pass, and 2 has none."""
    plan = Plan(tmp_path / "whole", streams=True, every=5, options=IN_STEP)
    whole = replace(plan, batch_size=6, options={"run": None})
    expected = train(0, whole)
    plans = [replace(plan, folder=tmp_path / name, resumes=True) for name in "abc"]
    for disk, death in zip(plans, (7, 12), strict=False):
        die_at(death, train, replace(whole, folder=disk.folder))
        (disk.folder / "steps-0").unlink()

    for outcome in on_own_disks(train, plans):
        assert outcome == pytest.approx(expected)
    for rank, disk in enumerate(plans):
        for step, alone in zip(disk.taken(rank), whole.taken(0)[10:], strict=True):
            assert (step.number, step.batch) == (alone.number, alone.batch[2 * rank :][:2])
            assert step.w == pytest.approx(alone.w)


@under_both
def test_the_default_run_resumes_only_what_the_same_command_left_unfinished(tmp_path, train):
    def start(plan):
        before = len(plan.taken(0))
        outcomes(1, train, plan)
        return [step.number for step in plan.taken(0)[before:]]

    plan = Plan(tmp_path, 8)
    assert start(replace(plan, signals={(0, 5): signal.SIGTERM})) == [0, 1, 2, 3, 4, 5]
    assert start(replace(plan, steps=3)) == [0, 1, 2]
    assert start(replace(plan, resumes=True)) == [6, 7]  # the library's own is of step 4
    assert start(plan) == list(range(8))
    assert [(run / "model.safetensors").exists() for run in runs(tmp_path)] == [True] * 3


@under_both
def test_a_named_run_is_trained_once(tmp_path, train, caplog):
    plan = Plan(tmp_path, 4, {"run": tmp_path / "run"})
    assert train(0, plan) == train(0, plan)
    assert len(plan.taken(0)) == 4
    assert "nothing is left to train" in caplog.text
    with pytest.raises(UsageError, match="max_steps: 4 in the run; 8 here"):
        train(0, replace(plan, steps=8))
    with pytest.raises(UsageError, match="files of the same names"):
        train(0, replace(plan, options={"run": tmp_path}))


@under_both
def test_a_later_checkpoint_of_the_librarys_goes_before_the_runs(tmp_path, train):
    plan = Plan(tmp_path, 12, {"run": tmp_path / "run"})
    outcomes(1, train, replace(plan, signals={(0, 1): signal.SIGTERM}))
    die_at(9, train, plan)
    expected = train(0, Plan(tmp_path / "whole", 12, {"run": None}))
    assert train(0, replace(plan, resumes=True)) == pytest.approx(expected)
    assert [step.number for step in plan.taken(0)] == [*range(10), *range(8, 12)]


@pytest.mark.parametrize("make", [GossipStrategy, GossipTrainer])
def test_what_is_refused(make, monkeypatch):
    with pytest.raises(UsageError, match="allreduce is DDP"):
        make(strategy="allreduce")
    monkeypatch.setattr(member, "own_replica_size", lambda: 2)
    with pytest.raises(UsageError, match="--replica-size"):
        make()


@under_both
def test_a_run_by_steps_resumes_with_fewer_workers_and_new_batches(tmp_path, train):
    plan = Plan(tmp_path, 8, IN_STEP, streams=True, every=8)
    outcomes(2, train, replace(plan, signals={(0, 2): signal.SIGUSR1}))
    stopped_at = len(plan.taken(0))
    (outcome,) = outcomes(1, train, plan)
    resumed = plan.taken(0)[stopped_at]
    assert (outcome.steps, resumed.number) == (8, stopped_at)
    assert resumed.batch == [4 * stopped_at % 24, 4 * stopped_at % 24 + 1]
