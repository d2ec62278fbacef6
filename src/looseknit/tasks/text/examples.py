"""Texts as the token ids that a model takes."""

import random
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from looseknit.errors import UsageError, quoted
from looseknit.files.spelling import folded
from looseknit.tasks.classes import in_brief
from looseknit.tasks.text.corpus import Corpus
from looseknit.tasks.text.models import PADDING
from looseknit.tasks.text.settings import TextSpec, Truncation

_TEXTS_AT_ONCE = 4096


class Encoder:
    def __init__(self, tokenizer: Tokenizer, id_map: Sequence[int] | None) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer, self.id_map = tokenizer, None if id_map is None else np.array(id_map)
        probe = tokenizer.encode("a")
        inside = [n for n, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.before = self._mapped(probe.ids[: inside[0]])
        self.after = self._mapped(probe.ids[inside[-1] + 1 :])
        """The model's own tokens, such as [CLS] and [SEP]."""

    def encode(self, texts: Sequence[str], most: int | None) -> list[np.ndarray]:
        ids = []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            part = texts[first : first + _TEXTS_AT_ONCE]
            encoded = self.tokenizer.encode_batch_fast(part, add_special_tokens=False)
            ids += [self._mapped(one.ids[:most]) for one in encoded]
        return ids

    def _mapped(self, ids: list[int]) -> np.ndarray:
        return np.array(ids if self.id_map is None else self.id_map[ids], np.int32)


class TextExamples:
    streamed = False

    def __init__(
        self, corpora: Sequence[Corpus], spec: TextSpec, encoder: Encoder, truncation: Truncation
    ) -> None:
        self.source = ", ".join(str(c.path) for c in corpora[:3]) + ", ..." * (len(corpora) > 3)
        self.texts = [text for corpus in corpora for text in corpus.texts]
        if not self.texts:
            raise UsageError(f"There are no texts in {self.source}.")
        self.targets = [target for corpus in corpora for target in _targets(corpus, spec)]
        self._encoder, self._length = encoder, spec.max_length
        self._room = spec.max_length - len(encoder.before) - len(encoder.after)
        self._ids = encoder.encode(self.texts, self._room if truncation == "head" else None)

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
        return zlib.crc32(ascii([self.texts, self.targets]).encode())


def label_of(cell: str) -> str:
    """One missing value makes pandas write 1 as 1.0."""
    whole = (cell := cell.strip()).removesuffix(".0")
    return whole if whole.removeprefix("-").isdecimal() else cell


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
