"""How every worker and link is doing, for `looseknit status` and the run's activity log.

The leader asks all members in one round, and sends them the answers with its next. It runs on the
agent's thread, and nothing in training depends on it.
"""

import base64
import json
import math
from collections import deque
from collections.abc import Mapping

import numpy as np

from looseknit.cluster.control import events
from looseknit.cluster.control.agent import Agent
from looseknit.cluster.control.membership import Membership
from looseknit.cluster.control.pulse import (
    FINISHED,
    JOINING,
    RUNNING,
    STOPPED,
    TRAINING,
    LinkReading,
    Pulse,
    Reading,
)
from looseknit.cluster.links import Links
from looseknit.cluster.meter import Meter, Sample
from looseknit.cluster.runtime import Clock

_TICKS_A_ROUND = 4
_ROWS_A_ROUND = 64  # that the leader sends, so that its link's load does not grow with the job
_REMEMBERED = 5  # rounds, over which rates are taken
_STUCK_SECONDS = 2.0


class Readings:
    def __init__(self, agent: Agent, links: Links, meter: Meter, clock: Clock) -> None:
        self._agent, self._node, self._links = agent, agent.node, links
        self._meter, self._now = meter, clock.monotonic
        self._table: Mapping[int, tuple[float, Reading]] = {}
        """By id, with the time of each. It is replaced and never changed, for other threads."""
        self._last: Mapping[int, Reading] = {}
        self._samples: dict[int, Sample] = {}
        self._steps: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED)
        self._bytes: deque[tuple[float, dict[str, int]]] = deque(maxlen=_REMEMBERED)
        self._ticks = self._rounds = 0
        agent.on_readings, agent.bulletin.pulse = self._receive, self.pulse

    def table(self) -> dict[int, Reading]:
        now = self._now()
        aged = {w: r._replace(age=round(now - then, 1)) for w, (then, r) in self._table.items()}
        return {**aged, **self._last}

    def own(self) -> Reading:
        """Any thread may ask, so its speed and its links are as of the last round."""
        last = self._table.get(self._node.id, (0, Reading()))[1]
        return last._replace(step=self._node.own.steps, age=0.0, **self._meter.reading())

    def conclude(self, readings: Mapping[int, Reading]) -> None:
        """With those of the job's end, which no message that is still on its way may replace."""
        self._last = readings

    def pulse(self) -> Pulse:
        membership, table = self._node.membership, self.table()
        standing = {**membership.lost, **dict.fromkeys(membership.candidates, JOINING)}
        standing |= dict.fromkeys(membership.members, TRAINING)
        own, rows = membership.id_of(self._node.address), {}

        if own in membership.members and not self._agent.is_online:
            standing[own] = f"{TRAINING}, without the hub"

        def news_from(worker: int) -> list[str]:
            return [membership.addresses[w] for w in {worker, membership.leader} - {own}]

        for worker in [*sorted(membership.lost), *membership.candidates, *membership.members]:
            reading, rank = table.get(worker, Reading()), membership.ranks[worker]
            if worker not in membership.members:
                spread = reading.distance if standing[worker] == events.FINISHED else None
                reading = reading._replace(speed=0.0, links=(), spread=spread, age=0.0)
            elif worker != own and any(map(self._is_silent, news_from(worker))):
                reading = reading._replace(speed=0.0, links=(), spread=None)
            else:
                reading = reading._replace(age=0.0)
            rows[rank] = rank, standing[worker], reading
        return Pulse(_state_of(membership), [rows[rank] for rank in sorted(rows)])

    def tick(self) -> None:
        """A worker that the leader does not ask still reads its own meter."""
        self._ticks += 1
        node, members = self._node, self._node.membership.members
        if self._ticks < _TICKS_A_ROUND * (1 if node.leads else 2) and self._table:
            return
        if not (self._read_own() and node.leads):
            return
        self._estimate_spread()
        self._rounds += 1
        is_due = self._rounds % math.ceil(len(members) ** 2 / _ROWS_A_ROUND) == 0
        rows = [[w, r] for w, r in self.table().items() if is_due and w in members]
        for worker in members[1:]:
            self._agent.send_readings(node.membership.addresses[worker], _encode(rows))

    def _is_silent(self, address: str) -> bool:
        is_stuck = self._agent.router.stalled_for(address) > _STUCK_SECONDS
        return is_stuck or self._node.detector.is_silent(address, self._now(), _STUCK_SECONDS)

    def _add(self, readings: Mapping[int, Reading]) -> None:
        now = self._now()
        self._table = {**self._table, **{w: (now - r.age, r) for w, r in readings.items()}}

    def _receive(self, sender: str, message: bytes) -> None:
        node, membership = self._node, self._node.membership
        if (worker := membership.id_of(sender)) not in membership.members:
            return
        plain = json.loads(message)
        if isinstance(plain, dict):
            spread = self._table.get(worker, (0, Reading()))[1].spread
            self._add({worker: Reading.decode(plain["reading"])._replace(spread=spread)})
            self._samples[worker] = np.frombuffer(base64.b64decode(plain["sample"]), np.float16)
        elif worker == membership.leader:
            self._add({w: Reading.decode(row) for w, row in plain})
            if self._read_own():
                sample = base64.b64encode(self._meter.sample.tobytes()).decode()
                answer = {"reading": self._table[node.id][1], "sample": sample}
                self._agent.send_readings(sender, _encode(answer))

    def _read_own(self) -> bool:
        """Each takes its next sample of weights now, so that all are from about one moment."""
        if not self._meter.has_started:
            return False
        now, steps, self._ticks = self._now(), self._node.own.steps, 0
        if not self._steps or self._steps[-1][1] != steps:
            self._steps.append((now, steps))
        then, before = self._steps[0]
        speed = float(f"{max(steps - before, 0) / (now - then or 1):.3g}")
        self._add({self._node.id: self.own()._replace(speed=speed, links=self._read_links(now))})
        self._meter.wants_sample = True
        return True

    def _read_links(self, now: float) -> list[LinkReading]:
        router, membership = self._agent.router, self._node.membership
        open_links = self._links.by_peer()
        self._bytes.append((now, {a: self._links.bytes_from(a) for a in open_links}))
        (then, before), (_, received), readings = self._bytes[0], self._bytes[-1], []
        for address, (rank, heard_at) in open_links.items():
            rate = max(received[address] - before.get(address, 0), 0) / (now - then or math.inf)
            idle = None if heard_at is None else round(now - heard_at, 1)
            stalled = router.stalled_for(address)
            stuck = round(stalled, 1) if stalled > _STUCK_SECONDS else 0.0
            via = membership.ranks.get(membership.id_of(router.route_to(address)))
            readings.append(LinkReading(rank, round(rate), idle, stuck, via))
        return sorted(readings, key=lambda link: link.peer)

    def _estimate_spread(self) -> None:
        """From the samples that came in the last round, and its own of the same time."""
        own, members = self._meter.sample, self._node.membership.members
        samples = {
            worker: values.astype(np.float64)
            for worker, values in self._samples.items()
            if worker in members and values.shape == own.shape and np.isfinite(values).all()
        }
        self._samples = {self._node.id: own}
        mean = np.mean(list(samples.values()), axis=0) if len(samples) > 1 and own.size else None
        table = dict(self._table)
        for worker, (then, reading) in self._table.items():
            spread = None
            if mean is not None and worker in samples:
                gap = self._meter.sample_scale * np.linalg.norm(samples[worker] - mean)
                spread = float(f"{gap:.2g}")
            table[worker] = then, reading._replace(spread=spread)
        self._table = table


def _state_of(membership: Membership) -> str:
    if membership.members:
        return RUNNING
    return FINISHED if events.FINISHED in membership.lost.values() else STOPPED


def _encode(plain: object) -> bytes:
    return json.dumps(plain, separators=(",", ":")).encode()
