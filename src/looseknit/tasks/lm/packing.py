"""From passages to windows of tokens. Each token of the text is a target exactly once.

A document is cut into segments that fit the context, and short segments share a window. A model
sees only the segment that it is in, so what a document costs does not depend on its neighbours.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from looseknit.tasks.lm.corpus import Passage
from looseknit.tasks.lm.vocabulary import Vocabulary

_CHARACTERS_AT_ONCE, _PASSAGES_AT_ONCE = 1 << 19, 1024
_OPEN_WINDOWS = 16


class Segment(NamedTuple):
    ids: list[int]
    given: int
    """How many of the first ids are only read, which is one or more. The rest are targets."""
    bytes: int
    """The targets' share of their text's UTF-8."""
    owner: str = ""
    is_cut: bool = False
    """Whether it begins a completion whose example does not fit the context."""


def segments_of(
    passages: Iterable[Passage], vocabulary: Vocabulary, context: int
) -> Iterator[Segment]:
    """Text goes on from its last token alone. A completion keeps half a context or more."""
    ids, done, size = list[int](), 0, 0
    for passage, prompt, text in _encoded(passages, vocabulary):
        if not ids:
            ids = vocabulary.opening(prompt)
            done = len(ids)
        ids, first = ids + text + [vocabulary.end] * passage.ends, done
        size += len(passage.text.encode())
        is_completion = passage.prompt is not None
        while (left := len(ids) - done) >= (1 if passage.ends else context):
            kept = max(context + 1 - left, context // 2) if is_completion else 1
            start = max(done - kept, 0)
            stop = min(start + context + 1, len(ids))
            share = size * (stop - done) // left
            is_cut = is_completion and done == first and len(ids) > context + 1
            yield Segment(ids[start:stop], done - start, share, passage.owner, is_cut)
            done, size = stop, size - share
        ids, done = [] if passage.ends else ids[done - 1 :], 1


def pack(segments: Iterable[Segment], context: int) -> Iterator[list[Segment]]:
    """First fit, among a few open windows of `context + 1` ids. No window has two owners."""
    windows, rooms = list[list[Segment]](), list[int]()
    for segment in segments:
        fitting = (n for n, room in enumerate(rooms) if room >= len(segment.ids))
        n = next((n for n in fitting if windows[n][0].owner == segment.owner), len(windows))
        if n == len(windows):
            windows.append([])
            rooms.append(context + 1)
        windows[n].append(segment)
        rooms[n] -= len(segment.ids)
        if len(windows) > _OPEN_WINDOWS:
            del rooms[fullest := rooms.index(min(rooms))]
            yield windows.pop(fullest)
    yield from windows


def _encoded(
    passages: Iterable[Passage], vocabulary: Vocabulary
) -> Iterator[tuple[Passage, list[int], list[int]]]:
    """With the ids of the prompt and of the text. The tokenizer spreads a batch over the cores."""
    for batch in _batches(passages):
        prompts = vocabulary.encode([passage.prompt or "" for passage in batch])
        wholes = vocabulary.encode([(passage.prompt or "") + passage.text for passage in batch])
        for passage, prompt, whole in zip(batch, prompts, wholes, strict=True):
            # SentencePiece would begin a completion that is encoded alone with a space.
            if whole[: len(prompt)] == prompt:
                yield passage, prompt, whole[len(prompt) :]
            else:  # a token spans the two
                yield passage, prompt, vocabulary.encode([passage.text])[0]


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text) + len(passage.prompt or "")
        if characters >= _CHARACTERS_AT_ONCE or len(batch) == _PASSAGES_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch
