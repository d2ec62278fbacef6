"""What the workers make of NCCL's successes and failures, with a stand-in for it."""

import signal
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist
from support.virtual import VirtualTeam, now, run_virtual, sleep
from support.workers import run_workers

from looseknit.cluster import process_groups
from looseknit.cluster.environment import given_environment
from looseknit.cluster.group import join_group
from looseknit.cluster.limits import Limits
from looseknit.doctor import examination
from looseknit.errors import WorkerLostError

CPU = torch.device("cpu")


class StandIn:
    """Each worker's communicator does as `fates` says."""

    fates: ClassVar = ()
    made: ClassVar = {}
    clocks: ClassVar = {}

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 0
        self.fate, self.size, self.is_aborted = self.fates[rank], lambda: size, False
        self.made[rank], self.clock = self, self.clocks.get(rank)

    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace())

    def allreduce(self, tensors):
        while self.fate == "hangs" and not self.is_aborted:
            self.clock.sleep(0.5)
        if self.fate in ("fails", "hangs"):
            raise dist.DistBackendError("NCCL error:\nCuda failure 'invalid device ordinal'")
        tensors[0].fill_(self.size() if self.fate == "works" else 0)
        return SimpleNamespace(is_completed=lambda: True, wait=lambda: True)

    def abort(self):
        self.is_aborted = True


@pytest.fixture
def nccl(monkeypatch):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", StandIn, raising=False)
    monkeypatch.setattr(process_groups, "gpu_behind", lambda _: given_environment.get().rank)
    monkeypatch.setattr(StandIn, "made", {})
    monkeypatch.setattr(StandIn, "clocks", {})
    monkeypatch.setattr("os.environ", {})
    return lambda *fates: monkeypatch.setattr(StandIn, "fates", fates)


def trial(rank):
    StandIn.clocks[rank] = given_environment.get().runtime
    with join_group(CPU, Limits()) as group:
        backend, failure = process_groups.try_nccl(group, CPU)
        group.barrier(None)
        sleep(1)
        return backend is not None, failure, StandIn.made[rank].is_aborted, now()


def test_nccl_that_works_is_kept(nccl):
    nccl("works", "works")
    assert [outcome[:2] for outcome in run_virtual(2, trial)] == [(True, "")] * 2


@pytest.mark.parametrize(
    ("fates", "cause", "seconds"),
    [
        (("hangs", "fails"), "On worker 1: NCCL error: Cuda failure 'invalid device ordinal'.", 20),
        (("works", "errs"), "On worker 1: 2 ones added up to 0.", 20),
        (("hangs", "hangs"), "It did not connect in time.", 140),
    ],
)
def test_all_give_nccl_up_if_it_fails_for_one(nccl, fates, cause, seconds):
    nccl(*fates)
    for is_kept, failure, is_aborted, virtual_time in run_virtual(2, trial):
        assert (is_kept, is_aborted) == (False, True)
        assert cause in failure
        assert virtual_time < seconds


def test_workers_that_share_a_gpu_do_not_try(nccl, monkeypatch):
    monkeypatch.setattr(process_groups, "gpu_behind", lambda _: "the same")

    def try_it(rank):
        with join_group(CPU, Limits()) as group:
            return process_groups.try_nccl(group, CPU)

    assert (run_virtual(2, try_it), StandIn.made) == ([(None, "")] * 2, {})


def test_a_death_while_nccl_connects_is_named(nccl):
    nccl("hangs", "hangs")
    with VirtualTeam(2) as team:
        survivor, victim = team.start_all(trial)
        team.pass_time(5)
        victim.signal(signal.SIGKILL)
        assert isinstance(outcome := survivor.outcome(), WorkerLostError)
    assert "Worker 1 died" in str(outcome)


def without_nccl(rank):
    dist.ProcessGroupNCCL, StandIn.fates = StandIn, ("fails", "fails")
    process_groups.gpu_behind = lambda _: str(rank)
    with join_group(CPU, Limits()) as group:
        process_group, total = process_groups.new_process_group(group), torch.ones(1)
        process_group.allreduce([total]).wait()
        group.barrier(None)
    torch.cuda.device_count, on_gpus = lambda: 1, process_group._get_backend(torch.device("cuda"))
    examination.try_nccl = lambda group, _: process_groups.try_nccl(group, CPU)
    return total.item(), on_gpus.name(), examination.examine(10, 60)["problems"]


def test_gloo_takes_over_and_doctor_says_why():
    for total, backend, (problem,) in run_workers(2, without_nccl):
        assert (total, backend) == (2, "gloo")
        assert "invalid device ordinal" in problem
        assert "--gpus-per-node" in problem
