"""What a leader decides by itself: who is lost, and who votes."""

import math

from looseknit.cluster.control.events import DIED, Lose
from looseknit.cluster.control.failure_detector import FailureDetector
from looseknit.cluster.control.membership import Membership
from looseknit.cluster.control.quorum import Electorate
from looseknit.cluster.limits import Limits


class Leadership:
    def __init__(self, address: str, detector: FailureDetector, limits: Limits) -> None:
        self.ties: dict[str, frozenset[str]] = {}
        self.open_tie: tuple[str, frozenset[str]] | None = None
        """An electorate's name and this side's half of it, to take to the coordinator."""
        self._address, self._detector, self._limits = address, detector, limits
        self._quorum_since = math.inf

    def losses(self, membership: Membership, now: float) -> list[Lose]:
        """A side with a quorum leaves the silent out after the timeout, and any other later."""
        detector, limits = self._detector, self._limits
        others = {
            w: a for w in membership.present if (a := membership.addresses[w]) != self._address
        }
        dead = [w for w, address in others.items() if detector.has_ended(address)]
        losses = [Lose(w, DIED, abstains=detector.ended_in_touch(others[w])) for w in dead]
        for loss in losses:
            membership = membership.after(loss)
        silent = [
            w
            for w, a in others.items()
            if w not in dead and detector.is_silent(a, now, limits.timeout)
        ]
        if not self.reaches_quorum(membership, now, break_ties=bool(silent)):
            self._quorum_since = math.inf
        elif self._quorum_since == math.inf:
            self._quorum_since = now
        # When a network comes back, its workers do not all answer in the same instant.
        is_settled = now - self._quorum_since >= 2 * limits.heartbeat + detector.grace
        seconds = limits.timeout if is_settled else limits.lease
        if any(detector.is_silent(others[worker], now, seconds) for worker in silent):
            reason = f"was silent for {seconds + detector.grace:g} s"
            losses += [Lose(worker, reason) for worker in silent]
        return losses

    def may_elect(self, membership: Membership, now: float) -> bool:
        all_answer = len(self.responsive(membership, now)) == len(membership.present)
        return all_answer and self.reaches_quorum(membership, now, break_ties=True)

    def reaches_quorum(self, membership: Membership, now: float, break_ties: bool) -> bool:
        side = self.responsive(membership, now)
        lacking = [e for e in membership.electorates if not e.has_quorum(side, self.ties)]
        self.open_tie = None
        if break_ties and lacking and all(self._is_open(e, side) for e in lacking):
            self.open_tie = lacking[0].name, lacking[0].voters & side
        return not lacking

    def responsive(self, membership: Membership, now: float) -> set[str]:
        answers = self._detector.is_responsive
        return {a for a in membership.present_addresses if a == self._address or answers(a, now)}

    def _is_open(self, electorate: Electorate, side: set[str]) -> bool:
        return electorate.is_tied(side) and electorate.name not in self.ties
