"""Hosts, as threads, at one coordinator that outlives their jobs."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from looseknit import UsageError, WorkerLostError
from looseknit.cluster.control import enrolment, pulse
from looseknit.cluster.control.enrolment import Enrolment, JobRunningError, enrol_worker
from looseknit.cluster.control.memory import MemoryCoordinator
from looseknit.cluster.placement import Placement


class Shared(MemoryCoordinator):
    _lock = threading.Lock()

    def append(self, key, text):
        with self._lock:
            super().append(key, text)

    def show(self, state):
        self.put(pulse.PULSE_KEY, pulse.Pulse(state).encode())


class Running(Shared):
    def read(self, key):
        if key == pulse.PULSE_KEY and super().read("job/1"):
            self.show(pulse.RUNNING)
        return super().read(key)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(enrolment, "_POLL", 0.002)


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
    return [future.exception() or future.result() for future in futures]


def founder(coordinator, hosts, order="", workers=1, after=0.0, seconds=20):
    def found():
        time.sleep(after)
        return Enrolment(coordinator, "here", workers).found(hosts, order, seconds)

    return found


def test_jobs_follow_each_other_and_hosts_that_gave_up_never_count():
    chance, coordinator = random.Random(0), Shared()
    for job in range(1, 16):
        sizes = [chance.randint(1, 4) for _ in range(chance.randint(2, 7))]
        quitters = [founder(coordinator, len(sizes), "", 9, seconds=0.01) for _ in sizes[1:]]
        assert all(isinstance(outcome, WorkerLostError) for outcome in together(*quitters))
        hosts = (
            founder(coordinator, len(sizes), str(i), n, chance.random() / 50)
            for i, n in enumerate(sizes)
        )
        seats = together(*hosts)
        assert [(seat.job, seat.plan, seat.host) for seat in seats] == [
            (job, sizes, i) for i in range(len(sizes))
        ]
        assert [rank for seat in seats for rank in seat.ranks] == list(range(sum(sizes)))
        coordinator.show(chance.choice([pulse.FINISHED, pulse.STOPPED]))


def test_hosts_that_each_forgot_to_say_how_many_do_not_train_apart():
    coordinator = Running()
    outcomes = together(*(founder(coordinator, hosts=1) for _ in range(4)))
    assert sum(isinstance(outcome, JobRunningError) for outcome in outcomes) == 3


def test_a_job_that_was_killed_makes_room_once_its_pulse_has_stopped(monkeypatch):
    monkeypatch.setattr(pulse, "_QUIET_SECONDS", 0.05)
    coordinator = Shared()
    assert [founder(coordinator, 1)().job for _ in range(2)] == [1, 2]
    with pytest.raises(UsageError, match="No job is running"):
        Enrolment(coordinator, "here", 1).join(seconds=0.1)


def test_newcomers_get_ranks_of_their_own_and_one_that_has_a_rank_keeps_it():
    founder(coordinator := Running(), 1, workers=3)()
    seats = together(*[lambda: Enrolment(coordinator, "here", 2).join(20)] * 3)
    assert sorted(rank for seat in seats for rank in seat.ranks) == list(range(3, 9))
    assert list(enrol_worker(coordinator, "here", Placement(1, 3, 0, "", 0, False)).ranks) == [1]


def test_hosts_that_disagree_are_told():
    coordinator = Shared()
    _, second = together(founder(coordinator, 3, "a", seconds=0.3), founder(coordinator, 2, "b"))
    assert "--hosts is 2 here, and 3 there" in str(second)
    twins = together(
        *[lambda: enrol_worker(coordinator, "here", Placement(0, 2, 0, "", 0, False))] * 2
    )
    assert all("same RANK" in str(twin) for twin in twins)
