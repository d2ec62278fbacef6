"""What a job keeps in the store: a log of events, each worker's status, and its meetings."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import torch.distributed as dist

from looseknit.cluster.membership import Event
from looseknit.cluster.reports import DEATHS_KEY, Death

_EVENTS = {kind.__name__: kind for kind in get_args(Event)}
_NOTHING = "\n"  # reading a key that is not there would block


@dataclass
class Status:
    """What each worker keeps telling the others."""

    process: str = ""
    life: int = -1
    """How often the launcher had restarted this rank."""
    beat: int = 0
    lag: float = 0.0
    """Seconds that the store has lately taken to answer it, if they are many."""
    work: int = 0
    """Rises with every sign that the loop is running."""
    steps: int = 0
    rounds: int = 0
    progress: float = 0.0
    norm: float = 0.0
    """The usual one of its weights."""
    meeting: int = 0
    failed: int = 0
    """The meeting that it went to when a collective last failed on it."""
    ready: bool = False
    """Of a candidate: it waits for a member's state."""
    place: Sequence[int] = ()
    saves: int = 0
    """How many `Save` events it has served."""
    saved: Sequence[int] = ()
    """The last checkpoint that it wrote."""
    meter: dict[str, float] = field(default_factory=dict)


class Reading(NamedTuple):
    """As they stood at one moment."""

    event: Event | None
    statuses: dict[int, Status]
    deaths: list[Death]


class Ledger:
    """Every method may block, so one thread has it to itself."""

    def __init__(self, store: dist.Store, job: int) -> None:
        self._store, self._job = store, job
        self._known: set[str] = set()

    def founders(self, size: int) -> int:
        """How many the job began with, as the first to come said."""
        return int(self._store.compare_set(f"{self._job}/founders", "", str(size)))

    def claim(self, worker: int, status: Status) -> bool:
        """Whether this process is the first to be that founder."""
        key = self._ensured(f"{self._job}/status/{worker}")
        holder = self._store.compare_set(key, _NOTHING, _in_brief(status))
        return bool(json.loads(holder)["process"] == status.process)

    def publish(self, worker: int, status: Status) -> None:
        self._store.set(f"{self._job}/status/{worker}", _in_brief(status))

    def read(self, version: int, workers: Sequence[int]) -> Reading:
        """With the event that follows `version`, if there is one yet."""
        keys = [f"{self._job}/status/{worker}" for worker in workers]
        keys = [DEATHS_KEY, f"{self._job}/event/{version}", *keys]
        deaths, event, *statuses = self._store.multi_get([self._ensured(key) for key in keys])
        return Reading(
            _parse_event(event) if event.strip() else None,
            {
                worker: Status(**json.loads(text.strip() or "{}"))
                for worker, text in zip(workers, statuses, strict=True)
            },
            [Death(*json.loads(line)) for line in deaths.splitlines() if line],
        )

    def append(self, version: int, event: Event) -> Event:
        """Returns the event that follows `version`: this one, unless another came first."""
        key = self._ensured(f"{self._job}/event/{version}")
        text = json.dumps([type(event).__name__, vars(event)])
        return _parse_event(self._store.compare_set(key, _NOTHING, text))

    def bring(self, meeting: int, worker: int, value: str) -> None:
        # No member is more than one meeting ahead of another, so two slots are enough.
        self._store.set(f"{self._job}/value/{meeting % 2}/{worker}", f"[{meeting}, {value}]")
        self._store.delete_key(f"{self._job}/met/{meeting - 2}")

    def decide(
        self, meeting: int, version: int, members: Sequence[int]
    ) -> tuple[int, dict[int, Any]] | None:
        """The version and the members' values, as the first to call saw them. None if too late."""
        proposal = json.dumps([version, members])
        decided = self._store.compare_set(f"{self._job}/met/{meeting}", "", proposal)
        version, members = json.loads(decided)
        keys = [f"{self._job}/value/{meeting % 2}/{worker}" for worker in members]
        brought = [json.loads(text) for text in self._store.multi_get(keys)]
        if any(number != meeting for number, _ in brought):
            return None
        return version, {worker: value for worker, (_, value) in zip(members, brought, strict=True)}

    def _ensured(self, key: str) -> str:
        if key not in self._known:
            self._store.compare_set(key, "", _NOTHING)
            self._known.add(key)
        return key


def _in_brief(status: Status) -> str:
    """Every worker reads every status at every look, all through the coordinator's link."""
    blank = vars(Status())
    said = {name: value for name, value in vars(status).items() if value != blank[name]}
    return json.dumps(said, separators=(",", ":"))


def _parse_event(text: bytes) -> Event:
    kind, fields = json.loads(text)
    return _EVENTS[kind](**fields)
