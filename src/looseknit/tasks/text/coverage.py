"""Whether a tokenizer knows enough of a text for a model to learn from it."""

import random
import unicodedata
from collections.abc import Sequence

from looseknit.errors import UsageError, quoted
from looseknit.tasks.text.corpus import Corpus
from looseknit.tasks.text.encoder import Encoder

_SAMPLED_TEXTS, _SAMPLED_CHARACTERS = 300, 500
_MOST_UNKNOWN = 0.2
_EVIDENCE = 200  # unknown characters: a client that has written a few emoji is not turned away


def require_coverage(encoder: Encoder, corpora: Sequence[Corpus]) -> None:
    """By characters, since one unknown token may stand for a whole sentence."""
    rows = [(corpus, row) for corpus in corpora for row in range(len(corpus.texts))]
    rows = random.Random(0).sample(rows, min(len(rows), _SAMPLED_TEXTS))
    counts = [_unknown(encoder, corpus.texts[row][:_SAMPLED_CHARACTERS]) for corpus, row in rows]
    shares = [unknown / max(of, 1) for unknown, of in counts]
    if sum(unknown for unknown, _ in counts) < _EVIDENCE:
        return
    if (share := sum(shares) / len(shares)) > _MOST_UNKNOWN:
        corpus, row = rows[shares.index(max(shares))]
        raise UsageError(
            f"{corpus.path}, {corpus.place(row)}: the tokenizer does not know "
            f"{quoted(corpus.texts[row][:_SAMPLED_CHARACTERS])}, nor {share:.0%} of all the text. "
            "Choose a --model for its language, or --model albert with a vocabulary of such text."
        )


def _unknown(encoder: Encoder, text: str) -> tuple[int, int]:
    """How many letters, digits and symbols are in no known token, and how many there are."""
    encoded = encoder.tokenizer.encode(text, add_special_tokens=False)
    known = bytearray(len(text))
    for token, (start, end) in zip(encoder.mapped(encoded.ids), encoded.offsets, strict=True):
        if token != encoder.unknown:
            known[start:end] = b"\1" * (end - start)
    telling = [known[n] for n, x in enumerate(text) if unicodedata.category(x)[0] in "LNS"]
    return telling.count(0), len(telling)
