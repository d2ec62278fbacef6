"""The errors that users see. Each message says where, what, and what to do."""

import difflib
from collections.abc import Iterable

__all__ = ["LooseknitError", "UsageError", "WorkerLostError"]


class LooseknitError(Exception):
    """A failure that the command reports in one message, with no traceback."""

    exit_code = 1


class UsageError(LooseknitError, ValueError):
    """A mistake in the options, the data or the calling code."""

    exit_code = 2


class InputLostError(UsageError):
    """Data that training has begun on cannot be read. It is worth saving a checkpoint first."""


class WorkerLostError(LooseknitError, RuntimeError):
    """The job cannot go on without a worker, or a coordinator, that it lost."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    remedy = f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(names)}."
    return UsageError(f'There is no {kind} "{name}". {remedy}')
