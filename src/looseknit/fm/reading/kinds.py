"""Recording which kinds of cells training reads in each column of categories."""

from collections.abc import Mapping

from looseknit.fm.reading.cell_kernels import KINDS, LONGEST_INTEGER
from looseknit.fm.reading.schema import Columns

FoundKinds = dict[str, int]
"""By column, the bits of `as_kinds` that any cell had."""


def add_kinds(found: FoundKinds, more: Mapping[str, int]) -> None:
    for name, bits in more.items():
        found[name] = found.get(name, 0) | bits


def with_kinds(columns: Columns, found: FoundKinds) -> Columns:
    """They are added to those that the columns had."""
    kinds, lengths = {}, {}
    for name, known in columns.kinds.items():
        bits = found.get(name, 0)
        kinds[name] = [kind for n, kind in enumerate(KINDS) if kind in known or bits >> n & 1]
        new = (n for n in range(1, LONGEST_INTEGER + 1) if bits >> (len(KINDS) + n) & 1)
        if own := sorted({*new, *columns.integer_lengths.get(name, ())}):
            lengths[name] = own
    return columns.model_copy(update={"kinds": kinds, "integer_lengths": lengths})
