"""`support.workers`, told what a launcher with --replica-size would tell them."""

import json
import os
import tempfile

from looseknit.cluster.reports import LAUNCHER_VARIABLE, Briefing
from support.workers import Team


def run_replicas(replicas, size, function, *args):
    with tempfile.TemporaryDirectory() as folder, Team(replicas * size) as team:
        workers = team.start_all(_briefed, team.size, size, folder, function, args)
        return [worker.result() for worker in workers]


def _briefed(rank, workers, size, folder, function, args):
    briefing = Briefing(os.getppid(), workers, 0, None, 0, size, f"{folder}/{rank // size}")
    os.environ[LAUNCHER_VARIABLE] = json.dumps(briefing)
    return function(rank, *args)
