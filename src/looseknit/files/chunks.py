"""A text file in chunks of whole lines, which are the same however the file is shared out."""

import codecs
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from looseknit.errors import UsageError
from looseknit.files.paths import reading

CHUNK_BYTES = 1 << 20
LONGEST_LINE = 256 << 20

_NOT_TEXT = {
    codecs.BOM_UTF16_LE: "is UTF-16 text. Save it as UTF-8",
    codecs.BOM_UTF16_BE: "is UTF-16 text. Save it as UTF-8",
    b"\x1f\x8b": "is compressed with gzip. Add .gz to its name",
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save it as CSV",
}


class Chunk(NamedTuple):
    path: Path
    number: int
    """It holds the lines that begin in that `CHUNK_BYTES` of the file."""
    offset: int
    text: bytes
    """Ends in a newline."""

    def line_at(self, position: int) -> int:
        """Reads the file again, so it is for messages only."""
        line, left = 1 + self.text.count(b"\n", 0, position), self.offset
        if not left:
            return line
        with reading(self.path) as file:
            while left and (text := file.read(min(left, CHUNK_BYTES))):
                line, left = line + text.count(b"\n"), left - len(text)
        return line


def read_chunks(path: Path, numbers: range | None = None, quoted: bool = False) -> Iterator[Chunk]:
    """With `quoted`, which needs the whole file, no chunk ends between double quotes."""
    with reading(path) as file:
        offset = 0
        if numbers and numbers.start:
            file.seek(offset := numbers.start * CHUNK_BYTES - 1)
            offset += len(_rest_of_line(file, path))
        for number in itertools.count() if numbers is None else numbers:
            if (wanted := (number + 1) * CHUNK_BYTES - offset) <= 0:
                continue
            if not (text := file.read(wanted)):
                return
            if not text.endswith(b"\n"):
                text += _rest_of_line(file, path)
            if quoted and text.count(b'"') % 2:
                text += _rest_of_quotation(file, path)
            start, offset = offset, offset + len(text)
            text = as_plain_text(text, path) if start == 0 else text
            yield Chunk(path, number, start, text if text.endswith(b"\n") else text + b"\n")


def first_chunk(path: Path, quoted: bool = False) -> Chunk:
    return next(read_chunks(path, quoted=quoted), Chunk(path, 0, 0, b"\n"))


def _rest_of_line(file: IO[bytes], path: Path) -> bytes:
    pieces, size = [b""], 0
    while not pieces[-1].endswith(b"\n") and (piece := _up_to_newline(file)):
        pieces.append(piece)
        if (size := size + len(piece)) > LONGEST_LINE:
            raise UsageError(f"{path} has a line of over 256 MB. Check that it is text.")
    return b"".join(pieces)


def _up_to_newline(file: IO[bytes]) -> bytes:
    try:
        return file.readline(CHUNK_BYTES)
    except TypeError:  # fsspec's remote files take no limit
        return file.readline()


def _rest_of_quotation(file: IO[bytes], path: Path) -> bytes:
    """A quote that stays open for a whole chunk was a stray one, such as in 5" disk."""
    text = bytearray()
    while len(text) < CHUNK_BYTES and (line := _rest_of_line(file, path)):
        text += line
        if line.count(b'"') % 2:
            break
    return bytes(text)


def as_plain_text(text: bytes, path: Path) -> bytes:
    for mark, problem in _NOT_TEXT.items():
        if text.startswith(mark):
            raise UsageError(f"{path} {problem}.")
    text = text.removeprefix(codecs.BOM_UTF8)
    return text if b"\n" in text else text.replace(b"\r", b"\n")  # as old Macs end lines
