"""Room for a job's connections under the limit of open files. Imports no torch."""

import contextlib
import errno
import os
import resource

from looseknit.errors import UsageError

_AMPLE = 1 << 16
_SPARE = 24  # for checkpoints, imports and connections that are being replaced
_AT_THE_STORE = 4  # each worker has up to three connections there, and its launcher one
_OF_A_PEER = 3  # a connection each way, and gloo's
_OF_A_CHILD = 2  # its reports and its logs
_REMEDY = "Raise it with `ulimit -n`."


def make_room(*, peers: int = 0, served: int = 0, children: int = 0) -> None:
    """For the workers that this process talks to, holds the store for, and starts."""
    needed = len(os.listdir("/dev/fd")) + _SPARE  # noqa: PTH208
    needed += _OF_A_PEER * peers + _AT_THE_STORE * served + _OF_A_CHILD * children
    if raise_limit(needed) < needed:
        raise UsageError(
            f"A job of {max(peers + 1, served, children)} workers needs {needed} open files in "
            f"this process, and the limit is {_limit()}. {_REMEDY}"
        )


def raise_limit(needed: int) -> int:
    """Returns the new one. It is low only for the sake of `select`, so it goes well beyond."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (needed, _AMPLE):  # macOS refuses some that its hard limit allows
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if wanted > _limit():
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return _limit()


def shortage_behind(error: OSError) -> str:
    """In words, if the error is for want of a descriptor."""
    if error.errno == errno.EMFILE:
        return f"has run out of open files, of which the limit is {_limit()}. {_REMEDY}"
    if error.errno == errno.ENFILE:
        return "is on a machine that has run out of open files. Raise fs.file-max there."
    return ""


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 31 if soft == resource.RLIM_INFINITY else soft
