"""Columns in the names of folders, as Hive and Spark write them: country=no/part-0.parquet."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from looseknit.files.columns import plain
from looseknit.files.remote import is_remote

_FOLDER = re.compile(r"(\w[\w .%-]*)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions_of(path: Path) -> dict[str, str]:
    """The cell that every row of the file has, by column."""
    folders = (path if is_remote(path) else Path(os.path.normpath(path.absolute()))).parts[:-1]
    pairs = (found.groups() for found in map(_FOLDER.fullmatch, folders) if found)
    return {plain(unquote(name)): "" if cell == _NULL else unquote(cell) for name, cell in pairs}
