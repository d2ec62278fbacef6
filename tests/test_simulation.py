"""The first schedules of benchmarks/simulation.py, and that they would catch a bug."""

import os

import psutil
import pytest
from simulated.planted import BUGS
from simulated.play import Play
from simulated.schedule import Schedule

AT_ONCE = 25


@pytest.fixture(autouse=True)
def on_one_core():
    """Threads that take turns hand over much faster there."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {psutil.Process().cpu_num()})
    yield
    os.sched_setaffinity(0, cores)


def failures(seeds):
    for seed in seeds:
        play = Play(Schedule.drawn(seed))
        if complaints := play.run():
            yield play.report(complaints)


@pytest.mark.parametrize("first", range(0, 200, AT_ONCE))
def test_nobody_hangs_and_all_who_finish_hold_one_model_that_keeps_the_sum(first):
    if reports := list(failures(range(first, first + AT_ONCE))):
        pytest.fail("\n\n".join(reports), pytrace=False)


def test_a_majority_that_finishes_just_as_a_partition_heals_keeps_its_votes():
    assert not list(failures([3744]))


def test_a_leader_that_thaws_just_as_it_is_replaced_does_not_fork_the_log():
    assert not list(failures([7676]))


def test_an_earlier_partition_does_not_lengthen_the_wait_for_a_frozen_leader():
    assert not list(failures([8742]))


def test_a_seed_gives_the_same_trace_every_time():
    plays = [Play(Schedule.drawn(12)) for _ in range(2)]
    first, second = (play.report(play.run()) for play in plays)
    assert first == second
    assert "FAULT" in first


@pytest.mark.parametrize(
    ("bug", "seed", "words"),
    [
        ("no-replay", 43, "lost its work"),
        ("half-is-a-quorum", 37, "different models"),
        ("half-done-swaps", 8, "changed the sum"),
    ],
)
def test_a_planted_bug_is_caught(bug, seed, words):
    with BUGS[bug]():
        (report,) = failures([seed])
    assert report.startswith(f"Seed {seed}:")
    assert words in report.splitlines()[-1]
