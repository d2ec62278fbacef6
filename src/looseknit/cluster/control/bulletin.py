"""All that a running job says to its coordinator. Nobody waits for any of it."""

import json
import zlib
from collections.abc import Callable

from looseknit.cluster.control.coordinator import Coordinator, CoordinatorError
from looseknit.cluster.control.heartbeat import Heartbeat
from looseknit.cluster.control.membership import NOBODY
from looseknit.cluster.control.membership_log import LogEntry, MembershipLog
from looseknit.cluster.control.node import Node
from looseknit.cluster.control.pulse import PULSE_KEY, PULSE_SECONDS, STARTING, Pulse
from looseknit.cluster.runtime import Runtime

Apply = Callable[[], None]


def _nothing() -> None:
    pass


class Bulletin:
    """Its methods run on the agent's thread, and one call at a time goes on in the background."""

    def __init__(self, coordinator: Coordinator, runtime: Runtime, log: MembershipLog) -> None:
        self.is_busy = False
        self.pulse: Callable[[], Pulse] = lambda: Pulse(STARTING)
        self._coordinator, self._runtime, self._first = coordinator, runtime, log
        # A job may outlive its coordinator, and must not write into the next job's keys.
        self._job = f"{zlib.crc32(' '.join(log.founding.present_addresses).encode()):08x}"
        self._published = log.membership.views[-1]
        self._called_at = self._failed_at = -float("inf")

    def read(self) -> MembershipLog:
        """As a leader last published it. This one blocks."""
        entries = json.loads(self._coordinator.read(f"{self._job}/log") or "[]")
        return (
            self._first.until(0).extended(map(LogEntry.decode, entries)) if entries else self._first
        )

    def serve(self, node: Node, has_led: bool, is_isolated: bool, then: Apply) -> None:
        """Begin the call that is most needed, if any is."""
        now, log, tie = self._runtime.monotonic(), node.log, node.leadership.open_tie
        if self.is_busy or now - self._failed_at < PULSE_SECONDS / 4:
            return
        is_news = self._published != log.membership.views[-1]
        if tie:
            self._begin(lambda: self._break_tie(node, *tie), then)
        elif has_led and log.membership.has_quorum and is_news:
            self._begin(lambda: self._publish(log), then)
        elif now - self._called_at >= PULSE_SECONDS and (node.speaks_for_job(now) or is_isolated):
            self._called_at = now
            self._begin(lambda: self._call_in(node, is_isolated), then)

    def _break_tie(self, node: Node, name: str, half: frozenset[str]) -> Apply:
        winners = self._coordinator.claim(f"{self._job}/tie/{name}", " ".join(sorted(half)))
        return lambda: node.leadership.ties.update({name: frozenset(winners.split())})

    def _publish(self, log: MembershipLog) -> Apply:
        if not log.membership.members:
            self._coordinator.put(PULSE_KEY, self.pulse().encode())
        self._coordinator.put(f"{self._job}/log", json.dumps([e.encode() for e in log.entries]))
        self._published = log.membership.views[-1]
        return _nothing

    def _call_in(self, node: Node, is_isolated: bool) -> Apply:
        """Shows that the job lives. An isolated side also learns where it has gone."""
        log = self.read() if is_isolated else node.log
        beat = Heartbeat(log.head, log.membership.precedence, 0, NOBODY, entries=log.entries)
        has_forked = not log.begins_with(node.log.head)
        is_out = log.membership.id_of(node.address) not in log.membership.present
        is_later = log.membership.precedence[0] > node.membership.precedence[0]
        # A member would need its barriers too.
        if is_isolated and is_out and (is_later or not has_forked):
            return lambda: node.learn(beat, self._runtime.monotonic())
        if not is_out:
            self._coordinator.put(PULSE_KEY, self.pulse().encode())
        return _nothing

    def _begin(self, call: Callable[[], Apply], then: Apply) -> None:
        def end(apply: Apply) -> None:
            self.is_busy = False
            apply()
            then()

        def run() -> None:
            apply: Apply = _nothing
            try:
                apply = call()
            except CoordinatorError:
                self._failed_at = self._runtime.monotonic()
            finally:
                self._runtime.call(lambda: end(apply))

        self.is_busy = True
        self._runtime.spawn(run)
