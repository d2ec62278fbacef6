"""What every format's reader gives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from looseknit.fm.rows import Rows

_LONGEST_QUOTE = 60


class Block(NamedTuple):
    rows: Rows
    """With their ids. A bad row has a NaN label, so that predictions can stay in line."""
    position: int
    """Plus a row's number in the block, it is unique in the file."""
    bad: int = 0
    describe: Callable[[int], str] = str
    """Takes a bad row's number among the bad ones, and says where it is and what is wrong."""
    kept: Sequence[Sequence[str]] = ()
    """Columns to carry through to predictions."""


Job = Callable[[], Block]
"""Parses one block. Any thread may run it."""


def quoted(text: bytes | str) -> str:
    """For a message: short, and with nothing in it that a terminal would obey."""
    text = text if isinstance(text, str) else text[: 4 * _LONGEST_QUOTE].decode(errors="replace")
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_LONGEST_QUOTE])
    return f'"{shown}..."' if len(text) > _LONGEST_QUOTE else f'"{shown}"'
