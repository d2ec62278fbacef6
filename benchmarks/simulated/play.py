"""Plays one schedule, and says what went wrong."""

import itertools
import random
import traceback
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

import looseknit
from looseknit.job.data.batches import WholeBatches
from looseknit.strategies import Local
from simulated.accounts import Accounts
from simulated.hosts import Host, Hosts, Undo
from simulated.schedule import FOR_GOOD, STEP_SECONDS, TIMEOUT, Fault, Schedule

_EPOCHS, _PATIENCE, _LONGEST = 3, 30.0, 400.0
_LONGEST_STALL = 1.0


class Finish(NamedTuple):
    model: torch.Tensor
    has_rejoined: bool


class _Indices(WholeBatches):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> int:
        return index

    def batch(self, indices):
        return indices


class Play:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._chance = schedule, random.Random(schedule.seed)
        self.hosts = Hosts(schedule.workers, self._chance, schedule.latency)
        self.hosts.network.rejects = schedule.rejects
        self._by_rank: dict[int, Host] = {}
        self._step_times: dict[int, list[float]] = defaultdict(list)
        self._accounts, self._begun = Accounts(), 0

    def run(self) -> list[str]:
        """Returns the complaints."""
        torch.manual_seed(self.schedule.seed)
        hosts, world = self.hosts, self.hosts.world
        with self._accounts.kept(), hosts.running():
            for rank in range(self.schedule.workers):
                self._start(rank)
            world.run(lambda: world.now > _LONGEST or all(h.process.is_dead for h in hosts.all))
        return [*self._complaints(), *self._accounts.complaints()]

    def finishes(self) -> dict[int, Finish]:
        return {h.rank: h.outcome for h in self.hosts.all if isinstance(h.outcome, Finish)}

    def report(self, complaints: list[str]) -> str:
        return "\n".join([str(self.schedule), *self.hosts.trace, *complaints])

    def _complaints(self) -> Iterator[str]:
        schedule, finishes = self.schedule, self.finishes()
        for error in [self.hosts.world.error, *(host.outcome for host in self.hosts.all)]:
            is_expected = isinstance(error, looseknit.WorkerLostError) or "can join" in str(error)
            if isinstance(error, Exception) and not is_expected:
                yield "".join(traceback.format_exception(error))
        if hung := [host.rank for host in self.hosts.all if not host.process.is_dead]:
            yield f"Workers {hung} hang."
        if len({tuple(finish.model.tolist()) for finish in finishes.values()}) > 1:
            yield f"Workers {list(finishes)} finished with different models."
        never_waits = schedule.strategy in ("gossip", "adpsgd") and schedule.loop != "validation"
        for rank in sorted(schedule.must_finish()):
            if rank not in finishes or finishes[rank].has_rejoined:
                yield f"Worker {rank} lost its work, though no fault struck it."
            gap = max((b - a for a, b in itertools.pairwise(self._step_times[rank])), default=0)
            if never_waits and gap > 1.2 * STEP_SECONDS + _LONGEST_STALL:
                yield f"Worker {rank} took no step for {gap:.2f} s."

    def _start(self, rank: int) -> None:
        self._by_rank[rank] = self.hosts.start(rank, lambda: self._train(rank))

    def _train(self, rank: int) -> Finish:
        schedule, process = self.schedule, self._by_rank[rank].process
        weights = process.weights = torch.nn.Parameter(torch.zeros(16))
        model, optimizer = torch.nn.ParameterList([weights]), torch.optim.SGD([weights], 0.1)
        strategy = Local(sync_every=4) if schedule.strategy == "local" else schedule.strategy
        limits = {"timeout": TIMEOUT, "patience": _PATIENCE}

        def step() -> None:
            process.sleep(STEP_SECONDS * self._chance.uniform(0.8, 1.2))
            weights.grad = torch.randn(16)
            optimizer.step()
            self._step_times[rank].append(process.monotonic())

        with looseknit.distribute(model, optimizer, strategy, **limits) as job:
            self._note_begun()
            if schedule.loop == "steps" and schedule.seed % 2:
                for _ in job.steps(schedule.steps):
                    step()
            while schedule.loop == "steps" and not schedule.seed % 2 and job.step < schedule.steps:
                step()
            if schedule.loop != "steps":
                data = _Indices(schedule.workers * schedule.steps // _EPOCHS)
                loader = job.loader(data, balance=schedule.loop == "balanced")
                for _ in job.epochs(_EPOCHS):
                    for _ in loader:
                        step()
                    if schedule.loop == "validation":
                        with job.averaged():
                            job.mean(rank)
        return Finish(weights.detach(), has_rejoined=job._group.id != rank)

    def _note_begun(self) -> None:
        self._begun += 1
        world = self.hosts.world
        for fault in self.schedule.faults if self._begun == self.schedule.workers else ():
            world.at(world.now + fault.at, lambda fault=fault: self._strike(fault))

    def _strike(self, fault: Fault) -> None:
        hosts, world = self.hosts, self.hosts.world
        hosts.note(f"FAULT: {fault}")
        if (undo := self._begin(fault)) and fault.seconds != FOR_GOOD:
            world.at(world.now + fault.seconds, lambda: hosts.note(f"OVER: {fault}"))
            world.at(world.now + fault.seconds, undo)

    def _begin(self, fault: Fault) -> Undo | None:
        hosts, network = self.hosts, self.hosts.network
        struck = [self._by_rank.get(rank) for rank in fault.ranks]
        match fault.kind:
            case "kill":
                for host in struck:
                    hosts.kill(host)
            case "freeze" if fault.seconds != FOR_GOOD:
                struck[0].process.freeze()
                return struck[0].process.thaw
            case "power off" | "freeze":
                for host in struck:
                    hosts.power_off(host)
            case "join":
                self._start(fault.ranks[0])
            case "reset":
                network.reset(share=self._chance.choice([0.3, 1.0]))
            case "delay":
                network.extra_delay = self._chance.uniform(0.02, 0.08)
                return lambda: setattr(network, "extra_delay", 0.0)
            case "outage":
                return hosts.stop_coordinator()
            case "cut pair" | "cut one way":
                return hosts.cut(*struck, both_ways=fault.kind == "cut pair")
            case "partition" | "partition one way":
                return hosts.partition(struck, both_ways=fault.kind == "partition")
        return None
