"""Text files that are read whole."""

from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files.chunks import Chunk, read_chunks


def read_lines(path: Path) -> list[str]:
    """Only LF and CRLF end a line: a text may hold any other break."""
    chunks = (decoded(chunk)[:-1].split("\n") for chunk in read_chunks(path))
    return [line.removesuffix("\r") for lines in chunks for line in lines]


def decoded(chunk: Chunk) -> str:
    try:
        return chunk.text.decode()
    except UnicodeDecodeError as error:
        where = f"{chunk.path}, line {chunk.line_at(error.start)}"
        raise UsageError(f"{where}: it is not UTF-8 text. Save it as UTF-8.") from None
