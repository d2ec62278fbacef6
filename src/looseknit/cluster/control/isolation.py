"""What a process concludes about its own place: that it is cut off, or that it holds others up."""

from collections.abc import Callable

from looseknit.cluster.control.events import Lose
from looseknit.cluster.control.node import Node
from looseknit.cluster.limits import Limits

_CUT_OFF = 1.5  # timeouts. A side with a quorum has left the silent out by then


def is_isolated(node: Node, limits: Limits, now: float) -> bool:
    """Whether the job may be going on somewhere that it cannot reach."""
    detector, seconds = node.detector, _CUT_OFF * limits.timeout
    watched = [address for address in node.watched(now) if not detector.has_ended(address)]
    if node.id not in node.membership.members:
        return not any(detector.is_responsive(address, now) for address in watched)
    return any(detector.is_silent(address, now, seconds) for address in watched)


class Resignation:
    """A member that is in the way leaves by itself, so that its vote goes with it."""

    def __init__(self, node: Node, limits: Limits) -> None:
        self._node, self._limits = node, limits
        self._blocked_since: dict[int, float] = {}

    def if_due(self, is_blocked: Callable[[str], bool], now: float) -> Lose | None:
        """`is_blocked` says whether messages to an address find no route."""
        node, members = self._node, self._node.membership.members
        if node.id not in members or node.proposals:
            return None
        statuses = filter(None, map(node.statuses.get, members))
        if not node.own.waiting and any(node.id in status.awaits for status in statuses):
            return Lose(node.id, f"made no progress for {self._limits.patience:g} s", abstains=True)
        for worker in self._long_unreachable(is_blocked, now):
            reason = f"could not reach worker {node.membership.ranks[worker]}"
            return Lose(node.id, reason, abstains=True)
        return None

    def forgive(self) -> None:
        self._blocked_since = {}

    def _long_unreachable(self, is_blocked: Callable[[str], bool], now: float) -> list[int]:
        """Only those that the leader hears: any other is the leader's to leave out."""
        node, (leader, *others) = self._node, self._node.membership.members
        addresses = node.membership.addresses
        is_led = not node.leads and node.detector.is_responsive(addresses[leader], now)
        blocked = [
            w for w in others if is_led and w not in node.unheard and is_blocked(addresses[w])
        ]
        self._blocked_since = {w: self._blocked_since.get(w, now) for w in blocked}

        def allowed(worker: int) -> float:  # of two that cannot reach each other, the junior goes
            is_senior = others.index(node.id) < others.index(worker)
            return self._limits.lease * (1 + is_senior) + node.detector.grace

        return [w for w, since in self._blocked_since.items() if now - since > allowed(w)]
