"""A job and the faults that strike it, drawn from a seed."""

import math
import random
from dataclasses import dataclass

TIMEOUT = 2.0
STEP_SECONDS = 0.25
FOR_GOOD = math.inf

KINDS = ["kill", "power off", "freeze", "join", "reset", "delay", "outage"]
KINDS += ["cut pair", "cut one way", "partition", "partition one way"]


@dataclass(frozen=True)
class Fault:
    kind: str
    at: float
    """Seconds after the founders have begun."""
    seconds: float
    ranks: tuple[int, ...]

    def __str__(self) -> str:
        lasts = self.kind not in ("kill", "power off", "join", "reset")
        length = " for good" if self.seconds == FOR_GOOD else f" for {self.seconds:.2f} s"
        return f"{self.kind} {list(self.ranks) or ''}".strip() + length * lasts


@dataclass(frozen=True)
class Schedule:
    seed: int
    workers: int
    strategy: str
    loop: str
    """By "steps", by "epochs", by epochs with a "validation" each, or in "balanced" epochs."""
    steps: int
    latency: float
    rejects: bool
    faults: tuple[Fault, ...]

    @classmethod
    def drawn(cls, seed: int) -> "Schedule":
        chance = random.Random(seed)
        low, high = chance.choices([(2, 5), (6, 8), (9, 24), (25, 64)], [88, 9, 2.5, 0.5])[0]
        workers, steps = (
            chance.randint(low, high),
            chance.choice([12, 24, 48] if high < 9 else [12]),
        )
        strategy = chance.choices(["gossip", "adpsgd", "local", "sgp"], [4, 3, 2, 1])[0]
        loop = chance.choices(["steps", "epochs", "validation", "balanced"], [3, 1, 2, 1])[0]
        faults = [_fault(chance, workers, steps, i) for i in range(chance.randint(1, 4))]
        faults.sort(key=lambda fault: fault.at)
        latency, rejects = chance.choice([0.0005, 0.005, 0.03]), chance.random() < 0.15
        return cls(seed, workers, strategy, loop, steps, latency, rejects, tuple(faults))

    def __str__(self) -> str:
        about = f"{self.workers} workers, {self.strategy}, {self.steps} steps, loop: {self.loop}"
        return f"Seed {self.seed}: {about}, latency {self.latency:g} s"

    def victims(self) -> set[int]:
        """The ranks that the job may leave out."""
        pair_cuts = [f for f in self.faults if f.kind in ("cut pair", "cut one way")]
        harms = [f for f in self.faults if f.kind not in ("join", "reset", "delay", "outage")]
        # One cut between two workers is gone round, as long as there is a third.
        spared = pair_cuts if len(harms) == 1 and self.workers > 2 else []
        return {rank for fault in harms if fault not in spared for rank in fault.ranks}

    def must_finish(self) -> set[int]:
        """The founders that no fault excuses: all but the victims, if they are a majority."""
        others = set(range(self.workers)) - self.victims()
        voters = self.workers + sum(fault.kind == "join" for fault in self.faults)
        if self.strategy == "sgp":
            return set() if self.victims() else others
        return others if 2 * len(others) > voters or not self.victims() else set()


def _fault(chance: random.Random, workers: int, steps: int, index: int) -> Fault:
    kind, ranks = chance.choice(KINDS), list(range(workers))
    # Many strike as the job ends, where a mistake would give two models.
    near_end = steps * STEP_SECONDS + chance.uniform(-0.2, 0.8)
    at = near_end if chance.random() < 0.25 else chance.uniform(0, steps * STEP_SECONDS)
    seconds = (
        TIMEOUT * chance.choice([0.2, 0.7, 1.2, 2, 3.2, 5, FOR_GOOD]) * chance.uniform(0.8, 1.2)
    )
    count = {"reset": 0, "delay": 0, "outage": 0, "cut pair": 2, "cut one way": 2}.get(kind, 1)
    if kind.startswith("partition") or (kind in ("kill", "power off") and chance.random() < 0.2):
        count = chance.randint(1, workers // 2)
    chosen = chance.sample(ranks, count)
    if count and 0 not in chosen and chance.random() < 0.4:  # the leader, and the coordinator
        chosen[0] = 0
    if kind == "join":
        chosen = [workers + index]
    return Fault(kind, at, seconds, tuple(chosen))
