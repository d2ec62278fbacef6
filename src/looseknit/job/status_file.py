"""The job's status in its run folder, from a thread that goes on while the loop is stuck."""

import contextlib
import json
import threading
from collections.abc import Iterator

from looseknit.cluster.control.pulse import PULSE_SECONDS
from looseknit.cluster.group import Group
from looseknit.errors import UsageError
from looseknit.files.paths import replacing
from looseknit.files.remote import is_remote
from looseknit.job.run import Run
from looseknit.redaction import without_secrets

_REMOTE_SECONDS = 60.0


@contextlib.contextmanager
def showing_status(group: Group, run: Run) -> Iterator[None]:
    """The file is there only for the length of the block, unless the job is killed."""
    path, writing, is_over, has_written = run.folder.status, threading.Lock(), False, False

    def write() -> None:
        nonlocal has_written
        while True:
            group.runtime.sleep(_REMOTE_SECONDS if is_remote(path) else PULSE_SECONDS)
            with writing, contextlib.suppress(UsageError, OSError):
                if is_over:
                    return
                if has_written := run.is_first_here():
                    status = without_secrets(group.readings.pulse().describe())
                    with replacing(path) as draft:
                        draft.write_text(json.dumps(status), encoding="utf-8")

    group.runtime.spawn(write)
    try:
        yield
    finally:
        with writing, contextlib.suppress(OSError):
            is_over = True
            if has_written or not is_remote(path):
                path.unlink(missing_ok=True)
