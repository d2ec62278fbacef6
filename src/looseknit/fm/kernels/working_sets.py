"""Numbering the features of some rows. Two passes are quicker than one that waits for its loads."""

from looseknit.fm.kernels.batches import prefetch_rows
from looseknit.fm.kernels.compiling import Array, at, kernel
from looseknit.fm.rows import Rows


@kernel
def mark(source: Rows, chosen: Array, marks: Array) -> None:
    """Sets the mark of every key that the chosen rows have."""
    for i in range(len(chosen)):
        prefetch_rows(source, chosen, i)
        for entry in range(source.starts[chosen[i]], source.starts[chosen[i] + 1]):
            marks[source.keys[at(entry)]] = True


@kernel
def translate(source: Rows, chosen: Array, table: Array, out: Array) -> None:
    """Looks up the chosen rows' keys. `out` is in line with all the keys."""
    for i in range(len(chosen)):
        prefetch_rows(source, chosen, i)
        for entry in range(source.starts[chosen[i]], source.starts[chosen[i] + 1]):
            out[at(entry)] = table[source.keys[at(entry)]]


@kernel
def intersect(one: Array, other: Array, in_one: Array, in_other: Array) -> int:
    """For ascending keys. Returns how many both have, and sets where those are."""
    i = j = count = 0
    while i < len(one) and j < len(other):  # which is ahead cannot be predicted, so no branch
        a, b = one[at(i)], other[at(j)]
        in_one[at(count)], in_other[at(count)] = i, j
        i, j, count = i + int(a <= b), j + int(b <= a), count + int(a == b)
    return count
