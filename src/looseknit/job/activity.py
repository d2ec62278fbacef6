"""`activity.jsonl`: what each worker has been doing, and who came and went.

The leader passes everyone's readings on, so each disk's keeper can write for them all.
"""

import time
import zlib
from typing import Any

from looseknit.cluster.control.events import FINISHED, STOPPED
from looseknit.files.remote import is_remote
from looseknit.job.run import Run
from looseknit.job.worker import Worker

_KEPT = ("step", "computing", "waiting", "sent", "distance", "loss")
_LEAST_SECONDS, _LEAST_REMOTE_SECONDS = 1.0, 60.0
_SHARE_OF_THE_RUN = 0.01  # between entries, so that the file grows with the logarithm of time


class ActivityLog:
    def __init__(self, worker: Worker, run: Run) -> None:
        self._worker, self._group, self._run = worker, worker.group, run
        self._least = _LEAST_REMOTE_SECONDS if is_remote(run.folder.path) else _LEAST_SECONDS
        self._began = self._due = self._group.now()
        self._seen = len(self._group.changes)

    def write_if_due(self) -> None:
        if self._group.now() >= self._due:
            self.write()

    def write(self) -> None:
        now, changes = self._group.now(), self._group.changes[self._seen :]
        self._due = now + max(self._least, (now - self._began) * _SHARE_OF_THE_RUN)
        self._seen += len(changes)
        if self._run.is_keeper():
            events = [c._asdict() for c in changes if c.event not in (FINISHED, STOPPED)]
            self._run.folder.note(*events, self._entry())

    def _entry(self) -> dict[str, Any]:
        group, membership, workers = self._group, self._group.membership, {}
        for worker, reading in sorted(
            {**group.readings.table(), group.id: group.readings.own()}.items()
        ):
            if worker in membership.ranks and worker in (*membership.present, *group.members):
                kept = {n: value for n in _KEPT if (value := getattr(reading, n)) is not None}
                process = f"{zlib.crc32(membership.addresses[worker].encode()):08x}"
                workers[membership.ranks[worker]] = {"process": process} | kept
        return {"time": round(time.time(), 3), "job": self._worker.token[:8], "workers": workers}
