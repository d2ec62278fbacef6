"""The run folder of a trainer that was given none.

The same command goes on with a run that it left unfinished, as a requeued job needs. Anything else
trains in a new folder, as the libraries would train anew, and no earlier run is touched.
"""

import contextlib
import itertools
import logging
import os
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from looseknit.files.paths import explained, locate
from looseknit.runs.folder import RunFolder

log = logging.getLogger(__name__)

RUNS = "_looseknit"  # Transformers uploads no name that begins with an underscore
_NAME = re.compile(r"(\d+)-([0-9a-f]{8})")
_trainings = itertools.count()


class _EarlierRun(NamedTuple):
    number: int
    command: str
    finished: bool
    saved: bool

    @property
    def name(self) -> str:
        return f"{self.number}-{self.command}"


def choose_run(root: str, recipe: str, gather: Callable[[Any], list[Any]], warns: bool) -> Path:
    """The same name on every worker, whatever each one's disk holds."""
    runs = locate(root) / RUNS
    said = gather([_command(recipe), _runs_in(runs)])
    command, found = said[0][0], sorted(_EarlierRun(*run) for _, disk in said for run in disk)
    finished = {run.name for run in found if run.finished}
    ours = [run for run in found if run.command == command]
    if ours and ours[-1].name not in finished:
        return runs / ours[-1].name
    new = runs / f"{found[-1].number + 1 if found else 0}-{command}"
    if warns and found and (last := found[-1]).saved and last.name not in finished:
        log.warning(
            "%s is unfinished, but its script, arguments or settings differ. To go on with it, "
            "give it as `run`. A new run begins in %s.",
            *(runs / last.name, new),
        )
    elif warns and ours:
        log.warning("%s has finished, so a new run begins in %s.", runs / ours[-1].name, new)
    return new


def _command(recipe: str) -> str:
    """A checksum of all that says which training this is."""
    script = b""
    with contextlib.suppress(OSError):  # a notebook has none
        script = Path(sys.argv[0]).read_bytes()
    facts = [sys.argv[1:], os.environ.get("SLURM_ARRAY_TASK_ID"), next(_trainings)]
    return f"{zlib.crc32(script + ascii([facts, re.sub(r'0x[0-9a-f]+', '', recipe)]).encode()):08x}"


def _runs_in(runs: Path) -> list[_EarlierRun]:
    with explained(runs, "read"):
        folders = map(RunFolder, runs.iterdir() if runs.is_dir() else ())
        return [
            _EarlierRun(int(name[1]), name[2], folder.is_finished(), bool(folder.saved()))
            for folder in folders
            if (name := _NAME.fullmatch(folder.path.name))
        ]
