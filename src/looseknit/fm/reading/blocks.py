"""What every format's reader gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from looseknit.fm.rows import Rows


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
    place: Callable[[int], str] = str
    """Says where a row is, for a message. It may be slow."""
    kinds: Mapping[str, int] = {}
    """In training, the kinds of cells that a table's columns had."""


Job = Callable[[], Block]
"""Parses one block. Any thread may run it."""
