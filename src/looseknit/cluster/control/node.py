"""One process's part in the membership protocol. It has no clock, thread or socket.

Heartbeats and the time go in, and `advance` returns the heartbeats to send. Each worker reports to
the leader, which is the longest-serving member. The leader puts proposals in order, releases
barriers, and tells everyone how the others are. If it is lost, the next in line takes over.
"""

from collections.abc import Sequence
from dataclasses import replace

from looseknit.cluster.control.barrier import Arrival, Barrier
from looseknit.cluster.control.events import CUT_OFF, Admit, Confirm, Elect, Event, Join, Lose
from looseknit.cluster.control.failure_detector import FailureDetector
from looseknit.cluster.control.heartbeat import Heartbeat
from looseknit.cluster.control.leadership import Leadership
from looseknit.cluster.control.membership import NOBODY, Membership
from looseknit.cluster.control.membership_log import LogEntry, MembershipLog
from looseknit.cluster.control.replication import Replication
from looseknit.cluster.control.status import Status
from looseknit.cluster.limits import Limits

_MISSED_BEATS = 2.5  # after which the leader is in doubt


class Node:
    def __init__(
        self, address: str, rank: int, log: MembershipLog, own: Status, limits: Limits, now: float
    ) -> None:
        self.address, self.rank, self.own = address, rank, own
        self.statuses: dict[int, Status] = {}
        self.proposals: list[Event] = []
        self.replication, self.detector = Replication(address, log), FailureDetector(limits.timeout)
        self.leadership = Leadership(address, self.detector, limits)
        self.unheard: Sequence[int] = ()
        """By the leader."""
        self._limits, self._farewell = limits, ""
        self._sent_arrival: tuple[str, Arrival | None] = ("", None)
        self._follows = NOBODY
        self._due: dict[str, dict[int, Status]] = {}
        """Who is to be sent a heartbeat now, with which statuses."""
        self._replies: set[str] = set()
        self._is_urgent = False
        self.detector.expect(self.membership.present_addresses, now)

    @property
    def log(self) -> MembershipLog:
        return self.replication.log

    @property
    def barrier(self) -> Barrier:
        return self.replication.barrier

    @property
    def membership(self) -> Membership:
        return self.log.membership

    @property
    def id(self) -> int:
        return self.replication.id

    @property
    def leads(self) -> bool:
        return self.id == self.membership.leader != NOBODY

    @property
    def is_leaving(self) -> bool:
        return bool(self._farewell)

    # What this worker asks for

    def propose(self, event: Event) -> None:
        self.proposals.append(event)
        self._report()

    def join(self, reason: str) -> None:
        has_asked = any(isinstance(event, Join) for event in self.proposals)
        if not has_asked and self.id not in self.membership.candidates:
            brought = [[e.term, e.name, sorted(e.voters)] for e in self.replication.old_electorates]
            self.propose(Join(self.address, self.rank, self.id, reason, brought))

    def leave(self, farewell: str) -> None:
        self._farewell, self.proposals = farewell, []
        self._report()

    def arrive(self, arrival: Arrival) -> None:
        if arrival[:2] == (self.barrier.passed + 1, self.id):
            self.barrier.own = self.barrier.arrivals[self.address] = arrival
            self.proposals = [event for event in self.proposals if not isinstance(event, Admit)]
            self._report()

    def hurry(self) -> None:
        """Pass this worker's status on now, to those who wait."""
        self._is_urgent = True
        self._report()
        self._spread(self.id, self.own)

    # What the others say

    def receive(self, sender: str, beat: Heartbeat, now: float) -> None:
        self.replication.note_progress(sender, beat)
        # Having told a successor where it stands, it must not move on behind that one's back.
        if not self._backs_successor() or self.membership.id_of(sender) == self._follows:
            self.learn(beat, now)
        if beat.arrival:
            self.barrier.arrivals[sender] = beat.arrival
        if self.log.begins_with(beat.head):
            self._note_statuses(sender, beat, now)
            for event in beat.proposals if self.leads and not self._may_be_replaced(now) else ():
                self._append_if_allowed(event, now)
        differs = (beat.head, beat.follows) != (self.log.head, self._follows)
        if self.replication.has_news_for(sender) or (differs and not beat.is_reply):
            self._replies.add(sender)

    def learn(self, beat: Heartbeat, now: float) -> None:
        before, forks = self.membership, self.replication.forks
        self.replication.learn(beat)
        if self.replication.forks != forks:  # so it joins the other side, as a newcomer
            self.statuses, self.proposals, self._follows = {}, [], NOBODY
            self.detector.expect(self.membership.present_addresses, now)
            if not self._farewell:
                self.join(CUT_OFF)
        elif self.membership is not before:
            self._note_change(before, now)

    # What time brings

    def tick(self, now: float) -> None:
        """Once in every heartbeat's time."""
        membership = self.membership
        if self._followed(now) != self.id or not membership.members:
            return self._report()
        self.statuses = self.statuses | {self.id: replace(self.own)}
        table = {w: s for w, s in self.statuses.items() if w in membership.present}
        self.unheard = [w for w in membership.present if w != self.id and self._doubts(w, now)]
        for address in self.watched(now):
            self._due[address] = table if self.leads else {}

    def watched(self, now: float) -> set[str]:
        """The processes whose answers matter to this one."""
        membership = self.membership
        if not membership.members:
            return set()
        if not self.leads and not self._doubts(membership.leader, now):
            return {membership.addresses[membership.leader]}
        absent_voters = (voter for each in membership.electorates for voter in each.voters)
        return {*membership.present_addresses, *absent_voters} - {self.address}

    def speaks_for_job(self, now: float) -> bool:
        """The leader does, and the next in line as soon as it doubts all its seniors."""
        heard = (w for w in self.membership.members if w == self.id or not self._doubts(w, now))
        return next(heard, None) == self.id

    def is_stranded(self, now: float) -> bool:
        """Whether no member is left that could let this process in."""
        detector, membership = self.detector, self.membership
        addresses = [membership.addresses[worker] for worker in membership.members]
        silent = (detector.is_silent(address, now, self._limits.lease) for address in addresses)
        return self.id not in membership.members and all(silent)

    def advance(self, now: float) -> list[tuple[str, Heartbeat]]:
        """Call it after each input. Returns what to send, and to whom."""
        if self.id in self.membership.members and self._followed(now) == self.id:
            self._lead(now)
        self.proposals = [event for event in self.proposals if self.membership.allows(event)]
        if (follows := self._followed(now)) != self._follows:
            self._follows = follows
            self.tick(now)
        addresses = sorted((self._due.keys() | self._replies) - {self.address})
        beats = [(address, self._heartbeat_for(address)) for address in addresses]
        self._due, self._replies, self._is_urgent = {}, set(), False
        return beats

    # The leader

    def _lead(self, now: float) -> None:
        if self._may_be_replaced(now):
            return
        losses = self.leadership.losses(self.membership, now)
        if not self.leads and not self._may_take_over({loss.worker for loss in losses}, now):
            return
        for loss in losses:
            if self.id in self.membership.members:
                self._append_if_allowed(loss, now)
        if not self.leads:  # it went with its replica
            return
        if self.membership.allows(Elect()) and self.leadership.may_elect(self.membership, now):
            self._append(Elect(), now)
        if self.membership.election and self._all_have(self.membership.election):
            self._append(Confirm(), now)
        if self.barrier.release(self.log):
            self._replies.update(self.membership.addresses[w] for w in self.membership.members)
        for event in self._own_proposals():
            if self.leads:
                self._append_if_allowed(event, now)

    def _may_be_replaced(self, now: float) -> bool:
        """It was frozen or offline, and whatever it decided now might fork the log."""
        others = (each for each in self.membership.present_addresses if each != self.address)
        return any(self.detector.is_unconfirmed(address, now) for address in others)

    def _may_take_over(self, lost: set[int], now: float) -> bool:
        """When all its seniors are lost, and it has what the last leader told the others."""
        membership = self.membership

        def agrees(worker: int) -> bool:
            said = self.replication.last_from(membership.addresses[worker])
            in_step = said and said.head == self.log.head and said.follows == self.id
            return bool(said and in_step and said.passed <= self.barrier.passed)

        seniors = membership.members[: membership.members.index(self.id)]
        others = (w for w in membership.members if w != self.id and w not in lost)
        return lost.issuperset(seniors) and all(map(agrees, others))

    def _all_have(self, version: int) -> bool:
        for address in set(self.membership.present_addresses) - {self.address}:
            said = self.replication.last_from(address)
            if not said or said.head.version < version or not self.log.begins_with(said.head):
                return False
        return True

    def _append_if_allowed(self, event: Event, now: float) -> None:
        if not self.membership.allows(event):
            return
        if isinstance(event, Admit):  # the donor's state must be from before the next barrier
            has_left = self.barrier.has_arrived(event.by, self.log)
            if has_left or event.barriers != self.barrier.passed:
                return
        self._append(event, now)

    def _append(self, event: Event, now: float) -> None:
        statuses = [self.own, *(self.statuses.get(w) for w in self.membership.members)]
        epochs = [status.epochs for status in statuses if status]
        epoch = max([*epochs, *(entry.epoch for entry in self.log.entries[-1:])])
        before = self.membership
        self.replication.extend([LogEntry(event, self.barrier.passed, epoch)])
        self._replies.update(before.present_addresses, self.membership.present_addresses)
        self._note_change(before, now)

    # Every process

    def _followed(self, now: float) -> int:
        """The first member that may be alive, or a successor until that gives up its claim."""
        membership, detector = self.membership, self.detector
        if self._backs_successor():
            said = self.replication.last_from(address := membership.addresses[self._follows])
            if said and said.follows == self._follows and detector.is_responsive(address, now):
                return self._follows
        for worker in membership.members:
            if worker == self.id or detector.is_responsive(membership.addresses[worker], now):
                return worker
        return NOBODY

    def _backs_successor(self) -> bool:
        members = self.membership.members
        return self.id in members and self.id != self._follows and self._follows in members[1:]

    def _doubts(self, worker: int, now: float) -> bool:
        address, allowed = self.membership.addresses[worker], _MISSED_BEATS * self._limits.heartbeat
        return self.detector.is_silent(address, now, allowed)

    def _report(self) -> None:
        if self._follows in self.membership.members:
            self._due.setdefault(self.membership.addresses[self._follows], {})

    def _spread(self, worker: int, status: Status) -> None:
        is_for_all = worker == self.id and bool(status.call)  # the leader often calls alone
        for other in self.membership.present if self.leads else ():
            is_waiting = other in self.statuses and self.statuses[other].waiting
            if other != worker and (is_waiting or is_for_all):
                self._due.setdefault(self.membership.addresses[other], {})[worker] = status

    def _note_change(self, before: Membership, now: float) -> None:
        addresses = self.membership.addresses
        self.detector.expect((addresses[w] for w in addresses.keys() - before.addresses), now)
        if self.membership.election:
            self._report()

    def _note_statuses(self, sender: str, beat: Heartbeat, now: float) -> None:
        membership, worker = self.membership, self.membership.id_of(sender)
        self.statuses = self.statuses | dict(beat.statuses)
        if beat.unheard is not None and worker == membership.leader:
            self.unheard, heard = beat.unheard, set(membership.present) - set(beat.unheard)
            self.detector.hear_through(sender, (membership.addresses[w] for w in heard), now)
        if beat.is_urgent and self.leads and worker in beat.statuses:
            self._spread(worker, beat.statuses[worker])
            if beat.statuses[worker].waiting:
                self._due[sender] = {
                    w: s for w in membership.present if (s := self.statuses.get(w))
                }

    def _own_proposals(self) -> list[Event]:
        return [Lose(self.id, self._farewell, abstains=True)] if self._farewell else self.proposals

    def _heartbeat_for(self, address: str) -> Heartbeat:
        beat = self.replication.heartbeat_for(address, self._follows)
        beat.is_reply, beat.is_urgent = address not in self._due, self._is_urgent
        beat.statuses = self._due.get(address, {}) | {self.id: self.own}
        beat.unheard = self.unheard if self.leads else None
        if self.membership.addresses.get(self._follows) == address:
            beat.proposals = self._own_proposals()
            if self._sent_arrival != (address, self.barrier.own):
                beat.arrival, self._sent_arrival = self.barrier.own, (address, self.barrier.own)
        return beat
