"""Telling a file's format from its name and its first lines."""

import re
from pathlib import Path

from looseknit.errors import UsageError, quoted
from looseknit.files.chunks import first_chunk
from looseknit.files.paths import plain_suffix, reading
from looseknit.fm.kernels.parsers import CRITEO_FIELDS
from looseknit.fm.reading.rec import MAGIC
from looseknit.fm.settings import Format

TABLES = ("csv", "tsv", "parquet")
CRITEO = ("criteo", "criteo_test")

_BY_MAGIC: dict[bytes, Format] = {MAGIC: "rec", b"PAR1": "parquet"}
_BY_SUFFIX: dict[str, Format] = {".csv": "csv", ".parquet": "parquet", ".rec": "rec"}
_BY_SUFFIX |= {".adfea": "adfea"}
_BY_SUFFIX |= {".libsvm": "libsvm", ".svm": "libsvm", ".libffm": "libffm", ".ffm": "libffm"}
_SAMPLED_LINES, _SAMPLED_BYTES = 100, 4096

_NUMBER = rb"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_CRITEO_FEATURES = rb"(?:[-\d. ]*\t){13}(?: *(?:[0-9a-fA-F]{8})? *\t){25}[^\t]*"
_SHAPES: dict[Format, re.Pattern[bytes]] = {
    "criteo": re.compile(_NUMBER + rb"\t" + _CRITEO_FEATURES + rb"$"),
    "criteo_test": re.compile(_CRITEO_FEATURES + rb"$"),
    "libffm": re.compile(rb"\s*(?:\S+\s+)?\d+:\d+:"),
    "adfea": re.compile(rb"\s*\d+\s+\d+\s+" + _NUMBER + rb"(?:\s+\d+:\d+)+\s*$"),
    "libsvm": re.compile(rb"\s*" + _NUMBER + rb"(?::\S+)?(?: +\d+\b|\s+(?:qid|\d+):|\s*$)", re.I),
}
# MovieLens's separator, or a header with spaces, above rows that would pass for libsvm.
_IN_A_TABLE = re.compile(rb"^[^\s:]+::|^ *[A-Za-z_]\w*( +[A-Za-z_]\w*)+ *$")


def detect(path: Path, trained_on: Format | None = None) -> Format:
    """Text is taken to be what a model was `trained_on`, unless the ids would be the same."""
    with reading(path) as file:
        if binary := _BY_MAGIC.get(file.read(4)):
            return binary
    named = _BY_SUFFIX.get(plain_suffix(path))
    if named in ("parquet", "rec"):
        return named
    if trained_on in ("criteo", "adfea"):
        return trained_on
    if trained_on in TABLES and named is None:
        return "csv"
    lines = first_lines(path)
    if named is None and lines and _IN_A_TABLE.search(lines[0]):
        return "csv"
    for format, shape in _SHAPES.items() if named is None else ():
        if 2 * sum(bool(shape.match(line)) for line in lines) > len(lines):
            if format == "adfea" and trained_on != "libsvm":
                raise UsageError(f"{path} could be adfea or libsvm. Say which with --format.")
            return "libsvm" if format == "adfea" else format
    separated = any(re.search(rb"[,;\t|\x01]", line) for line in lines)
    return named or ("csv" if separated else "libsvm")  # whose reader will say what is wrong


def criteo_variant(path: Path) -> str:
    """With labels or without."""
    widths = [line.count(b"\t") + 1 for line in first_lines(path)]
    return "criteo_test" if 2 * widths.count(CRITEO_FIELDS) > len(widths) else "criteo"


def has_colons(path: Path) -> bool:
    return any(b":" in line for line in first_lines(path))


def has_weights(path: Path) -> bool:
    return any(b":" in line.split()[0] for line in first_lines(path) if line.strip())


def require_labels(path: Path) -> None:
    """A first feature, index:value, would pass for label:weight."""
    firsts = [line.split()[0] for line in first_lines(path) if line.strip()]
    odd = [first for first in firsts if not re.match(rb"[-+]?[01](\.0*)?:", first)]
    if odd and all(b":" in first for first in firsts):
        raise UsageError(
            f"{path}: lines begin as in {quoted(odd[0])}, and seem to have no label. Put one in "
            "front, such as 0. If that is label:weight, give --format."
        )


def first_lines(path: Path) -> list[bytes]:
    lines = (line[:_SAMPLED_BYTES].rstrip(b"\r") for line in first_chunk(path).text.split(b"\n"))
    return [line for line in lines if line.strip() and line.lstrip()[:1] != b"#"][:_SAMPLED_LINES]
