"""Fitting the language task to a new run: its vocabulary, its model's shape and its context."""

import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import tokenizers

from looseknit.errors import UsageError, option, require_extra
from looseknit.files.cache import cached
from looseknit.files.paths import locate
from looseknit.files.splits import find_parts
from looseknit.files.texts import read_lines
from looseknit.tasks.lm.corpus import CorpusFiles, corpus_files
from looseknit.tasks.lm.settings import (
    BYTES_ALONE,
    FROM_SCRATCH,
    GptShape,
    LmSettings,
    LmSpec,
    PretrainedShape,
)
from looseknit.tasks.lm.task import LmTask
from looseknit.tasks.lm.vocabulary import END, Vocabulary, learn_vocabulary

log = logging.getLogger(__name__)

_VOCAB_SIZE, _CONTEXT, _PRETRAINED_CONTEXT = 4096, 128, 256


def create_lm_task(settings: LmSettings, public: Sequence[str], private: Sequence[str]) -> LmTask:
    """Neither clients' text nor held-out text has a part in it: the vocabulary goes to everyone."""
    if (name := settings.model or FROM_SCRATCH) != FROM_SCRATCH:
        return _pretrained(settings, name)
    of_clients = {file.resolve() for file in find_parts(private, corpus_files).train}
    files = find_parts(public, corpus_files).require_train()
    return _from_scratch(settings, [file for file in files if file.resolve() not in of_clients])


def _from_scratch(settings: LmSettings, public: Sequence[Path]) -> LmTask:
    if settings.lora:
        raise UsageError("--lora adapts a pretrained model. Give one with --model.")
    special, saved = {"bos_token": END, "eos_token": END}, _choose_vocabulary(settings, public)
    size = Vocabulary(saved, special, settings.vocab or "The vocabulary").size
    given = settings.model_dump(include={"layers", "width"}, exclude_none=True)
    shape = GptShape(vocab_size=size, **given)
    return _task(settings, shape, settings.context or _CONTEXT, saved, special)


def _pretrained(settings: LmSettings, name: str) -> LmTask:
    require_extra("lm", "transformers")
    from looseknit.tasks import hugging_face
    from looseknit.tasks.lm import pretrained

    for key in settings.model_dump(
        include={"layers", "width", "vocab", "vocab_size"}, exclude_none=True
    ):
        raise UsageError(f"{option(key)} is for --model {FROM_SCRATCH}: {name} has its own.")
    config, saved, special = pretrained.fetch(name)
    most = pretrained.longest_context(hugging_face.config_of(config))
    if (context := settings.context or min(_PRETRAINED_CONTEXT, most)) > most:
        raise UsageError(f"--context is {context}, and {name} takes {most} at most.")
    shape = PretrainedShape(config=config, lora=settings.lora)
    return _task(settings, shape, context, saved, special)


def _task(
    settings: LmSettings,
    shape: GptShape | PretrainedShape,
    context: int,
    saved: str,
    special: dict[str, str],
) -> LmTask:
    spec = LmSpec(
        shape=shape,
        context=context,
        activation_checkpointing=bool(settings.activation_checkpointing),
        text=settings.text,
        tokenizer=special,
        tokenizer_checksum=zlib.crc32(saved.encode()),
    )
    return LmTask(spec, lambda _: saved, weights=settings.model)


def _choose_vocabulary(settings: LmSettings, public: Sequence[Path]) -> str:
    if settings.vocab:
        if settings.vocab_size:
            raise UsageError("--vocab-size has no effect with --vocab. Give one of them.")
        return "\n".join(read_lines(locate(settings.vocab)))
    size = settings.vocab_size or (_VOCAB_SIZE if public else BYTES_ALONE)
    if not public:
        remedy = "For longer ones, give --vocab, or the server text of its own."
        if size > BYTES_ALONE:
            raise UsageError(f"--vocab-size cannot be met from the clients' text. {remedy}")
        log.info("Tokens are single bytes, so that they tell nothing of the clients. %s", remedy)
    if size == BYTES_ALONE:
        return learn_vocabulary([], size)
    corpus = CorpusFiles(public, settings.text)

    def write(file: IO[bytes]) -> None:
        file.write(learn_vocabulary(corpus.passages(), size).encode())

    # Not in `write`: any worker may be the one that learns it, and only the first is heard.
    log.info("The vocabulary is learned from %s.", corpus.source)
    key = ("vocabulary", tokenizers.__version__, corpus.text, size)
    return cached("lm", corpus.files, key, write).read_text(encoding="utf-8")
