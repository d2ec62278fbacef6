"""`task=convert`: rows as libsvm or rec, with the ids that DiFacto would give them."""

import itertools
import logging
import math
from typing import IO

import numpy as np

from looseknit.errors import UsageError
from looseknit.files.endings import require_ending
from looseknit.files.outputs import claiming, is_ours
from looseknit.files.paths import find_files, locate, replacing, require_apart
from looseknit.fm.difacto.keys import Convert
from looseknit.fm.reading import rec
from looseknit.fm.reading.fields import numbers_by_field
from looseknit.fm.reading.reader import Reader
from looseknit.fm.reading.schema import Schema
from looseknit.fm.rows import Rows
from looseknit.fm.settings import InputSettings

log = logging.getLogger(__name__)

_KIND = "conversion"
_ENDINGS = {"libsvm": (".svm", ".libsvm"), "rec": (".rec",)}


def convert(keys: Convert, threads: int) -> None:
    settings = InputSettings(format=keys.data_format)
    files = find_files([keys.data_in])
    by_field = keys.data_format == "libffm" and numbers_by_field(files)
    reader = Reader(Schema(format=keys.data_format, by_field=by_field), settings, threads, False)
    blocks = (block.rows for _, block in reader.blocks(files) if block.rows.size)
    write = rec.write_record if keys.data_out_format == "rec" else _write_libsvm
    part_bytes = keys.part_size * 2**20 if keys.part_size > 0 else math.inf
    part = None
    for part, first in enumerate(blocks):
        path = locate(f"{keys.data_out}-part_{part}" if keys.part_size > 0 else keys.data_out)
        require_apart(path, files)
        require_ending(path, keys.data_out_format, *_ENDINGS[keys.data_out_format])
        with (
            claiming(path, _KIND, keys.overwrite, "overwrite=1"),
            replacing(path) as draft,
            draft.open("wb") as file,
        ):
            for rows in itertools.chain([first], blocks):
                write(file, rows)
                if part_bytes < math.inf and file.tell() >= part_bytes:
                    break
        log.info("Wrote %s", path)
    if part is None:
        raise UsageError(f"There are no rows in {keys.data_in}.")
    # Parts left from a longer conversion would be read as more of this one.
    while keys.part_size > 0 and is_ours(path := locate(f"{keys.data_out}-part_{part + 1}"), _KIND):
        require_apart(path, files)
        path.unlink()
        part += 1


def _write_libsvm(file: IO[bytes], rows: Rows) -> None:
    def texts(numbers: np.ndarray) -> list[str]:
        return [str(number).removesuffix(".0") for number in numbers]

    heads, values = texts(rows.labels), texts(rows.values) or itertools.repeat("1")
    if len(rows.weights):
        heads = [":".join(pair) for pair in zip(heads, texts(rows.weights), strict=True)]
    entries = [f" {id}:{value}" for id, value in zip(rows.keys.tolist(), values, strict=False)]
    spans = zip(heads, itertools.pairwise(rows.starts.tolist()), strict=True)
    file.write("".join(f"{head}{''.join(entries[a:b])}\n" for head, (a, b) in spans).encode())
