"""The job's status in its run folder, from a thread that goes on while the loop is stuck."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator

from looseknit.cluster.control.pulse import PULSE_SECONDS
from looseknit.cluster.group import Group
from looseknit.errors import UsageError
from looseknit.files.outbox import post_chore
from looseknit.files.paths import replacing
from looseknit.files.remote import is_remote
from looseknit.job.run import Run
from looseknit.redaction import without_secrets

_REMOTE_SECONDS = 60.0


@contextlib.contextmanager
def showing_status(group: Group, run: Run) -> Iterator[None]:
    """The file is there only for the length of the block, unless the job is killed."""
    path, writing, is_over, has_written = run.folder.status, threading.Lock(), False, False

    def change(action: Callable[[], None]) -> None:
        if is_remote(path):  # the job's end must not wait here for a store that is away
            post_chore(path, action)
        else:
            with contextlib.suppress(UsageError, OSError):
                action()

    def write() -> None:
        with replacing(path) as draft:
            status = without_secrets(group.readings.pulse().describe())
            draft.write_text(json.dumps(status), encoding="utf-8")

    def keep_writing() -> None:
        nonlocal has_written
        while True:
            group.runtime.sleep(_REMOTE_SECONDS if is_remote(path) else PULSE_SECONDS)
            with writing, contextlib.suppress(OSError):
                if is_over:
                    return
                if has_written := run.is_first_here():
                    change(write)

    group.runtime.spawn(keep_writing)
    try:
        yield
    finally:
        with writing:
            is_over = True
            if has_written or not is_remote(path):
                change(lambda: path.unlink(missing_ok=True))
