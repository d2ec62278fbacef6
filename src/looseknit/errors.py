"""The errors that users see. Each message says where, what, and what to do."""

import difflib
import importlib.util
import shlex
import sys
from collections.abc import Iterable

from looseknit.redaction import without_secrets

__all__ = ["LooseknitError", "UsageError", "WorkerLostError"]

_LONGEST_QUOTE = 60


class LooseknitError(Exception):
    """The base of looseknit's errors. The command reports one as a message, with no traceback."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*map(without_secrets, args))


class UsageError(LooseknitError, ValueError):
    """A mistake in the options, the data or the calling code. The command exits 2."""

    exit_code = 2


class InputLostError(UsageError):
    """Data that training has begun on cannot be read. It is worth saving a checkpoint first."""


class DiskFullError(UsageError):
    """Removing something may help."""


class WorkerLostError(LooseknitError, RuntimeError):
    """The job cannot go on without a worker, or a coordinator, that it lost.

    The command exits 1. A run that has a checkpoint can be resumed.
    """


def option(name: str) -> str:
    """A setting's name, as the command line has it."""
    return f"--{name.replace('_', '-')}"


def quoted(text: bytes | str) -> str:
    """For a message: short, and with nothing in it that a terminal would obey."""
    text = text if isinstance(text, str) else text[: 4 * _LONGEST_QUOTE].decode(errors="replace")
    text = without_secrets(text)  # before it is cut, and no longer looks like a login
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_LONGEST_QUOTE])
    return f'"{shown}..."' if len(text) > _LONGEST_QUOTE else f'"{shown}"'


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(f"This needs the package {module}. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """This Python's pip finds looseknit installed, from wherever, and adds only what it lacks."""
    return f"Run: {shlex.quote(sys.executable)} -m pip install 'looseknit[{extra}]'"


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    remedy = suggestion(name, names) or f" Choose from: {', '.join(names)}."
    return UsageError(f'There is no {kind} "{name}".{remedy}')


def suggestion(name: str, known: Iterable[str]) -> str:
    """To end a message with. Empty if no name is near."""
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
