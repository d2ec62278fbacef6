"""Predicting the next token, as a `Task`."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from looseknit.errors import UsageError, require_extra
from looseknit.files.splits import files_to_score, find_parts
from looseknit.tasks.defaults import FOR_TASK
from looseknit.tasks.lm.corpus import SURROGATE, CorpusFiles, corpus_files
from looseknit.tasks.lm.gpt import Gpt
from looseknit.tasks.lm.model import LanguageModel
from looseknit.tasks.lm.sampling import continuation
from looseknit.tasks.lm.settings import GptShape, LmSpec, Sampling
from looseknit.tasks.lm.vocabulary import Vocabulary
from looseknit.tasks.lm.windows import TokenWindows
from looseknit.tasks.task import Examples, FullTask

TOKENIZER = "tokenizer.json"

_RATE_TIMES_WIDTH, _LORA_RATE, _TUNING_RATE = 0.5, 3e-4, 5e-5
_LOGITS_AT_ONCE = 1 << 22
_SCORED_TRAINING_TOKENS = 1 << 14
_NO_PREDICTIONS = (
    "A language model has no rows to predict. For text, use `looseknit generate RUN PROMPT`, "
    "or in Python generate(prompt); for scores, use `looseknit evaluate`."
)


class LmTask(FullTask):
    exports_to = ("transformers",)

    def __init__(
        self, spec: LmSpec, read: Callable[[str], str], weights: str | None = None
    ) -> None:
        """`weights` names the pretrained model that a new run starts from."""
        self.spec, self._text, self._weights = spec, spec.text, weights
        self.vocabulary = Vocabulary(read(TOKENIZER), spec.tokenizer, f"The model's {TOKENIZER}")
        self.scoring_batch_size = max(_LOGITS_AT_ONCE // (spec.context * self.vocabulary.size), 1)

    def use_options(self, given: dict[str, Any]) -> None:
        super().use_options({name: given[name] for name in given.keys() - {"text"}})
        self._text = given.get("text", self._text)

    def describe(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json")

    def files(self) -> dict[str, str]:
        return {TOKENIZER: self.vocabulary.saved}

    def defaults(self) -> dict[str, Any]:
        if isinstance(shape := self.spec.shape, GptShape):
            rate = _RATE_TIMES_WIDTH / max(shape.width, 64)
        else:
            rate = _LORA_RATE if shape.lora else _TUNING_RATE
        return FOR_TASK["lm"] | dict(lr=rate)

    def build_model(self, weights: str | None = None) -> LanguageModel:
        spec = self.spec
        if isinstance(shape := spec.shape, GptShape):
            return Gpt(shape, spec.context, spec.activation_checkpointing)
        require_extra("lm", "transformers")
        from looseknit.tasks.lm import pretrained

        transformer = pretrained.load(weights, shape) if weights else pretrained.build(shape)
        return pretrained.Pretrained(transformer, shape.lora, spec.activation_checkpointing)

    def first_model(self) -> LanguageModel:
        return self.build_model(self._weights)

    def read(self, data: Sequence[str], *, labelled: bool) -> TokenWindows:
        if not labelled:
            raise UsageError(_NO_PREDICTIONS)
        return self._windows(files_to_score(data, labelled, corpus_files))

    def read_training(self, data: Sequence[str], *, at_server: bool = False) -> TokenWindows:
        return self._windows(self._training_files(data))

    def read_held_out(self, data: Sequence[str]) -> TokenWindows | None:
        files = find_parts(data, corpus_files).held_out
        return self._windows(files) if files else None

    def read_training_to_score(self, data: Sequence[str]) -> TokenWindows:
        """A sample: scoring all of a corpus could take far longer than the training did."""
        windows = self.read_training(data)
        windows.thin_out(math.ceil(_SCORED_TRAINING_TOKENS / self.spec.context))
        return windows

    def read_by_column(self, data: Sequence[str], name: str) -> tuple[TokenWindows, list[str]]:
        windows = self._windows(self._training_files(data), owner=name)
        return windows, windows.totals.owners

    def examples_of(self, inputs: Any) -> Examples:
        raise UsageError(_NO_PREDICTIONS)

    def owners(self, data: Sequence[str]) -> list[str]:
        return list(map(str, self._training_files(data)))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        ids, weights, _ = targets.unbind(-1)
        return (_nats(outputs, ids) * weights.float()).sum(dim=1).mean()

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        ids, weights, sizes = targets.unbind(-1)
        each = {"nats": _nats(outputs, ids) * (weights > 0), "tokens": weights > 0, "bytes": sizes}
        return {name: values.sum(dim=1) for name, values in each.items()}

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        totals = [means.get(name, 0.0) for name in ("nats", "tokens", "bytes")]
        nats, tokens, size = torch.tensor(totals, dtype=torch.float64)  # these overflow quietly
        loss, bits = nats / tokens, nats / math.log(2)
        figures = {"loss": loss, "perplexity": loss.exp(), "bits_per_byte": bits / size}
        return {name: figure.item() for name, figure in figures.items()}

    def generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> Iterator[str]:
        assert isinstance(model, LanguageModel)
        if SURROGATE.search(prompt):
            raise UsageError("The prompt is not UTF-8 text. Check the terminal's encoding.")
        return continuation(model, self.vocabulary, prompt, sampling)

    def export(self, model: nn.Module, to: str, out: Path) -> None:
        require_extra("lm", "transformers")
        from looseknit.tasks.hugging_face import write_folder

        assert isinstance(model, LanguageModel)
        transformer, vocabulary = model.as_transformers(), self.vocabulary
        for config in (transformer.config, transformer.generation_config):
            config.bos_token_id, config.eos_token_id = vocabulary.opening([])[0], vocabulary.end
        known = self.spec.tokenizer | {"model_max_length": model.longest}
        write_folder(out, transformer, vocabulary.tokenizer, **known)

    def _training_files(self, data: Sequence[str]) -> list[Path]:
        return find_parts(data, corpus_files).to_train()

    def _windows(self, files: Sequence[Path], owner: str | None = None) -> TokenWindows:
        return TokenWindows(
            CorpusFiles(files, self._text, owner), self.vocabulary, self.spec.context
        )


def _nats(logits: Tensor, ids: Tensor) -> Tensor:
    each = cross_entropy(logits.flatten(0, 1).float(), ids.flatten().long(), reduction="none")
    return each.view_as(ids)
