"""What each fault of the network must lead to, on a virtual clock, with the default limits."""

import contextlib
import signal
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from support.virtual import VirtualTeam, now, sleep
from torch import nn

import looseknit
from looseknit import WorkerLostError
from looseknit.cluster.control.barrier import Release
from looseknit.cluster.control.memory import MemoryCoordinator


def train(rank, seconds=100, strategy="gossip", folder=None):
    """Each worker pushes a weight of its own up, so the model shows whose work is in it."""
    model = nn.ParameterList([torch.zeros(5)])
    optimizer, path = torch.optim.SGD(model.parameters(), 0.01), []
    run = folder and folder / f"host{rank}"
    with looseknit.distribute(model, optimizer, strategy, run=run) as job:
        while job.step < 2 * seconds:
            sleep(0.5)
            model[0].grad = -torch.eye(5)[rank]
            optimizer.step()
            path.append((now(), model[0].detach().clone()))
    return model[0].detach(), path


@contextlib.contextmanager
def training(size, *arguments):
    with VirtualTeam(size) as team:
        workers = team.start_all(train, *arguments)
        team.pass_time(10)
        yield team, workers


def one_model(workers):
    first, *others = (worker.result()[0] for worker in workers)
    assert all(torch.equal(first, other) for other in others)
    return first


def longest_step(workers):
    times = (torch.tensor([time for time, _ in worker.result()[1]]) for worker in workers)
    return max(each.diff().max() for each in times)


@pytest.mark.parametrize(("seconds", "is_left_out"), [(25, False), (50, True)])
def test_a_majority_leaves_nobody_out_while_it_has_briefly_lost_the_hub(seconds, is_left_out):
    with training(4, 75) as (team, workers):
        repair, transports = team.hosts.partition([workers[3].host]), team.hosts.network.transports
        for transport in transports.values():
            transport.is_online = False
        team.pass_time(seconds)
        for transport in transports.values():
            transport.is_online = True
        repair()
        model = one_model(workers)
    assert (model[3] < 0.9 * model[0]) == is_left_out
    assert longest_step(workers[:3]) < 1


@pytest.mark.parametrize("strategy", ["gossip", "adpsgd", "local", "sgp"])
@pytest.mark.parametrize("fault", ["reset", "cut pair", "no coordinator", "cut off briefly"])
def test_nothing_at_all_is_lost(strategy, fault):
    with training(4, 25, strategy) as (team, workers):
        hosts = team.hosts
        if fault == "reset":
            hosts.network.reset(share=1)
        elif fault == "cut pair":
            hosts.cut(workers[0].host, workers[1].host)
        elif fault == "no coordinator":
            hosts.stop_coordinator()
        else:
            repair = hosts.partition([workers[0].host])
            team.pass_time(7)
            repair()
        assert one_model(workers).tolist() == pytest.approx([0.5 / 4] * 4 + [0], abs=1e-4)
        assert strategy in ("local", "sgp") or longest_step(workers) < 0.51


@pytest.mark.parametrize("seconds", [12, 45])
@pytest.mark.parametrize("side", [[0], [0, 1]], ids=["one of five", "two of five"])
def test_the_larger_sides_work_is_kept_though_the_coordinator_is_on_the_other(seconds, side):
    with training(5, 70) as (team, workers):
        repair = team.hosts.partition([workers[rank].host for rank in side])
        team.pass_time(seconds)
        repair()
        model, larger = one_model(workers), workers[len(side) :]
        assert longest_step(larger) < 0.51
    assert model[len(side) :].min() > 1.4 / 5 > model[side].max()
    assert "is left out" in "".join(team.hosts.trace)


@pytest.mark.parametrize(
    ("size", "side", "writers"), [(4, [0], [1, 2, 3]), (4, [0, 3], [0, 3]), (2, [1], [0])]
)
def test_only_one_side_of_a_lasting_partition_writes_the_model(tmp_path, size, side, writers):
    with training(size, 50, "gossip", tmp_path) as (team, workers):
        team.hosts.partition([workers[rank].host for rank in side])
        model = one_model([workers[rank] for rank in writers])
        errors = [w.outcome() for rank, w in enumerate(workers) if rank not in writers]
    for rank in range(size):
        file = tmp_path / f"host{rank}" / "model.safetensors"
        assert torch.equal(load_file(file)["0"], model) if rank in writers else not file.exists()
        assert list(file.parent.glob("checkpoints/*/worker*"))
    assert all(isinstance(e, WorkerLostError) and "no majority" in str(e) for e in errors)


def add_up(rank):
    model = nn.Linear(1, 1)
    with looseknit.distribute(model, torch.optim.SGD(model.parameters())) as job:
        return [job.sum(rank + number) for number in range(5)]


def test_a_barriers_values_are_sent_once_though_heartbeats_cross_them(monkeypatch):
    sent, encode = Counter(), Release.encode
    monkeypatch.setattr(Release, "encode", lambda r: sent.update([r.number]) or encode(r))
    with VirtualTeam(2) as team:
        team.hosts.network.extra_delay = 1.0
        assert [worker.result() for worker in team.start_all(add_up)] == [[1, 3, 5, 7, 9]] * 2
    assert set(sent.values()) == {1}


def test_workers_that_are_lost_one_by_one_leave_the_last_with_a_quorum():
    with training(4) as (team, workers):
        for worker in workers[:0:-1]:
            team.hosts.power_off(worker.host)
            team.pass_time(15)
        assert workers[0].result()[0][0] > 0


def test_sides_that_each_lack_a_quorum_have_one_together():
    with training(3) as (team, workers):
        repairs = [team.hosts.partition([worker.host]) for worker in workers[:2]]
        team.pass_time(50)
        for repair in repairs:
            repair()
        one_model(workers)


def test_a_worker_that_no_relay_connects_to_its_neighbour_says_so_and_leaves():
    with training(4, 60) as (team, workers):
        for one, other in [(1, 2), (1, 3), (0, 2)]:  # what is left is the line 1, 0, 3, 2
            team.hosts.cut(workers[one].host, workers[other].host)
        outcomes = [worker.outcome() for worker in workers]
    assert "Worker 2 could not reach worker 1, and is left out." in "".join(team.hosts.trace)
    models = [outcome[0] for outcome in outcomes if isinstance(outcome, tuple)]
    assert len(models) >= 3 and all(torch.equal(model, models[0]) for model in models)


def test_a_newcomer_finds_a_job_whose_founders_have_all_gone():
    with training(2) as (team, workers):
        for rank in (2, 3):
            workers.append(team.start(rank, train))
            team.pass_time(5)
            workers.pop(0).signal(signal.SIGKILL)
            team.pass_time(5)
        one_model([*workers, team.start(4, train)])


def test_founders_that_cannot_reach_each_other_do_not_train_apart():
    with VirtualTeam(3) as team:
        workers = team.start_all(train)
        team.hosts.network.cut(
            [
                (a.address, b.address)
                for a in team.hosts.all[1:]
                for b in team.hosts.all[1:]
                if a != b
            ]
        )
        team.hosts._coordinates = lambda _: True
        for worker in workers[1:]:
            team.hosts.cut(workers[0].host, worker.host)
        assert all("Check the firewall" in str(worker.outcome()) for worker in workers)


def test_a_worker_of_another_version_is_refused():
    with VirtualTeam(2) as team:
        team.hosts._coordinator.claim("0/0/founders", "2")
        assert "another version" in str(team.start(1, train).outcome())


@pytest.mark.parametrize("size", [2, 12])
def test_the_coordinator_gets_no_tensor_and_no_more_calls_from_more_links(monkeypatch, size):
    calls = []
    for name in ("read", "put", "append", "claim"):
        method = getattr(MemoryCoordinator, name)
        monkeypatch.setattr(
            MemoryCoordinator, name, lambda *a, m=method: (calls.append(a[1:]), m(*a))[1]
        )
    with VirtualTeam(size) as team:
        workers = team.start_all(lambda rank: train(rank % 5, 20))
        team.pass_time(5)
        calls.clear()
        team.pass_time(10)
        assert len(calls) <= 6
        one_model(workers)
    assert max(len("".join(call)) for call in calls) < 200 * size + 100
