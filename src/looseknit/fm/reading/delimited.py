"""CSV and its kin, with a way to sample a long file."""

import functools
import itertools
import math
from collections.abc import Iterator

from looseknit.files import chunks
from looseknit.files.cells import TablePart
from looseknit.files.delimited import Delimited
from looseknit.files.paths import is_compressed, size_of
from looseknit.fm.reading.spreading import PASSED_PER_PART, spread, spread_stream


class SampledDelimited(Delimited):
    def spread_parts(self, header: bool, most: int) -> Iterator[TablePart]:
        """After a jump, a part may begin inside a quoted cell, which spoils a row or two."""
        count = math.ceil(size_of(self.path) / chunks.CHUNK_BYTES)
        if is_compressed(self.path) or count <= most:
            passed = itertools.islice(self.parts(header), PASSED_PER_PART * most)
            yield from spread_stream(passed, most)
            return
        yield next(self.parts(header))
        for number in spread(range(count), most)[1:]:
            for chunk in chunks.read_chunks(self.path, range(number, number + 1)):
                yield TablePart(number << 32, functools.partial(self._read, chunk, header, False))
