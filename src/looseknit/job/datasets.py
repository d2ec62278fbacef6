"""That every worker, and every start of a run, gives `job.loader` the same data."""

import itertools
from collections.abc import Iterable

from looseknit.errors import UsageError
from looseknit.job.data.fingerprint import Fingerprint, mismatches
from looseknit.job.data.loader import DEALING, Loader
from looseknit.job.run import Run
from looseknit.job.worker import Worker

Beginning = tuple[int, Fingerprint]
"""A stream's first examples, after the place of its loader among those that the script made."""

_MOST_LOADERS = 8


class Datasets:
    def __init__(self, worker: Worker, run: Run | None) -> None:
        self._worker, self._run = worker, run
        self.compared = worker.group.alone
        self.uncompared: list[Fingerprint] = []
        self._loaders = 0

    def add(self, loader: Loader, at_start: bool) -> None:
        """`at_start` is for one that the script makes wherever it resumes."""
        # Our own tasks have checksums, which hold when a release changes how they read.
        kept = at_start and (self._run.is_users_data() if self._run else not self.compared)
        shown = not self.compared and self._worker.is_founder
        self._loaders = loader.number = self._loaders + 1
        if self._loaders > _MOST_LOADERS or not (kept or shown):
            return
        fingerprint = loader.fingerprint()
        self.uncompared += [fingerprint] * shown
        if kept:
            self._require_as_before(fingerprint)

    def compare(self, workers: list[list[Fingerprint]]) -> None:
        """Each worker's `uncompared`. One may have made more loaders than another."""
        for fewer, more in itertools.pairwise(sorted(filter(None, workers), key=len)):
            for place, ours in enumerate(fewer):
                if all(mismatches(ours, theirs) for theirs in more):
                    raise UsageError(
                        "The workers have different data, so their shares would overlap or leave "
                        f"gaps. These differ: {', '.join(mismatches(ours, more[place]))}. Give "
                        "all the same data, and seed any random split alike. If each is meant to "
                        "have its own, use a plain DataLoader in place of job.loader."
                    )
        if all(workers):
            self.compared, self.uncompared = True, []

    def _require_as_before(self, fingerprint: Fingerprint) -> None:
        before, run = self._worker.setup.loaders, self._run
        if len(before) < self._loaders:
            before.append(fingerprint)
            return
        if not (run and run.was_finished):  # the rest can be dealt out in another way
            fingerprint = {name: v for name, v in fingerprint.items() if name not in DEALING}
        if listed := ", ".join(mismatches(fingerprint, before[self._loaders - 1])):
            began = run.session.out.path if run and self._worker.is_founder else "the job"
            raise UsageError(
                f"The data is not what {began} began with. These differ: {listed}. Restore the "
                "data and seed any random split, or begin a new run in another folder."
            )


def require_same_streams(beginnings: Iterable[Beginning]) -> None:
    firsts: dict[int, Fingerprint] = {}
    if any(mismatches(firsts.setdefault(loader, each), each) for loader, each in beginnings):
        raise UsageError(
            "The workers' streams begin with different examples, so job.loader would drop most of "
            "each. If the IterableDataset shares itself out by rank, give it to a plain DataLoader."
        )
