"""Workers join, thaw, turn NaN and lag, while the others train."""

import os
import signal
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
from support.virtual import VirtualTeam, now, run_virtual, sleep
from support.workers import Team
from torch import nn

import looseknit
from looseknit import UsageError, WorkerLostError
from looseknit.strategies import DiLoCo

ELASTIC = ["gossip", "adpsgd", "local", DiLoCo(sync_every=7, outer_lr=1.0, outer_momentum=0.0)]
each_strategy = pytest.mark.parametrize("strategy", ELASTIC, ids=lambda s: getattr(s, "name", s))


@dataclass(frozen=True)
class Climb:
    """Every step raises every weight by about 1, so that a stale worker shows."""

    marks: Path
    strategy: object = "gossip"
    epochs: int = 8
    balance: bool = False
    poisoned: tuple = ()
    slow: tuple = ()
    options: dict = field(default_factory=dict)
    length: int = 300

    def __call__(self, rank):
        model = nn.ParameterList([torch.zeros(self.length)])
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        state, path, poisoned = {"schedule": schedule}, [], rank in self.poisoned
        with looseknit.distribute(
            model, optimizer, self.strategy, state=state, **self.options
        ) as job:
            momentum = optimizer.state[model[0]].get("momentum_buffer")
            loader = job.loader(range(120), 2, balance=self.balance, collate_fn=list)
            for epoch in job.epochs(self.epochs):
                (self.marks / f"{rank}-{epoch}").touch()
                for batch in loader:
                    rate, height = optimizer.param_groups[0]["lr"], model[0].mean().item()
                    path.append(dict(epoch=epoch, batch=batch, rate=rate, height=height))
                    path[-1] |= dict(progress=job.progress, time=now())
                    model[0].grad = -torch.ones(self.length)
                    if poisoned and epoch == 2:
                        model[0].grad[7], poisoned = torch.nan, False
                    sleep(0.12 if rank in self.slow else 0.04)
                    optimizer.step()
                schedule.step()
                if self.balance:
                    job.mean(0)
            present = sorted(job.sum({str(rank): 1}))
        return dict(weights=model[0].detach(), path=path, present=present, momentum=momentum)

    def reaches(self, team, epoch, rank=0):
        team.wait_until((self.marks / f"{rank}-{epoch}").exists)


def assert_one_model(results, ranks):
    for result in results:
        assert torch.equal(result["weights"], results[0]["weights"])
        assert result["weights"].isfinite().all()
        assert result["present"] == list(ranks)


def dealt(results, epoch):
    steps = (step for result in results for step in result["path"] if step["epoch"] == epoch)
    return sorted(index for step in steps for index in step["batch"])


def deepest_fall(result):
    heights = torch.tensor([step["height"] for step in result["path"]])
    return (heights.cummax(0).values - heights).max()


@each_strategy
@pytest.mark.parametrize("rank", [0, 3], ids=["restarted", "new"])
def test_a_late_worker_has_its_peers_state_and_stops_with_them(tmp_path, strategy, rank):
    climb = Climb(tmp_path, strategy, options={"timeout": 3})
    with VirtualTeam(3) as team:
        workers = team.start_all(climb)
        climb.reaches(team, 1)
        if rank == 0:
            workers.pop(0).signal(signal.SIGKILL)
        results = [worker.result() for worker in [*workers, team.start(rank, climb)]]
    assert_one_model(results, "0123" if rank else "012")
    late, peer = results[-1]["path"], results[0]["path"]
    assert late[0]["epoch"] >= 1
    assert late[0]["height"] > 15
    assert results[-1]["momentum"] is not None
    rates = {step["epoch"]: step["rate"] for step in peer}
    assert all(step["rate"] == rates[step["epoch"]] for step in late)
    assert (late[-1]["epoch"], late[-1]["progress"]) == (7, pytest.approx(1, abs=0.1))
    assert dealt(results, 7) == list(range(120))


@each_strategy
def test_when_worker_0_dies_the_rest_share_its_data_and_write_the_model(tmp_path, strategy):
    climb = Climb(tmp_path, strategy, epochs=7, options={"run": tmp_path / "run"})
    with VirtualTeam(3) as team:
        first, *others = team.start_all(climb)
        climb.reaches(team, 1)
        first.signal(signal.SIGKILL)
        results = [worker.result() for worker in others]
    assert_one_model(results, "12")
    assert dealt(results, 6) == list(range(120))
    assert (tmp_path / "run" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("strategy", "kind"), [("gossip", VirtualTeam), ("adpsgd", VirtualTeam), ("gossip", Team)]
)
@pytest.mark.parametrize("timeout", [2, 30], ids=["left out", "waited for"])
def test_a_worker_that_thaws_does_not_drag_the_model_back(tmp_path, strategy, kind, timeout):
    climb = Climb(tmp_path, strategy, epochs=10, options={"timeout": timeout})
    with kind(3) as team:
        workers = team.start_all(climb)
        climb.reaches(team, 1)
        workers[1].signal(signal.SIGSTOP)
        team.pass_time(4)  # about 90 steps
        workers[1].signal(signal.SIGCONT)
        results = [worker.result() for worker in workers]
    assert_one_model(results, "012")
    assert max(map(deepest_fall, results)) < 10


@each_strategy
def test_a_worker_that_turns_nan_infects_nobody_and_recovers(tmp_path, strategy):
    results = run_virtual(3, Climb(tmp_path, strategy, epochs=5, poisoned=(1,)))
    assert_one_model(results, "012")
    assert all(step["height"] >= 0 for step in results[0]["path"] + results[2]["path"])


@pytest.mark.parametrize("strategy", ["gossip", "adpsgd"])
def test_fast_workers_get_more_batches_and_progress_follows_all(tmp_path, strategy):
    results = run_virtual(3, Climb(tmp_path, strategy, epochs=2, balance=True, slow=(2,)))
    assert dealt(results, 0) == dealt(results, 1) == list(range(120))
    assert len(results[2]["path"]) < 0.7 * len(results[0]["path"])
    steps = sorted((step for r in results for step in r["path"]), key=lambda step: step["time"])
    for done, step in enumerate(steps):
        assert step["progress"] == pytest.approx(done / len(steps), abs=0.15)


def follow_progress(rank, run, lengths, pace, stop_at=None):
    model, seen = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, run=run) as job:
        loader = job.loader(range(80), 2, collate_fn=list)
        for count in lengths:
            for epoch in job.epochs(count):
                for number, _ in enumerate(loader):
                    if epoch == stop_at:
                        job.mean(0)
                        raise RuntimeError("cut short")
                    sleep(pace * (1 + rank / 40))
                    optimizer.step()
                    if number:
                        seen.append((job.progress, (epoch + number / 20) / count))
    return seen


@pytest.mark.parametrize("pace", [0.04, 0.002], ids=["many heartbeats", "less than one"])
def test_progress_goes_on_after_a_resume_and_begins_again_in_a_second_loop(tmp_path, pace):
    with VirtualTeam(2) as team:
        for worker in team.start_all(follow_progress, tmp_path, [8, 4], pace, 6):
            assert isinstance(worker.outcome(), Exception)
    for seen in run_virtual(2, follow_progress, tmp_path, [8, 4], pace):
        told, right = zip(*seen, strict=True)
        assert 0.5 < right[0] < 0.8
        assert told == pytest.approx(right, abs=0.04)


def test_sigterm_to_one_gossiping_worker_makes_only_that_one_leave(tmp_path):
    climb = Climb(tmp_path, epochs=3, options={"run": tmp_path / "run"})
    with Team(3) as team:
        first, *others = team.start_all(climb)
        climb.reaches(team, 1)
        first.signal(signal.SIGTERM)
        assert first.outcome().code == 128 + signal.SIGTERM
        assert_one_model([worker.result() for worker in others], "12")


@pytest.mark.parametrize("strategy", ["gossip", "local"])
def test_too_few_workers_save_and_say_how_to_resume(tmp_path, strategy):
    climb = Climb(tmp_path, strategy, options={"run": tmp_path / "run", "min_workers": 3})
    with VirtualTeam(3) as team:
        *others, last = team.start_all(climb)
        climb.reaches(team, 0, rank=2)
        last.signal(signal.SIGKILL)
        for error in [worker.outcome() for worker in others]:
            assert isinstance(error, WorkerLostError)
            assert all(words in str(error) for words in ("Worker 2", "fewer than 3", "To resume"))
    assert list(tmp_path.glob("run/checkpoints/*/worker0.*"))
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_a_newcomer_that_differs_is_refused_and_harms_nobody(tmp_path):
    climb = Climb(tmp_path, epochs=3)
    with VirtualTeam(2) as team:
        workers = team.start_all(climb)
        climb.reaches(team, 0)
        error = team.start(2, replace(climb, length=5)).outcome()
        assert_one_model([worker.result() for worker in workers], "01")
        assert "finished without" in str(team.start(2, climb).outcome())
    assert isinstance(error, UsageError)
    assert "float32 (300,) in the job; float32 (5,) here" in str(error)


def by_steps(rank, marks):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with looseknit.distribute(model, optimizer) as job:
        first = job.step
        while job.step < 100:
            (marks / str(job.step)).touch()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            sleep(0.03)
    return first, optimizer.state[model.bias]["step"].item()


def test_a_loop_that_counts_only_steps_can_be_joined(tmp_path):
    with VirtualTeam(2) as team:
        workers = team.start_all(by_steps, tmp_path)
        team.wait_until((tmp_path / "10").exists)
        first, adam_steps = team.start(2, by_steps, tmp_path).result()
        assert [worker.result() for worker in workers] == [(0, 100)] * 2
    assert first >= 5
    assert adam_steps == 100


def hang(rank, strategy):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, strategy, patience=3) as job:
        for step in range(20):
            sleep(1000 * ((rank, step) == (0, 5)))
            optimizer.step()
    return job.is_leader


@pytest.mark.parametrize("strategy", ["gossip", "local"])
def test_a_hung_loop_does_not_block_the_finish(strategy):
    with VirtualTeam(3) as team:
        assert [worker.result() for worker in team.start_all(hang, strategy)[1:]] == [True, False]


def evaluate_for_long(rank):
    model, other = nn.Linear(1, 1), nn.Tanh()
    with looseknit.distribute(model, torch.optim.SGD(model.parameters()), patience=3) as job:
        for _ in range(100 * (rank == 1)):
            other(torch.ones(1))
            sleep(0.2)
        return job.sum(1)


def test_a_worker_that_evaluates_is_not_taken_for_stuck():
    assert run_virtual(3, evaluate_for_long) == [3, 3, 3]
    assert not torch.nn.modules.module._global_forward_pre_hooks


def open_links(_=None):
    """This process's TCP sockets, but for those to the store."""
    store = f":{int(os.environ['MASTER_PORT']):04X}"
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    inodes = {row[9] for row in rows if not row[2].endswith(store)}
    files = (os.path.realpath(file) for file in Path("/proc/self/fd").iterdir())
    return sum(file.split("[")[-1][:-1] in inodes for file in files)


def fork_a_loader(rank):
    model = nn.Linear(1, 1)
    with looseknit.distribute(model, torch.optim.SGD(model.parameters())) as job, job.averaged():
        options = dict(num_workers=1, collate_fn=open_links, multiprocessing_context="fork")
        return open_links(), list(job.loader(range(2), **options))


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="needs Linux's /proc")
def test_a_forked_loader_holds_none_of_its_workers_links():
    with Team(2) as team:
        for ours, loaders in [worker.result() for worker in team.start_all(fork_a_loader)]:
            assert ours > 0
            assert loaders == [0]
