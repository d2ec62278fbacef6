"""The values in one cell: between separators, or in a list as programs print it."""

import ast
import json
import re
from contextlib import suppress

MARK = "\x1f"
"""Where a true list is passed as text, it begins the cell and stands between the values."""
PRINTED = r"""^\s*(\[[^\[\]{}]*\]|\{[^\[\]{}:]*\}|\[\s*['"].*\]|\((['"\d][^,]*,.*)?\))\s*$"""
"""JSON's, Python's, NumPy's and PostgreSQL's. Arrow and Python read this pattern alike."""

_PRINTED = re.compile(PRINTED, re.DOTALL | re.ASCII)
_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|([^,\s][^,]*)""")
_NUMBERS = re.compile(r"[-\d.\s]+")
_NOTHING = ("null", "none", "nan")


def values_in(cell: str, separator: str) -> list[str]:
    """They may be empty, or have blanks round them."""
    if not _PRINTED.match(cell):
        return cell.split(separator)
    inside = cell.strip()[1:-1]
    if _NUMBERS.fullmatch(inside):
        return [number.removesuffix(".") for number in inside.split()]
    items = _ITEM.findall(inside)
    return [bare or _unquoted(text) for text, bare in items if bare.strip().lower() not in _NOTHING]


def _unquoted(text: str) -> str:
    if "\\" in text:
        with suppress(ValueError, SyntaxError):
            return str(json.loads(text) if text[0] == '"' else ast.literal_eval(text))
    return text[1:-1]
