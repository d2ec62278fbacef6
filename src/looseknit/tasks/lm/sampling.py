"""Writing text, a token at a time."""

from collections.abc import Iterator

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from looseknit.tasks.lm.model import LanguageModel
from looseknit.tasks.lm.settings import Sampling
from looseknit.tasks.lm.vocabulary import Vocabulary


@torch.no_grad()
def continuation(
    model: LanguageModel, vocabulary: Vocabulary, prompt: str, sampling: Sampling
) -> Iterator[str]:
    """In pieces of whole characters, as they are written."""
    ids, cache = vocabulary.opening(*vocabulary.encode([prompt])), None
    device, random = next(model.parameters()).device, torch.Generator().manual_seed(sampling.seed)
    stream = DecodeStream(ids, skip_special_tokens=False)  # a word's space depends on its place
    ids = ids[-model.longest :]
    model.eval()
    for _ in range(sampling.max_tokens):
        if len(ids) > model.longest:  # by half, because all that is kept must be read again
            ids, cache = ids[-model.longest // 2 :], None
        logits, cache = model.read_on(torch.tensor(ids, device=device), cache)
        chances = probabilities(logits[: vocabulary.size].cpu(), sampling)
        if (token := int(torch.multinomial(chances, 1, generator=random))) == vocabulary.end:
            return
        ids.append(token)
        yield stream.step(vocabulary.tokenizer, token) or ""


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """The temperature applies first, then top-k, then top-p. They need not add up to 1."""
    ranked, order = logits.double().sort(descending=True, stable=True)
    ranked = ranked[: sampling.top_k if sampling.temperature else 1] - ranked[0]
    chances = (ranked / (sampling.temperature or 1)).softmax(0)
    chances = chances[chances.cumsum(0) - chances < sampling.top_p]
    return chances.new_zeros(len(logits)).index_put((order[: len(chances)],), chances)
