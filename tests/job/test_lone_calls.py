"""A leader that validates alone, as nanoGPT's does."""

import itertools

import pytest
import torch
from support.virtual import VirtualTeam, now, run_virtual, sleep
from support.workers import run_workers
from torch import nn

import looseknit
from looseknit.strategies import Local

STEPS, STEP_SECONDS, SCORING_SECONDS = 200, 0.05, 0.3


def by_steps(job):
    return job.steps(STEPS)


def by_own_count(job):
    return range(STEPS)


def by_epochs(job):
    loader = job.loader(range(STEPS // 2 * job.world_size))
    return (epoch * STEPS // 2 + n for epoch in job.epochs(2) for n, _ in enumerate(loader))


def validate_on_the_leader(rank, strategy, loop, seconds=STEP_SECONDS):
    """Each step adds the rank to the weight, which mixing keeps the sum of."""
    model = nn.Linear(1, 1, bias=False)
    optimizer, times, seen = torch.optim.SGD(model.parameters(), 1.0), [], []
    with looseknit.distribute(model, optimizer, strategy) as job:
        for number in loop(job):
            if number % 20 == 0 and job.is_leader:
                with job.averaged():
                    seen.append(sum(map(len, job.loader(range(12), 4))))
                    sleep(SCORING_SECONDS * bool(seconds))
            sleep(seconds)
            optimizer.zero_grad()
            job.model(torch.tensor([-1.0 * rank])).backward()
            optimizer.step()
            times.append(now())
    return times, seen, model.weight.item()


@pytest.mark.parametrize("loop", [by_steps, by_own_count, by_epochs])
@pytest.mark.parametrize("strategy", ["gossip", "sgp", Local(sync_every=8)])
def test_the_others_train_on_beside_it_and_it_reads_all_of_the_data(strategy, loop):
    (leaders, seen, weight), *others = run_virtual(3, validate_on_the_leader, strategy, loop)
    assert seen == [12] * 10
    for times, _, theirs in others:
        assert theirs == weight
        assert sum(times[0] < time < times[-1] for time in leaders) > len(leaders) / 2
        assert max(b - a for a, b in itertools.pairwise(times)) < 1.5


def test_the_others_wait_for_it_under_allreduce_as_they_would_under_ddp():
    (_, seen, weight), (*_, theirs) = run_workers(
        2, validate_on_the_leader, "allreduce", by_steps, 0
    )
    assert seen == [12] * 10
    assert weight == theirs


def look_at_the_mean(rank):
    model = nn.Linear(1, 1, bias=False)
    optimizer, seen = torch.optim.SGD(model.parameters(), 1.0), None
    with looseknit.distribute(model, optimizer, Local(sync_every=1000)) as job:
        for number in job.steps(40):
            model.weight.data.fill_(rank)
            sleep(0.1)
            optimizer.step()
            if number == 5 and not rank:
                with job.averaged():
                    seen = model.weight.item(), job.mean(7.0), job.step
    return seen


def test_it_sees_the_true_mean_and_its_own_figures():
    assert run_virtual(3, look_at_the_mean)[0] == (1.0, 7.0, 6)


def uneven_epochs(rank, asks_who_leads):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with looseknit.distribute(model, optimizer) as job:
        for _ in range([3, 60][rank]):
            sleep(0.1)
            optimizer.step()
        if asks_who_leads and job.is_leader:
            print("validating")
        with job.averaged():
            return job.mean(rank)


def test_a_leader_with_few_batches_is_waited_for_or_told_but_never_given_a_partial_mean():
    assert run_virtual(2, uneven_epochs, False) == [0.5, 0.5]
    with VirtualTeam(2) as team:
        leader, _ = team.start_all(uneven_epochs, True)
        assert "loop over job.epochs or job.steps" in str(leader.outcome())
