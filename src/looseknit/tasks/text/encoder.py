"""From texts to token ids. A tokenizer takes much memory for each character, so it gets pieces."""

import functools
import json
import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Ids = NDArray[np.int32]

_LEAST_PIECE, _AT_ONCE = 1 << 11, 1 << 20  # characters
_CHARACTERS_A_TOKEN = 8  # more than nearly any text has, so that one piece is enough


def pieces(text: str, size: int = 8 * _LEAST_PIECE) -> Iterator[str]:
    """One or more. Each ends before a space if it can, where a tokenizer would part the text."""
    start = 0
    while len(text) - start > size:
        space = text.rfind(" ", start + size // 2, start + size)
        yield text[start : (start := space if space > 0 else start + size)]
    yield text[start:]


class Encoder:
    def __init__(self, tokenizer: Tokenizer, id_map: Sequence[int] | None) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer, self.id_map = tokenizer, None if id_map is None else np.array(id_map)
        probe = tokenizer.encode("a")
        inside = [n for n, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.before = self.mapped(probe.ids[: inside[0]])
        self.after = self.mapped(probe.ids[inside[-1] + 1 :])
        """The model's own tokens, such as [CLS] and [SEP]."""

    @functools.cached_property
    def unknown(self) -> int | None:
        """The id of [UNK] or its like. A unigram model tells it only in its JSON."""
        model = json.loads(self.tokenizer.to_str())["model"]
        name = model.get("unk_token")
        number = self.tokenizer.token_to_id(name) if name else model.get("unk_id")
        return None if number is None else int(self.mapped([number])[0])

    def encode(self, texts: Sequence[str], head: int | None, tail: int = 0) -> list[Ids]:
        """Each text's first `head` tokens and its last `tail`, or with no `head` all of them."""
        size = max(_CHARACTERS_A_TOKEN * ((head or _LEAST_PIECE) + tail), _LEAST_PIECE)
        count, kept = max(_AT_ONCE // size, 1), []
        for first in range(0, len(texts), count):
            part = texts[first : first + count]
            starts = self._ids([next(pieces(text, size)) for text in part])
            for text, ids in zip(part, starts, strict=True):
                if len(text) > size:
                    ids = self._read_on(ids, deque(pieces(text, size)), head or math.inf, tail)
                if head is not None and len(ids) > head + tail:
                    ids = np.concatenate([ids[:head], ids[len(ids) - tail :]])
                kept.append(ids)
        return kept

    def mapped(self, ids: list[int]) -> Ids:
        return np.array(ids if self.id_map is None else self.id_map[ids], np.int32)

    def _read_on(self, start: Ids, unread: deque[str], head: float, tail: int) -> Ids:
        """From both ends, until there is enough. `start` is of the first piece."""
        unread.popleft()
        front, back, in_front, in_back = [start], list[Ids](), len(start), 0
        while unread and in_front < head:
            front += self._ids([unread.popleft()])
            in_front += len(front[-1])
        while unread and in_back < tail:
            back += self._ids([unread.pop()])
            in_back += len(back[-1])
        return np.concatenate(front + back[::-1])

    def _ids(self, texts: list[str]) -> list[Ids]:
        encoded = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [self.mapped(one.ids) for one in encoded]
