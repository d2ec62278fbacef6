"""Texts as the token ids that a model takes."""

import random
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from looseknit.errors import UsageError, quoted
from looseknit.files.spelling import folded
from looseknit.tasks.classes import in_brief, label_of
from looseknit.tasks.text.corpus import Corpus
from looseknit.tasks.text.encoder import Encoder
from looseknit.tasks.text.models import PADDING
from looseknit.tasks.text.settings import TextSpec, Truncation


class TextExamples:
    streamed = False

    def __init__(
        self, corpora: Sequence[Corpus], spec: TextSpec, encoder: Encoder, truncation: Truncation
    ) -> None:
        self.source = ", ".join(str(c.path) for c in corpora[:3]) + ", ..." * (len(corpora) > 3)
        self.files = [corpus.path for corpus in corpora]
        self.texts = [text for corpus in corpora for text in corpus.texts]
        if not self.texts:
            raise UsageError(f"There are no texts in {self.source}.")
        self.targets = [target for corpus in corpora for target in _targets(corpus, spec)]
        self._encoder, self._length = encoder, spec.max_length
        self._room = spec.max_length - len(encoder.before) - len(encoder.after)
        tail = self._room // 2 if truncation == "ends" else 0
        head = None if truncation == "cyclic" else self._room - tail
        self._ids = encoder.encode(self.texts, head, tail)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        ids = self._ids[index]
        if len(ids) > self._room:  # loaders seed `random`
            start = random.randrange(len(ids))
            ids = ids.take(range(start, start + self._room), mode="wrap")
        ids = np.concatenate([self._encoder.before, ids, self._encoder.after])
        padded = np.full(self._length, PADDING)
        padded[: max(len(ids), 1)] = ids if len(ids) else 0
        return torch.from_numpy(padded), self.targets[index]

    def name(self, index: int) -> str:
        return self.texts[index]

    def checksum(self) -> int:
        """Of `ascii([texts, targets])`, which is not made whole: it may be six times their size."""
        checksum = zlib.crc32(b"[[")
        for number, text in enumerate(self.texts):
            checksum = zlib.crc32(f"{', ' * (number > 0)}{text!a}".encode(), checksum)
        return zlib.crc32(f"], {self.targets}]".encode(), checksum)


def _targets(corpus: Corpus, spec: TextSpec) -> list[int]:
    if corpus.labels is None:
        return [-1] * len(corpus.texts)
    known = [*enumerate(spec.codes), *enumerate(spec.classes)]
    numbers = {folded(label_of(label)): number for number, label in known}
    targets = [numbers.get(folded(label_of(label)), -1) for label in corpus.labels]
    if -1 in targets:
        row = targets.index(-1)
        raise UsageError(
            f"{corpus.path}, {corpus.place(row)}: the label {quoted(corpus.labels[row])} is not "
            f"one of the classes ({in_brief(spec.classes)}). Mend it, or remove the row."
        )
    return targets
