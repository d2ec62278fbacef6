"""One end of one link: its references, and the swaps that are under way."""

import math
from collections import deque

import torch

from looseknit.cluster.transport.message import Message
from looseknit.strategies.gossip.codec import NOTHING, Format
from looseknit.strategies.gossip.formats import FINEST, MOST_BITS, Formats
from looseknit.strategies.gossip.offer import Offer, Terms
from looseknit.strategies.gossip.pacing import Allowance, Timer
from looseknit.strategies.gossip.stacks import Part
from looseknit.strategies.gossip.workspace import Workspace
from looseknit.strategies.mailbox import Mailbox
from looseknit.strategies.neighbourhood import Opening

_CATCHING_UP = 16  # swaps of each part in which a newcomer follows a neighbour without moving it
_JITTER_SECONDS = 0.03  # a busy host alone can delay a message by this much
_MOST_DEBT = 64  # steps


class Edge:
    """Both ends offer the parts in the same order, round and round, so offers meet their match.

    An offer changes nothing until then, and its part is not offered again before.
    """

    def __init__(self, opening: Opening, workspace: Workspace, timer: Timer) -> None:
        self.mailbox = Mailbox(opening.link)
        self._workspace, self._timer, self._parts = workspace, timer, workspace.parts
        self._references = workspace.references(zero=not opening.founding)
        self._longest = max(self._parts, key=lambda part: part.length)
        self._senior = opening.senior
        self._opening_swaps = 0 if opening.founding else len(self._parts)
        following_swaps = _CATCHING_UP * len(self._parts) if opening.with_newcomer else 0
        self._first_mutual_swap = self._opening_swaps + following_swaps
        self._offers: deque[tuple[Offer, Message]] = deque()
        self._landed = 0
        self.allowance = Allowance(workspace.length, MOST_BITS)
        self._formats = Formats(self._parts)
        self._their_period = 0.0
        self._steps_in_hand = 0.0
        """Each step adds one, and each offer takes as many as it is meant to last for."""

    def land_matched(self) -> None:
        """An offer that a GPU is still coding is left for later."""
        while self._offers and _is_coded(self._offers[0][1]) and self.mailbox.has_mail():
            self._land()

    def answer(self, share: float) -> None:
        """Match the offers that are waiting."""
        while not self._offers and self.mailbox.has_mail():
            self._offer(share)
            self.land_matched()

    def begin(self, share: float) -> None:
        """Make the offers that are due after one more step."""
        self._steps_in_hand = min(max(self._steps_in_hand + 1, -_MOST_DEBT), 1)
        while self._steps_in_hand > 1e-6 and len(self._offers) < len(self._parts):
            self._offer(share)

    def settle(self) -> None:
        """After a flush. Both ends land what is matched, and withdraw the rest."""
        while self._offers and self.mailbox.has_mail():
            self._land()
        self._offers.clear()
        while self.mailbox.take() is not None:
            pass

    def _offer(self, share: float) -> None:
        swap, seconds = self._landed + len(self._offers), self._timer.step_seconds
        part, bits = self._parts[swap % len(self._parts)], self.allowance.bits
        formats = self._formats_for(swap, bits * self._period())
        code = self._workspace.encode(part, self._references[part], formats)
        arrivals, period = self.mailbox.link.arrivals, self._own_period() * seconds
        offer = Offer(Terms(share, period, arrivals.delay, arrivals.rate), formats, code)
        with self._workspace.coding_stream():
            message = offer.message()
        self.mailbox.link.send(message)
        self._offers.append((offer, message))
        crossing = 8 * len(message.body) / (bits * self._workspace.length)
        self._steps_in_hand -= max(self._turn(part), crossing)

    def _formats_for(self, swap: int, bits: float) -> list[Format]:
        if swap >= self._opening_swaps:
            return self._formats.choose(self._parts[swap % len(self._parts)], bits)
        # Any vector near both ends' weights will do for a first reference, so they take turns.
        return [FINEST if swap % 2 != self._senior else NOTHING]

    def _land(self) -> None:
        (ours, sent), message = self._offers.popleft(), self.mailbox.take()
        assert message is not None
        part, device = self._parts[self._landed % len(self._parts)], self._workspace.device
        theirs = Offer.read(message, device)
        if sent.filled is not None:
            torch.cuda.current_stream(device).wait_event(sent.filled)
        moves = self._landed >= (self._first_mutual_swap if self._senior else self._opening_swaps)
        share = min(ours.terms.share, theirs.terms.share) if moves else 0.0
        pull = 1.0 if self._landed < self._opening_swaps else 0.5
        self._workspace.land(part, self._references[part], ours, theirs, share, pull)
        self._landed += 1
        self._adapt(theirs.terms, part)

    def _adapt(self, theirs: Terms, part: Part) -> None:
        self._their_period, seconds = theirs.period, self._timer.step_seconds
        delay, rate, arrivals = theirs.delay, theirs.rate, self.mailbox.link.arrivals
        if self.allowance.is_starting and arrivals.delay > delay:
            # Their report is as late as the message that brought it, and most links are symmetric.
            delay, rate = arrivals.delay, min(rate, arrivals.rate)
        in_time = max(seconds * max(self._turn(self._longest), 1), _JITTER_SECONDS)
        delivered = 8 * rate * seconds / self._workspace.length if seconds else math.inf
        self.allowance.update(delay / in_time, delivered, self._turn(part), len(self._offers))

    def _turn(self, part: Part) -> float:
        """The steps for which an offer of that part has the link."""
        return self._period() * part.length / self._workspace.length

    def _own_period(self) -> float:
        return self._formats.period(self.allowance.bits, self._timer.period)

    def _period(self) -> float:
        """The link goes at the pace of its slower end."""
        seconds = self._timer.step_seconds
        return max(self._own_period(), self._their_period / seconds if seconds else 0)


def _is_coded(message: Message) -> bool:
    return message.filled is None or message.filled.query()
