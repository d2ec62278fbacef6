"""Text files: whole, as a stream, or as JSON Lines."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from looseknit.errors import UsageError, quoted
from looseknit.files.chunks import CHUNK_BYTES, Chunk, as_plain_text, read_chunks
from looseknit.files.paths import plain_suffix, reading

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_NOT_UTF8 = "it is not UTF-8 text. Save it as UTF-8."
_NUL_OR_BAD_BYTE = re.compile("[\0\udc80-\udcff]")


def read_lines(path: Path) -> list[str]:
    return list(_lines(path))


def stream_text(path: Path) -> Iterator[str]:
    """In pieces of a bounded size, however long its lines are. Every line ending becomes LF."""
    _head(path)
    with reading(path) as file, io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
        line = 1
        while piece := text.read(CHUNK_BYTES):
            if bad := _NUL_OR_BAD_BYTE.search(piece):
                line += piece.count("\n", 0, bad.start())
                raise UsageError(f"{path}, line {line}: {_NOT_UTF8}")
            line += piece.count("\n")
            yield piece


def is_json_lines(path: Path) -> bool:
    return plain_suffix(path) in JSON_SUFFIXES or bool(re.match(rb'\s*\{[ \t]*"', _head(path)))


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object with its place, such as "line 12"."""
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            try:
                record = json.loads(line.removeprefix("\ufeff"))  # files that `cat` joined
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise UsageError(
                    f"{path}, line {number}: {quoted(line)} is not a JSON object. Write one a line."
                )
            yield f"line {number}", record


def decoded(chunk: Chunk) -> str:
    try:
        return chunk.text.decode()
    except UnicodeDecodeError as error:
        raise UsageError(f"{chunk.path}, line {chunk.line_at(error.start)}: {_NOT_UTF8}") from None


def _lines(path: Path) -> Iterator[str]:
    """Only LF and CRLF end a line: a text may hold any other break."""
    chunks = (decoded(chunk)[:-1].split("\n") for chunk in read_chunks(path))
    return (line.removesuffix("\r") for lines in chunks for line in lines)


def _head(path: Path) -> bytes:
    """An archive, or text in UTF-16, is refused by name."""
    with reading(path) as file:
        return as_plain_text(file.read(4096), path)
