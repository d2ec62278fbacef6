"""`activity.jsonl`: what each worker has been doing, and who came and went.

Workers tell each other in their heartbeats, so each disk's keeper can write for them all.
"""

import time
from collections.abc import Mapping
from typing import Any

from looseknit.cluster.control.events import FINISHED, STOPPED
from looseknit.cluster.control.status import Status
from looseknit.files.remote import is_remote
from looseknit.job.run import Run
from looseknit.job.worker import Worker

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

    def write(self, statuses: Mapping[int, Status] | None = None) -> None:
        now, changes = self._group.now(), self._group.changes[self._seen :]
        self._due = now + max(self._least, (now - self._began) * _SHARE_OF_THE_RUN)
        self._seen += len(changes)
        if self._run.is_keeper():
            events = [c._asdict() for c in changes if c.event not in (FINISHED, STOPPED)]
            self._run.folder.note(*events, self._entry(statuses or self._group.statuses))

    def _entry(self, statuses: Mapping[int, Status]) -> dict[str, Any]:
        group, membership, workers = self._group, self._group.membership, {}
        group.own.meter = group.meter.reading()
        for worker, status in sorted({**statuses, group.id: group.own}.items()):
            if (
                status.meter
                and worker in membership.ranks
                and worker in (*membership.present, *group.members)
            ):
                about = {"process": membership.addresses[worker][:8], "step": status.steps}
                workers[membership.ranks[worker]] = about | status.meter
        return {"time": round(time.time(), 3), "job": self._worker.token[:8], "workers": workers}
