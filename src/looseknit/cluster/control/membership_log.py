"""The events of a job in their one order. Each entry's digest covers all that came before it.

Only the leader appends. Each side of a partition gets a leader, and then the log forks.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from looseknit.cluster.control.events import Event, decode_event, encode_event
from looseknit.cluster.control.membership import Membership


class Head(NamedTuple):
    """Names a log, or the beginning of one."""

    version: int
    digest: str


class LogEntry(NamedTuple):
    event: Event
    barriers: int
    """How many had been released."""
    epoch: int
    """The first whose data had not been shared out."""

    def encode(self) -> list[Any]:
        return [encode_event(self.event), self.barriers, self.epoch]

    @classmethod
    def decode(cls, plain: Sequence[Any]) -> "LogEntry":
        return cls(decode_event(plain[0]), plain[1], plain[2])


@dataclass(frozen=True)
class MembershipLog:
    founding: Membership
    membership: Membership
    entries: tuple[LogEntry, ...] = ()
    digests: tuple[str, ...] = ("",)
    """By version."""

    @classmethod
    def founded_by(cls, addresses: Sequence[str], replica_size: int = 1) -> "MembershipLog":
        founding = Membership.founded_by(addresses, replica_size)
        return cls(founding, founding)

    @property
    def head(self) -> Head:
        return Head(len(self.entries), self.digests[-1])

    def begins_with(self, head: Head) -> bool:
        return head.version < len(self.digests) and self.digests[head.version] == head.digest

    def head_after(self, entries: Sequence[LogEntry]) -> Head:
        digest = functools.reduce(_chained, entries, self.digests[-1])
        return Head(len(self.entries) + len(entries), digest)

    def extended(self, entries: Iterable[LogEntry]) -> "MembershipLog":
        added = tuple(entries)
        membership = functools.reduce(Membership.after, (e.event for e in added), self.membership)
        digests = (*self.digests[:-1], *accumulate(added, _chained, initial=self.digests[-1]))
        return MembershipLog(self.founding, membership, self.entries + added, digests)

    def until(self, version: int) -> "MembershipLog":
        if version == len(self.entries):
            return self
        return MembershipLog(self.founding, self.founding).extended(self.entries[:version])

    def members_in_epoch(self, epoch: int) -> tuple[int, ...]:
        """The same on every worker, however late it comes to that epoch."""
        later = (version for version, entry in enumerate(self.entries) if entry.epoch > epoch)
        version = next(later, len(self.entries))
        return next(v for v in reversed(self.membership.views) if v.version <= version).workers


def _chained(digest: str, entry: LogEntry) -> str:
    return hashlib.sha256((digest + json.dumps(entry.encode())).encode()).hexdigest()[:12]
