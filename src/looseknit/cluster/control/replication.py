"""Keeps one process's copy of the membership log, and of the last release, in step with others'.

Whoever hears from a process that is behind sends it what it lacks. Of two logs that have forked,
the one with precedence is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looseknit.cluster.control.barrier import Barrier
from looseknit.cluster.control.events import Join
from looseknit.cluster.control.heartbeat import Heartbeat
from looseknit.cluster.control.membership import Precedence
from looseknit.cluster.control.membership_log import Head, LogEntry, MembershipLog
from looseknit.cluster.control.quorum import Electorate


@dataclass
class _Progress:
    """Of another process: what it last said, or what it has been sent since."""

    head: Head
    precedence: Precedence
    passed: int = 0
    said: Heartbeat | None = None
    updates_sent: int = 0
    updates_heard: int = 0


class Replication:
    def __init__(self, address: str, log: MembershipLog) -> None:
        self.log, self.barrier = log, Barrier()
        self.forks = 0
        """How often it has found that it was on a side that lost."""
        self.old_electorates: tuple[Electorate, ...] = ()
        """Those of such sides, until it has joined the new one."""
        self._address = address
        self._progress: dict[str, _Progress] = {}

    @property
    def id(self) -> int:
        return self.log.membership.id_of(self._address)

    def last_from(self, address: str) -> Heartbeat | None:
        return self._progress[address].said if address in self._progress else None

    def note_progress(self, sender: str, beat: Heartbeat) -> None:
        progress = self._progress.setdefault(sender, _Progress(beat.head, beat.precedence))
        before, progress.said = progress.said, replace(beat, entries=(), release=None, arrival=None)
        progress.updates_heard += beat.is_update
        # Every heartbeat that crosses a large update lacks it, and would have it sent again.
        is_under_way = beat.updates_heard < progress.updates_sent
        if not (is_under_way and before and before.standpoint == beat.standpoint):
            progress.head, progress.precedence = beat.head, beat.precedence
            progress.passed = beat.passed

    def learn(self, beat: Heartbeat) -> None:
        """Take what is new in its log, and its release."""
        log, start = self.log, beat.head.version - len(beat.entries)
        if log.begins_with(beat.head):
            return self.barrier.accept(beat.release, log) if beat.release else None
        news = beat.entries[log.head.version - start :]
        if start <= log.head.version and log.head_after(news) == beat.head:
            self._catch_up(news, beat)
        elif not start and beat.precedence > log.membership.precedence:
            self._change_sides(log.until(0).extended(beat.entries), beat.passed)

    def extend(self, entries: Sequence[LogEntry]) -> None:
        admitted, self.log = self.log.membership.admissions, self.log.extended(entries)
        if any(isinstance(e.event, Join) and e.event.address == self._address for e in entries):
            self.old_electorates = ()
        if self.id not in admitted and (admission := self.log.membership.admissions.get(self.id)):
            self.barrier = Barrier(admission.barriers)

    def has_news_for(self, address: str) -> bool:
        return bool(self._entries_for(self._progress[address])) or self._lacks_release(address)

    def heartbeat_for(self, address: str, follows: int) -> Heartbeat:
        """With what that process lacks, which then counts as sent."""
        head, precedence = self.log.head, self.log.membership.precedence
        progress = self._progress.setdefault(address, _Progress(Head(0, ""), precedence))
        beat = Heartbeat(head, precedence, self.barrier.passed, follows, progress.updates_heard)
        if entries := self._entries_for(progress):
            beat.entries, progress.head, progress.precedence = entries, head, precedence
        if self._lacks_release(address):
            beat.release, progress.passed = self.barrier.last, self.barrier.passed
        progress.updates_sent += beat.is_update
        return beat

    def _catch_up(self, news: Sequence[LogEntry], beat: Heartbeat) -> None:
        barrier, log = self.barrier, self.log.extended(news)
        stays_member = self.id in self.log.membership.members and self.id in log.membership.members
        passed = max(barrier.passed, beat.release.number if beat.release else 0)
        if stays_member and news[-1].barriers > passed and not beat.is_from_leader:
            return  # a candidate has no release to pass on, so wait for one that has
        self.extend(news)
        if beat.release:
            barrier.accept(beat.release, log)
        start = max(log.head.version - len(news), barrier.last.head.version if barrier.last else 0)
        # It may have passed a barrier that the new leader never heard of.
        if stays_member and any(e.barriers != barrier.passed for e in log.entries[start:]):
            self._change_sides(log, beat.passed)

    def _change_sides(self, log: MembershipLog, passed: int) -> None:
        self.old_electorates += self.log.membership.electorates
        self.log, self.barrier, self.forks = log, Barrier(passed), self.forks + 1

    def _entries_for(self, progress: _Progress) -> Sequence[LogEntry]:
        if self.log.begins_with(progress.head):
            return self.log.entries[progress.head.version :]
        return self.log.entries if self.log.membership.precedence > progress.precedence else ()

    def _lacks_release(self, address: str) -> bool:
        last, worker = self.barrier.last, self.log.membership.id_of(address)
        return bool(last and worker in last.values and self._progress[address].passed < last.number)
