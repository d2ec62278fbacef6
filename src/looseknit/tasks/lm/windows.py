"""A corpus's packed windows, which are written to the cache once and read from it one by one."""

import json
import logging
import time
import zlib
from dataclasses import asdict, dataclass, field
from typing import IO

import numpy as np
import torch
from torch import Tensor

from looseknit.errors import InputLostError
from looseknit.files.cache import cached
from looseknit.tasks.lm.corpus import CorpusFiles
from looseknit.tasks.lm.packing import Segment, pack, segments_of
from looseknit.tasks.lm.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_VERSION = 1
_GIVEN, _FIRST, _TARGET = range(3)  # what an id is in its segment
_LENGTH_BYTES = 8
_SECONDS_BETWEEN_LINES = 10.0


@dataclass
class _Totals:
    """They end the file, as JSON and its length."""

    windows: int = 0
    targets: int = 0
    bytes: int = 0
    cut: int = 0
    checksum: int = 0
    owners: list[str] = field(default_factory=list)


class TokenWindows:
    """Inputs are (id, position in its segment) for each token, and targets (id, weight, bytes).

    The weight is 0 for a prompt or padding, and otherwise one over the corpus's mean number of
    targets in a window. So a batch's mean over windows weighs every token alike, however windows
    are dealt to workers or to accumulated batches, and no count has to be sent.
    """

    streamed = False

    def __init__(self, corpus: CorpusFiles, vocabulary: Vocabulary, context: int) -> None:
        self.source, self._context = corpus.source, context
        self.files = corpus.files
        ids = "<u2" if vocabulary.size <= 1 << 16 else "<u4"
        slots = [("ids", ids, context + 1), ("roles", "u1", context + 1)]
        self._record = np.dtype([*slots, ("bytes", "<u8")])
        marks = (vocabulary.end, vocabulary.opening([]))
        key = (_VERSION, corpus.text, corpus.owner, vocabulary.saved, marks, context)
        self._path = cached("lm", corpus.files, key, lambda f: self._write(f, corpus, vocabulary))
        length = int.from_bytes(self._read(-_LENGTH_BYTES, _LENGTH_BYTES))
        self.totals = _Totals(**json.loads(self._read(-_LENGTH_BYTES - length, length)))
        self._numbers = range(self.totals.windows)
        if self.totals.cut:
            log.warning(
                "%s examples in %s are longer than the context of %d tokens. Their completions "
                "count in full, but see only part of what comes before. A run's --context sets it.",
                *(f"{self.totals.cut:,}", self.source, context),
            )

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        size = self._record.itemsize
        ids, roles, count = np.frombuffer(
            self._read(self._numbers[index] * size, size), self._record
        )[0]
        places = np.arange(self._context)
        positions = places - np.maximum.accumulate(places * (roles[:-1] == _FIRST))
        scored = roles[1:] == _TARGET
        weights = scored * (self.totals.windows / self.totals.targets)
        targets = np.column_stack([ids[1:], weights, scored * (count / scored.sum())])
        return torch.from_numpy(np.column_stack([ids[:-1], positions])), torch.from_numpy(targets)

    def name(self, index: int) -> str:
        return str(index)

    def checksum(self) -> int:
        return self.totals.checksum

    def thin_out(self, most: int) -> None:
        """Keep only so many, evenly spaced."""
        if len(self) > most:
            self._numbers = self._numbers[:: len(self) // most][:most]
            self.source = f"a sample of {self.source}"

    def _read(self, offset: int, size: int) -> bytes:
        """Not through a memory map, whose pages would count as this process's memory."""
        try:
            with self._path.open("rb", buffering=0) as file:
                file.seek(offset, 2 if offset < 0 else 0)
                return file.read(size)
        except OSError as error:
            raise InputLostError(
                f"The tokens of {self.source} cannot be read from {self._path}: {error.strerror}. "
                "Run the same command again."
            ) from None

    def _write(self, file: IO[bytes], corpus: CorpusFiles, vocabulary: Vocabulary) -> None:
        totals, said_at = _Totals(), time.monotonic()
        for window in pack(
            segments_of(corpus.passages(), vocabulary, self._context), self._context
        ):
            file.write(record := self._as_record(window))
            totals.checksum = zlib.crc32(record, totals.checksum)
            totals.windows += 1
            totals.owners += [window[0].owner] * bool(corpus.owner)
            for segment in window:
                totals.targets += len(segment.ids) - segment.given
                totals.bytes += segment.bytes
                totals.cut += segment.is_cut
            if time.monotonic() - said_at >= _SECONDS_BETWEEN_LINES:
                log.info("Tokenizing %s: %.0f MB so far.", self.source, totals.bytes / 1e6)
                said_at = time.monotonic()
        trailer = json.dumps(asdict(totals)).encode()
        file.write(trailer + len(trailer).to_bytes(_LENGTH_BYTES))

    def _as_record(self, window: list[Segment]) -> bytes:
        record, start = np.zeros((), self._record), 0
        for segment in window:
            stop = start + len(segment.ids)
            record["ids"][start:stop] = segment.ids
            record["roles"][start] = _FIRST
            record["roles"][start + segment.given : stop] = _TARGET
            start = stop
        record["bytes"] = sum(segment.bytes for segment in window)
        return record.tobytes()
