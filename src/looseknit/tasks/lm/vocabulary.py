"""A tokenizer with its two marks, and a byte-level byte-pair vocabulary learned from a corpus."""

import heapq
import zlib
from collections.abc import Iterable, Mapping

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from looseknit.errors import UsageError
from looseknit.tasks.lm.corpus import Passage

END = "<|endoftext|>"

_SAMPLED_CHARACTERS_A_TOKEN = 600


class Vocabulary:
    def __init__(self, saved: str, special: Mapping[str, str], source: str) -> None:
        """`saved` is the text of a tokenizer.json."""
        try:
            self.tokenizer = tokenizer = Tokenizer.from_str(saved)
        except Exception:  # the library raises nothing narrower
            raise UsageError(f"{source} is damaged, or is not a tokenizer.json.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.saved, self.size = saved, max(tokenizer.get_vocab().values(), default=0) + 1
        if (end := tokenizer.token_to_id(special.get("eos_token", END))) is None:
            raise UsageError(f"{source} has no token to end a text with, such as {END}.")
        start = tokenizer.token_to_id(special.get("bos_token", END))
        self.end, self._start = end, end if start is None else start
        probe = tokenizer.encode("a")
        self._prefix = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []

    def encode(self, texts: list[str]) -> list[list[int]]:
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def opening(self, prompt: list[int]) -> list[int]:
        """The prompt as Transformers gives it to a model. Without one, a mark stands first."""
        return self._prefix + prompt or [self._start]


def learn_vocabulary(passages: Iterable[Passage], size: int) -> str:
    """The text of a tokenizer.json, which depends on nothing but the passages and the size.

    The trainer breaks ties by token ids. With every byte in the alphabet and no prefix for the
    rest of a word, as here, those do not depend on the order of its hash tables.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (text for passage in passages for text in (passage.prompt, passage.text) if text)
    sample = _sample(texts, size * _SAMPLED_CHARACTERS_A_TOKEN)
    tokenizer.train_from_iterator((part for text in sample for part in text.split(END)), trainer)
    return tokenizer.to_str()


def _sample(texts: Iterable[str], characters: int) -> list[str]:
    """Those with the highest hashes, which are spread over the whole corpus."""
    heap, held = list[tuple[int, str]](), 0
    for text in texts:
        heapq.heappush(heap, (zlib.crc32(text.encode()), text))
        held += len(text)
        while held - len(heap[0][1]) >= characters:
            held -= len(heapq.heappop(heap)[1])
    return [text for _, text in heap]
