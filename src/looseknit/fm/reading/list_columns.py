"""Columns with several values in a cell: telling them, and splitting them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.reading.lists import MARK, PRINTED, values_in

_SEPARATORS = ("\x02", "|", ";", ",", " ")  # the first is Hive's
_RARER_SEPARATORS = ("^", "#", "/", "+")
_JUDGED_CELLS = 5000
_ADDRESS = r"://|^\s*(/|www\.)|\?\w+="
_ONE_NUMBER = r"^\W{0,2}([\d. ]+,\d+|\d{1,3}([, ]\d{2,3})*[, ]\d{3}([.,]\d+)?)\D{0,4}$"
_FRACTION = r"^[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?$"
_CODE = r"^[A-Za-z_]*\d+$"
_PROSE = r"(?i)^(the|an?|and|of|to|is|it|in|for|was|with|this|i|not|very)$|[.!?,]$"


def lists_as_text(column: Any) -> Any:
    """An Arrow column of lists of text or whole numbers. None for any other."""
    kind = column.type
    if type(kind) not in (pa.ListType, pa.LargeListType, pa.FixedSizeListType):
        return None
    if pa.types.is_nested(kind.value_type) or pa.types.is_floating(kind.value_type):
        return None
    values = column.flatten().cast(pa.string()).fill_null("")
    ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy())
    lists = pa.ListArray.from_arrays(np.append(0, ends).astype(np.int32), values)
    return pc.binary_join_element_wise("", pc.binary_join(lists, MARK), MARK)


def holds_lists(column: Any) -> bool:
    """Whether it is from `lists_as_text`."""
    return bool(len(column) and column[0].as_py().startswith(MARK))


def split(column: Any, separator: str) -> tuple[Any, Array]:
    """Every value, and the row of each."""
    if holds_lists(column):
        lists = pc.split_pattern(column, MARK)
    elif pc.any(pc.match_substring_regex(column, f"(?s){PRINTED}")).as_py():
        cells = column.dictionary_encode()
        distinct = [values_in(cell, separator) for cell in cells.dictionary.to_pylist()]
        lists = pa.array(distinct, pa.list_(pa.string())).take(cells.indices)
    else:
        lists = pc.split_pattern(column, separator)
    return lists.flatten(), pc.list_parent_indices(lists).to_numpy()


def likeliest_separator(cells: Any) -> str:
    """For a column that is known to have several values. `cells` are not empty."""
    if holds_lists(cells) or _share(cells[:_JUDGED_CELLS], f"(?s){PRINTED}") > 0.9:
        return "|"
    return next((one for one in _SEPARATORS if pc.any(pc.match_substring(cells, one)).as_py()), "|")


def find_separator(cells: Any) -> str | None:
    """None if each cell is one thing, such as a name, an address, a sentence or a number."""
    if holds_lists(cells):
        return "|"
    cells = pc.utf8_trim_whitespace(cells[:: 1 + len(cells) // _JUDGED_CELLS])
    if _share(cells, f"(?s){PRINTED}") > 0.9:
        return (
            "|" if _share(pc.utf8_trim_whitespace(split(cells, "|")[0]), _FRACTION) < 0.5 else None
        )
    if _share(cells, _ADDRESS) > 0.1:
        return None
    for separator in (*_SEPARATORS[:-1], *_RARER_SEPARATORS, " "):
        several = cells.filter(pc.match_substring(cells, separator))
        is_common = len(several) > max(0.01 * len(cells), 1)
        if is_common and _share(several, _ONE_NUMBER) < 0.9 and _separates(cells, separator):
            return separator
    return None


def _separates(cells: Any, separator: str) -> bool:
    values, rows = split(cells, separator)
    filled = pc.not_equal(values := pc.utf8_trim_whitespace(values), "")
    values, rows = values.filter(filled), rows[filled.to_numpy(zero_copy_only=False)]
    if not len(values) or _share(values, _FRACTION) > 0.3 or _share(values, r"( \S+){4}") > 0.2:
        return False
    lengths = np.bincount(rows)[rows]
    if (lengths == 1).all():
        return False
    varies, are_codes = lengths.min() < lengths.max(), _share(values, _CODE) > 0.99
    codes = values.dictionary_encode().indices.to_numpy()
    # In a list, a value may stand anywhere. The parts of "Oslo, Norway" keep their places.
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    some_place = np.zeros(codes.max() + 1, np.int64)
    some_place[codes] = places
    moves = np.bincount(codes, places != some_place[codes])[codes] > 0
    are_alike = bool(moves[lengths > 1].mean() > 0.4)
    combine = len(pc.unique(cells)) > 2 * len(some_place) and _share(values, _PROSE) < 0.02
    if separator in _RARER_SEPARATORS:
        return bool(varies and are_alike and (combine or (are_codes and separator in "^#")))
    if separator == " ":
        return bool((varies or lengths[0] > 2) and are_alike and combine) or (varies and are_codes)
    return are_alike or bool(varies and (are_codes or separator in "\x02|"))


def _share(cells: Any, pattern: str) -> float:
    return float(pc.sum(pc.match_substring_regex(cells, pattern)).as_py() or 0) / max(len(cells), 1)
