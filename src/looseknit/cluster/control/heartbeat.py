"""The one message of the membership protocol: where its sender stands, and what the other lacks."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from looseknit.cluster.control.barrier import Arrival, Release
from looseknit.cluster.control.events import Event, decode_event, encode_event
from looseknit.cluster.control.membership import Precedence
from looseknit.cluster.control.membership_log import Head, LogEntry
from looseknit.cluster.control.status import Status

# On the thinnest links, heartbeats take a noticeable share. These words then cost a byte or two.
_NAMES = vars(Status())
_WORDS = ("".join(f',"{name}":' for name in _NAMES) + "false,false,null,[],null,null,[]]").encode()
_WINDOW_BITS = -13
_LONGEST = 1 << 30


@dataclass
class Heartbeat:
    head: Head
    precedence: Precedence
    passed: int
    """Barriers."""
    follows: int
    """The member that it reports to, which is itself if it leads or would."""
    updates_heard: int = 0
    """How many of the other's heartbeats have brought it entries or a release."""
    is_reply: bool = False
    is_urgent: bool = False
    statuses: Mapping[int, Status] = field(default_factory=dict)
    unheard: Sequence[int] | None = None
    """From the leader: those whom it has not heard from of late."""
    entries: Sequence[LogEntry] = ()
    """The last of its log."""
    release: Release | None = None
    arrival: Arrival | None = None
    proposals: Sequence[Event] = ()

    @property
    def is_from_leader(self) -> bool:
        return self.unheard is not None

    @property
    def is_update(self) -> bool:
        return bool(self.entries or self.release)

    @property
    def standpoint(self) -> tuple[Head, int, int]:
        """What decides which updates its sender lacks, and will take."""
        return self.head, self.passed, self.follows

    def encode(self) -> bytes:
        plain: dict[str, Any] = vars(self) | {
            "statuses": [[worker, status.encode()] for worker, status in self.statuses.items()],
            "entries": [entry.encode() for entry in self.entries],
            "release": self.release and self.release.encode(),
            "proposals": list(map(encode_event, self.proposals)),
        }
        text = json.dumps(list(plain.values()), separators=(",", ":")).encode()
        compressor = zlib.compressobj(1, wbits=_WINDOW_BITS, memLevel=4, zdict=_WORDS)
        return compressor.compress(text) + compressor.flush()

    @classmethod
    def decode(cls, data: memoryview) -> "Heartbeat":
        head, precedence, *plain, statuses, unheard, entries, release, arrival, proposals = (
            json.loads(zlib.decompressobj(_WINDOW_BITS, _WORDS).decompress(data, _LONGEST))
        )
        passed, follows, updates_heard, is_reply, is_urgent = plain
        return cls(
            *(Head(*head), tuple(precedence), passed, follows, updates_heard, is_reply, is_urgent),
            statuses={worker: Status(**fields) for worker, fields in statuses},
            unheard=unheard,
            entries=list(map(LogEntry.decode, entries)),
            release=release and Release.decode(release),
            arrival=arrival and Arrival(*arrival),
            proposals=list(map(decode_event, proposals)),
        )
