"""`activity.jsonl`: what each worker has been doing, and who came and went.

Workers tell each other in their heartbeats, so each disk's keeper can write for them all.
"""

import time
from typing import Any

from looseknit.cluster.membership import FINISHED, STOPPED
from looseknit.files.remote import is_remote
from looseknit.job.run import Run
from looseknit.job.worker import Worker

_LEAST_SECONDS, _LEAST_REMOTE_SECONDS = 1.0, 60.0
_SHARE_OF_THE_RUN = 0.01  # between entries, so that the file grows with the logarithm of time


class Logbook:
    def __init__(self, worker: Worker, run: Run) -> None:
        self._worker, self._roster, self._run = worker, worker.roster, run
        self._least = _LEAST_REMOTE_SECONDS if is_remote(run.folder.path) else _LEAST_SECONDS
        self._began = self._due = time.monotonic()
        self._seen = len(self._roster.changes)

    def write_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        now, changes = time.monotonic(), self._roster.changes[self._seen :]
        self._due = now + max(self._least, (now - self._began) * _SHARE_OF_THE_RUN)
        self._seen += len(changes)
        if self._run.is_keeper():
            events = [c._asdict() for c in changes if c.event not in (FINISHED, STOPPED)]
            self._run.folder.note(*events, self._entry())

    def _entry(self) -> dict[str, Any]:
        roster, workers = self._roster, {}
        roster.own.meter = roster.meter.reading()
        for worker, status in (roster.lookout.statuses | {roster.id: roster.own}).items():
            if status.meter:
                about = {"process": status.process[:8], "step": status.steps}
                workers[roster.membership.ranks[worker]] = about | status.meter
        return {"time": round(time.time(), 3), "job": self._worker.token[:8], "workers": workers}
