"""Runs the membership protocol and the router, on the one thread that has the clock and sockets."""

import logging
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from looseknit.cluster.control.barrier import Release
from looseknit.cluster.control.bulletin import Bulletin
from looseknit.cluster.control.events import Event
from looseknit.cluster.control.heartbeat import Heartbeat
from looseknit.cluster.control.isolation import Resignation, is_isolated
from looseknit.cluster.control.membership_log import MembershipLog
from looseknit.cluster.control.node import Node
from looseknit.cluster.control.pauses import Pauses
from looseknit.cluster.control.ticket_counter import Ticket, TicketCounter
from looseknit.cluster.limits import Limits
from looseknit.cluster.runtime import Runtime
from looseknit.cluster.transport.channel import Lane
from looseknit.cluster.transport.router import Router
from looseknit.cluster.transport.stream import Allocate, Bytes
from looseknit.cluster.transport.transport import Transport

log = logging.getLogger(__name__)

_HEARTBEATS, _TICKETS, _READINGS = range(3)
"""Keys that no link has."""
_LONGEST_PERIOD = 1.25  # any longer might pass for a freeze
_ISOLATED = (
    "Worker %d cannot reach enough of the others to carry the job on. It trains with those that it "
    "reaches, and will take the others' state if they come back."
)


class Known(NamedTuple):
    """What the agent knew at one moment, for other threads to read."""

    log: MembershipLog
    forks: int = 0
    release: Release | None = None
    passed: int = 0
    proposals: tuple[Event, ...] = ()
    requests: int = 0
    """The number of the last that it had served."""
    is_stranded: bool = False
    refusal: str = ""


class Agent:
    """But for `ask`, `notify`, `is_online` and `has_told_all`, it is for its own thread alone."""

    def __init__(
        self,
        node: Node,
        transport: Transport,
        bulletin: Bulletin,
        runtime: Runtime,
        limits: Limits,
        allocate: Allocate,
    ) -> None:
        self.node, self.bulletin, self.pauses = node, bulletin, Pauses(limits, runtime.monotonic())
        self.router = Router(transport, runtime, self, allocate, limits.heartbeat)
        self.known = Known(node.log)
        self.news = 0
        """Rises whenever something happens that another thread may be waiting for."""
        self.tickets: deque[Ticket] = deque()
        self.on_link_message: Callable[[str, int, Bytes], None] = lambda *_: None
        self.on_readings: Callable[[str, bytes], None] = lambda *_: None
        self.on_change: Callable[[Known, Known], None] = lambda *_: None
        self.on_tick: Callable[[], None] = lambda: None
        self._transport, self._runtime, self._limits = transport, runtime, limits
        self._counter, self._has_led, self._is_isolated = TicketCounter(), False, False
        self._resignation = Resignation(node, limits)
        self._requests, self._stopped, self._online_at = 0, False, runtime.monotonic()

    def ask(self, request: Callable[[], object], number: int) -> None:
        """From another thread: have the agent do something."""

        def run() -> None:
            self._now()
            request()
            self._requests = number
            self._advance()

        self._runtime.call(run)

    def start(self) -> None:
        self._transport.start(self.router)
        self._tick()

    def stop(self) -> None:
        self._stopped = True
        self._transport.close()

    @property
    def is_online(self) -> bool:
        return self._transport.is_online

    def has_told_all(self) -> bool:
        """Whether every process that answers has all that this one had to say."""
        router, present = self.router, self.node.membership.present_addresses
        peers = (router.peers.get(address) for address in present if not router.is_stalled(address))
        return all(peer.channel.outgoing[Lane.CONTROL].is_empty for peer in peers if peer)

    def request_ticket(self, epoch: int, least: int) -> None:
        membership, request = self.node.membership, Ticket(False, epoch, least)
        if self.node.leads:
            self.tickets.append(self._counter.answer(request, self.node.statuses.values()))
            self.notify()
        elif leader := membership.addresses.get(membership.leader):
            self.router.send(leader, Lane.CONTROL, _TICKETS, memoryview(request.encode()))

    def round_trip_to_leader(self) -> float:
        membership = self.node.membership
        peer = self.router.peers.get(membership.addresses.get(membership.leader, ""))
        return peer.channel.window.usual_round_trip if peer else 0.0

    def send_readings(self, address: str, message: bytes) -> None:
        if not self._is_blocked(address):
            self.router.send(address, Lane.CONTROL, _READINGS, memoryview(message))

    def notify(self) -> None:
        self.news += 1
        self._runtime.notify()

    # What the router reports

    def on_message(self, sender: str, key: int, message: Bytes) -> None:
        if key == _HEARTBEATS:
            self.node.receive(sender, Heartbeat.decode(message.data), self._now())
            return self._advance()
        if key == _READINGS:
            return self.on_readings(sender, message.tobytes())
        if key != _TICKETS:
            self.on_link_message(sender, key, message)
        elif (ticket := Ticket.decode(message.data)).is_answer:
            self.tickets.append(ticket)
        elif self.node.leads:
            answer = self._counter.answer(ticket, self.node.statuses.values())
            self.router.send(sender, Lane.CONTROL, _TICKETS, memoryview(answer.encode()))
        self.notify()

    def on_answer(self, address: str, asked_at: float) -> None:
        self.node.detector.hear(address, asked_at, self._runtime.monotonic())
        if self.node.is_leaving:
            self.notify()

    def on_end(self, address: str) -> None:
        self.node.detector.note_end(address, self._now())
        self._advance()

    # Time

    def _now(self) -> float:
        now = self._runtime.monotonic()
        if self.pauses.note(now, self.node.statuses):
            self.node.detector.note_own_absence(self.node.membership.present_addresses, now)
        return now

    def _tick(self) -> None:
        if self._stopped:
            return
        # On a link that is full, heartbeats would take a tenth of what it can carry.
        period = min(2 * self.node.detector.lag, self._limits.timeout / 8, _LONGEST_PERIOD)
        self._runtime.call(self._tick, max(period, self._limits.heartbeat))
        node, now = self.node, self._now()
        watched, peers = node.watched(now), self.router.peers
        trips = (peers[address].channel.window.round_trip for address in watched & peers.keys())
        node.detector.lag = max(trips, default=0.0)
        self.on_tick()
        if self._is_briefly_offline(now):
            node.detector.note_own_absence(node.membership.present_addresses, now)
            self._resignation.forgive()
        elif resignation := self._resignation.if_due(self._is_blocked, now):
            node.propose(resignation)
        was_isolated, self._is_isolated = self._is_isolated, is_isolated(node, self._limits, now)
        if self._is_isolated and not was_isolated and node.id in node.membership.members:
            log.warning(_ISOLATED, node.rank)
        node.tick(now)
        self._advance()
        self.router.tick(watched, node.membership.present_addresses)

    def _advance(self) -> None:
        if self._stopped:
            return
        node, led, now = self.node, self.node.leads, self._runtime.monotonic()
        for address, beat in node.advance(now):
            if beat.is_update or beat.arrival or not self._is_blocked(address):
                self.router.send(address, Lane.CONTROL, _HEARTBEATS, memoryview(beat.encode()))
        barrier, before = node.barrier, self.known
        self.known = Known(
            *(node.log, node.replication.forks, barrier.last, barrier.passed),
            *(tuple(node.proposals), self._requests, node.is_stranded(now)),
            refusal=self._transport.refusal,
        )
        if before.log is not node.log:
            self._has_led = led or node.leads
            self.on_change(before, self.known)
        self.bulletin.serve(node, self._has_led or node.leads, self._is_isolated, self._advance)
        self.notify()

    def _is_briefly_offline(self, now: float) -> bool:
        """If the hub is down, nobody is to be left out for it. If not, the others will act."""
        if self._transport.is_online:
            self._online_at = now
        return 0 < now - self._online_at < self._limits.lease

    def _is_blocked(self, address: str) -> bool:
        return self.router.is_stalled(address) and not self.router.peers[address].channel.is_empty
