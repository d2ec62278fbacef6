"""`job.steps`, on a virtual clock."""

import contextlib
import itertools
import json
import math
import random
import signal

import pytest
import torch
from support.virtual import VirtualTeam, run_virtual, sleep
from support.workers import run_workers
from torch import nn

import looseknit
from looseknit import UsageError
from looseknit.job.step_numbers import StepNumbers
from looseknit.strategies import Local


def small_job(strategy="gossip", **options):
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)

    def step(x=None):
        optimizer.zero_grad()
        model(torch.ones(1, 2) if x is None else x).square().mean().backward()
        optimizer.step()

    return looseknit.distribute(model, optimizer, strategy, **options), model, step


def count_steps(rank, strategy, seconds, count=200):
    distributing, _, step = small_job(strategy)
    with distributing as job:
        numbers = []
        for number in job.steps(count):
            assert job.progress == number / count
            sleep(seconds[rank])
            step()
            numbers.append(number)
        assert job.progress == 1
    return numbers


@pytest.mark.parametrize("strategy", ["sgp", "local"])
def test_workers_in_step_each_get_the_whole_range(strategy):
    assert run_virtual(2, count_steps, strategy, [0.01, 0.03], 30) == [list(range(30))] * 2


@pytest.mark.parametrize("strategy", ["gossip", "adpsgd"])
def test_the_fast_take_more_of_the_same_total(strategy):
    slow, *fast = taken = run_virtual(3, count_steps, strategy, [0.03, 0.01, 0.01])
    assert sum(map(len, taken)) == pytest.approx(3 * 200, rel=0.03)
    assert [len(numbers) / len(slow) for numbers in fast] == pytest.approx([3, 3], rel=0.15)
    for numbers in taken:
        assert numbers == sorted(numbers)
        assert [n for n in numbers if n % 10 in (0, 9)] == [
            n for n in range(200) if n % 10 in (0, 9)
        ]


@pytest.mark.parametrize("seed", range(30))
def test_round_numbers_and_the_last_come_once_whatever_the_pace(seed):
    chance = random.Random(seed)
    start, count, every = chance.randrange(50), chance.randrange(1, 300), chance.choice([1, 7, 64])
    pace = chance.choice([0.2, 1, 9])
    counts = (start + int(pace * step) for step in itertools.count(1))
    counter, numbers = StepNumbers(range(start, start + count), start, every, counts), [0]
    while (number := counter.following((), may_repeat=True) - start) < count:
        numbers.append(number)
    kept = [n for n in range(count) if n % every == 0 or (n + 1) % every == 0 or n == count - 1]
    assert [number for number in numbers if number in kept] == kept


def average_every_seventh(rank):
    distributing, _, step = small_job()
    with distributing as job:
        counts = []
        for number in job.steps(100):
            sleep([0.01, 0.04, 0.01][rank])
            step()
            if number % 7 == 6:
                counts.append((number, job.sum(1)))
    return counts


def test_no_worker_misses_a_step_in_which_the_others_wait_for_it():
    assert run_virtual(3, average_every_seventh) == [[(n, 3) for n in range(6, 100, 7)]] * 3


def forever(loader):
    while True:
        yield from loader


def read_by_steps(rank, strategy, folder, count, stop_at=None):
    distributing, model, step = small_job(strategy, run=folder, checkpoint_seconds=0.001)
    seen = []
    try:
        with distributing as job:
            batches = forever(job.loader(torch.arange(24.0), 2))
            for number in job.steps(count):
                if number == stop_at:
                    raise InterruptedError
                sleep(0.6)
                seen.append((number, (x := next(batches)).tolist()))
                step(x.view(1, 2) / 24)
                job.record({"number": number})
    except (InterruptedError, looseknit.WorkerLostError):
        pass
    return seen, model.weight.tolist()


@pytest.mark.parametrize(
    ("size", "strategy"), [(1, "gossip"), (2, "sgp"), (2, Local(sync_every=3))]
)
@pytest.mark.parametrize("stop_at", [7, 13])
def test_a_resume_takes_the_batches_and_steps_of_an_unbroken_run(tmp_path, size, strategy, stop_at):
    whole = run_virtual(size, read_by_steps, strategy, tmp_path / "whole", 20)
    run_virtual(size, read_by_steps, strategy, tmp_path / "broken", 20, stop_at)
    rest = run_virtual(size, read_by_steps, strategy, tmp_path / "broken", 20)
    for (seen, weights), (all_seen, expected) in zip(rest, whole, strict=True):
        assert stop_at - 2 <= seen[0][0] <= stop_at
        assert (seen, weights) == (all_seen[seen[0][0] :], expected)
    lines = map(json.loads, (tmp_path / "broken" / "metrics.jsonl").read_text().splitlines())
    assert [(line["step"], line["number"], "epoch" in line) for line in lines] == [
        (number + 1, number, False) for number in range(20)
    ]


def test_a_finished_run_has_no_steps_left_unless_more_are_asked_for(tmp_path):
    ((first, _),) = run_virtual(1, read_by_steps, "gossip", tmp_path, 4)
    assert run_virtual(1, read_by_steps, "gossip", tmp_path, 4)[0][0] == []
    ((more, _),) = run_virtual(1, read_by_steps, "gossip", tmp_path, 6)
    assert [number for number, _ in more] == [4, 5]
    assert not [batch for _, batch in more if batch in [batch for _, batch in first]]
    with VirtualTeam(1) as team:
        refusal = team.start(0, read_by_steps, "gossip", tmp_path, 5).outcome()
    assert "1 more steps than this script asks for" in str(refusal)


def test_a_newcomer_begins_where_the_job_is_and_the_steps_of_the_dead_are_made_up():
    with VirtualTeam(3) as team:
        first, second, doomed = team.start_all(count_steps, "gossip", [0.1] * 4)
        team.pass_time(5)
        doomed.signal(signal.SIGKILL)
        team.pass_time(5)
        late = team.start(3, count_steps, "gossip", [0.1] * 4).result()
        total = len(first.result()) + len(second.result()) + len(late)
    assert 70 < late[0] < 100
    assert late[-1] == 199
    assert total == pytest.approx(3 * 200 - 50, rel=0.04)


def draw_batches(rank, reseed):
    distributing, _, _ = small_job()
    with distributing as job:
        (drawn,) = ((random.random(), torch.rand(()).item()) for _ in job.steps(1, reseed=reseed))
    return drawn


def draw_both_ways(rank):
    return [(random.seed(0), draw_batches(rank, reseed))[1] for reseed in (True, False)]


def test_workers_that_were_seeded_alike_draw_batches_of_their_own():
    (first, alike), (second, also) = run_workers(2, draw_both_ways)
    assert first == alike == also
    assert set(first).isdisjoint(second)


def follow_a_schedule(rank, folder=None, stop_at=None):
    model = nn.Linear(1, 1)
    optimizer, rates = torch.optim.SGD(model.parameters(), 1.0), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with (
        contextlib.suppress(InterruptedError),
        looseknit.distribute(model, optimizer, "sgp", run=folder) as job,
    ):
        loader = job.loader(range(4))
        for epoch in job.epochs(2):
            if epoch == stop_at:
                raise InterruptedError
            for _ in loader:
                rates.append(-math.log2(optimizer.param_groups[0]["lr"]))
                optimizer.step()
                job.advance(scheduler, 8)
    return rates


def test_a_schedule_is_stretched_over_the_job_also_after_a_resume_without_it(tmp_path):
    assert follow_a_schedule(0) == list(range(8))
    assert run_virtual(2, follow_a_schedule) == [[0, 1, 3, 5]] * 2
    assert follow_a_schedule(0, tmp_path, 1) + follow_a_schedule(0, tmp_path) == list(range(8))


def test_steps_and_epochs_may_follow_each_other_but_not_nest():
    distributing, _, _ = small_job()
    with distributing as job:
        assert [*job.steps(2), *job.epochs(2), *job.steps(3)] == [0, 1, 0, 1, 0, 1, 2]
        for outer, inner in itertools.permutations([job.steps, job.epochs]):
            for _ in outer(1):
                with pytest.raises(UsageError, match="cannot be nested"):
                    next(inner(1))
