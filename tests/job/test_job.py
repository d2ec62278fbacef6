import logging
import time
from unittest.mock import ANY

import pytest
import torch
import torch.distributed as dist
from support.virtual import VirtualTeam
from support.workers import STRATEGIES, outcomes, run_workers
from torch import nn

import looseknit
from looseknit import UsageError
from looseknit.cluster.control.heartbeat import Heartbeat
from looseknit.strategies import SGP


def distribute(model=None, lr=0.1, **options):
    model = model or nn.Linear(2, 2)
    return looseknit.distribute(model, torch.optim.SGD(model.parameters(), lr), **options)


def first_weights(rank, strategy, own_group):
    if own_group:
        dist.init_process_group("gloo")
    torch.manual_seed(rank)
    model = nn.BatchNorm1d(3)
    nn.init.normal_(model.weight), nn.init.normal_(model.running_mean)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for _ in range(2):  # one job may follow another
        with distribute(model, strategy=strategy) as job:
            facts = (job.rank, job.world_size, job.is_leader, job.model is model)
            inside = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert dist.is_initialized() == own_group
    return before, inside, facts


@pytest.mark.parametrize("strategy", ["gossip", "allreduce"])
@pytest.mark.parametrize("own_group", [False, True])
def test_workers_start_from_the_first_ones_weights(strategy, own_group):
    results = run_workers(3, first_weights, strategy, own_group)
    for rank, (_, inside, facts) in enumerate(results):
        torch.testing.assert_close(inside, results[0][0], atol=0, rtol=0)
        assert facts == (rank, 3, rank == 0, strategy == "gossip")


def leads_afterwards(rank):
    with distribute() as job:
        time.sleep(0.1)
    return job.is_leader


def test_one_worker_is_the_leader_once_the_job_is_over():
    assert run_workers(3, leads_afterwards) == [True, False, False]


def look_at_the_average(rank, strategy):
    model = nn.BatchNorm1d(1)
    with distribute(model, strategy=strategy) as job:
        model.weight.data.fill_(rank), model.running_mean.fill_(10 * rank)
        seen = []
        for batches in (None, [(torch.full((4, 1), 100.0 * rank), "label")] * rank):
            with job.averaged(batches):
                seen.append((model.weight.item(), model.running_mean.item()))
            seen.append((model.weight.item(), model.running_mean.item()))
    return seen


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_averaged_lends_the_mean_and_gives_back(strategy):
    for rank, seen in enumerate(run_workers(3, look_at_the_average, strategy)):
        recomputed = pytest.approx((100 + 2 * 200) / 3)
        own = (ANY if strategy == "adpsgd" else rank, 10 * rank)  # it mixes while it waits
        assert seen == [(1, 10), own, (1, recomputed), own]


def count_bytes(rank, step_after):
    model = nn.ParameterList([torch.zeros(1000)])
    with distribute(model, strategy="local") as job:
        sent = [job._group.meter.sent]
        model[0].data.fill_(rank)
        with job.averaged():
            sent.append(job._group.meter.sent)
            model[0].data.fill_(99)
        model[0].data.add_(step_after * rank)
    return [*sent, job._group.meter.sent], model[0].unique().item()


@pytest.mark.parametrize(("step_after", "means", "final"), [(0, 1, 0.5), (1, 2, 1)])
def test_equal_weights_and_a_mean_that_all_have_are_not_sent(step_after, means, final):
    size = 4 * 1000 + 8 + 2 * 24  # the weights, their share of the mean, and two headers
    assert run_workers(2, count_bytes, step_after) == [([0, size, means * size], final)] * 2


def take_means(rank):
    with distribute() as job:
        return (
            job.mean(rank),
            job.mean(torch.tensor([rank, 1.0])),
            job.mean({"a": rank or float("nan"), 7: {"b": torch.tensor(rank)}}, weight=rank),
            job.sum({"all": 1} | ({"one": 5} if rank == 2 else {})),
        )


def test_means_and_sums_keep_their_form():
    for number, tensor, weighted, total in run_workers(3, take_means):
        assert number == 1
        assert torch.equal(tensor, torch.ones(2))
        assert weighted == {"a": 5 / 3, 7: {"b": 5 / 3}}
        assert total == {"all": 3, "one": 5}


def mean_of_many(rank):
    with distribute() as job:
        return job.mean(torch.arange(100_000) / (1.0 + rank))[-1].item()


def test_a_large_mean_is_not_sent_again_for_each_heartbeat_that_it_crosses(monkeypatch):
    sizes, encode = [], Heartbeat.encode

    def measured(beat):
        sizes.append(len(data := encode(beat)))
        return data

    monkeypatch.setattr(Heartbeat, "encode", measured)
    with VirtualTeam(2) as team:
        team.hosts.network.latency = 0.1
        means = [worker.result() for worker in team.start_all(mean_of_many)]
    assert means == [0.75 * 99_999] * 2
    assert sum(size > 100_000 for size in sizes) == 2  # one worker's values, and then both's


def follow_progress(rank, strategy):
    model, seen = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, strategy) as job:
        validation, loader = job.loader(range(100), 5), job.loader(range(16), 2)
        for _ in job.epochs(2):
            for _ in loader:
                seen.append(job.progress)
                optimizer.step()
            list(validation)
        return [*seen, job.progress], job.step


@pytest.mark.parametrize("strategy", ["gossip", "sgp"])
def test_progress_rises_from_0_to_1_with_the_training_batches(strategy):
    for seen, steps in run_workers(2, follow_progress, strategy):
        assert (steps, seen[-1], sorted(seen)) == (8, 1, seen)
        assert strategy == "gossip" or seen == [step / 8 for step in range(9)]


def differ(rank, how):
    torch.manual_seed(rank)
    model = nn.Linear(2, 3 if (how, rank) == ("shape", 2) else 2)
    model.bias.requires_grad_(how != "frozen" and (how, rank) != ("freezing", 2))
    options = {
        "strategy": SGP(peers=2) if (how, rank) == ("strategy", 2) else SGP(),
        "settings": {"epochs": 5 if (how, rank) == ("settings", 2) else 3},
    }
    before = model.weight.clone()
    with pytest.raises(UsageError) as error, distribute(model, **options):
        pass
    assert torch.equal(model.weight, before)
    return str(error.value)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("shape", "parameter weight: float32 (2, 2) on worker 0, 1; float32 (3, 2) on worker 2"),
        ("strategy", "'peers': {0: 2}} on worker 2"),
        ("settings", "setting epochs: 3 on worker 0, 1; 5 on worker 2"),
        ("freezing", "parameter bias: float32 (2,) on worker 0, 1; float32 (2,), frozen"),
        ("frozen", "Frozen weights are never sent"),
    ],
)
def test_every_worker_is_told_what_differs_before_weights_move(how, words):
    for message in run_workers(3, differ, how):
        assert words in message


def with_own_rate(rank):
    warnings = []
    logging.getLogger("looseknit.job.agreement").addFilter(
        lambda r: warnings.append(r.getMessage())
    )
    with distribute(lr=0.1 + rank):
        return warnings


def test_a_different_learning_rate_is_a_warning():
    for warnings in run_workers(2, with_own_rate):
        assert "lr of group 0: 0.1 on worker 0; 1.1 on worker 1" in warnings[0]


def mean_on_the_leader_alone(rank):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, "sgp") as job:
        with job.averaged():
            if job.is_leader:
                job.mean(1.0)
        optimizer.step()


def test_a_mean_that_would_deadlock_is_an_error():
    assert "on every worker" in str(outcomes(2, mean_on_the_leader_alone)[0])


def test_misuse_is_named():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer) as job:
        with pytest.raises(UsageError, match="Move it out"), job.averaged():
            optimizer.step()
        with pytest.raises(UsageError, match="numbers"):
            job.mean("text")
    optimizer.step()
    assert job.step == 0
    with pytest.raises(UsageError, match="over"):
        job.mean(1)
    with (
        pytest.raises(UsageError, match="nothing to train"),
        distribute(model.requires_grad_(False)),
    ):
        pass
