"""Fitting the text task to a new run: its columns, classes, tokenizer and architecture."""

import heapq
import logging
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

from looseknit.errors import UsageError, option
from looseknit.files.paths import locate
from looseknit.files.spelling import folded
from looseknit.files.splits import find_parts
from looseknit.tasks.classes import Classes, in_brief, in_order, label_of, read_classes
from looseknit.tasks.task import Begun
from looseknit.tasks.text import models, vocabulary
from looseknit.tasks.text.corpus import Corpus, read_corpus, text_files
from looseknit.tasks.text.encoder import Encoder
from looseknit.tasks.text.labels import require_classes
from looseknit.tasks.text.settings import (
    DEFAULT_MODEL,
    FROM_SCRATCH,
    TextColumns,
    TextSettings,
    TextSpec,
    Truncation,
)
from looseknit.tasks.text.task import TOKENIZER, TextTask

log = logging.getLogger(__name__)

_DEFAULT_VOCABULARY = 11_682
_USUAL_LENGTH, _MOST_LENGTH = 512, 4096  # by default


def create_text_task(
    settings: TextSettings,
    public: Sequence[str],
    private: Sequence[str] = (),
    server_truncation: Truncation | None = None,
    begun: Begun = None,
) -> TextTask:
    columns = TextColumns(**settings.model_dump(include=set(TextColumns.model_fields)))
    corpora: list[list[Corpus]] = [[], []]
    for read, data in zip(corpora, (public, private), strict=True):
        for path in find_parts(data, text_files).sample:
            read.append(corpus := read_corpus(path, columns, labelled=True))
            columns = corpus.columns or columns
    _announce_columns(columns, settings, both := corpora[0] + corpora[1])
    classes = read_classes(settings.labels) if settings.labels else _find_classes(both)
    log.info("%d classes: %s.", len(classes.names), in_brief(classes.names))
    model, id_map = settings.model or DEFAULT_MODEL, None
    if model == FROM_SCRATCH:
        if settings.lora:
            raise UsageError("--lora is for a pretrained --model, and albert starts from scratch.")
        architecture, tokenizer, id_map = _from_scratch(settings, *corpora)
    else:
        for name in settings.model_dump(include={"vocab", "vocab_size"}, exclude_none=True):
            raise UsageError(f"{option(name)} is for --model albert: {model} has its own.")
        architecture, tokenizer = models.fetch(model)
    files = {TOKENIZER: tokenizer.to_str(), vocabulary.ID_MAP: "\n".join(map(str, id_map or ()))}
    if begun:
        length, truncation = begun["max_length"], begun["truncation"]
    else:
        length, truncation = _cut(settings, architecture, Encoder(tokenizer, None), corpora[0])
    spec = TextSpec(
        model=model,
        classes=classes.names,
        codes=classes.codes,
        columns=columns,
        max_length=length,
        truncation=truncation,
        server_truncation=server_truncation or ("ends" if truncation == "ends" else "head"),
        maps_ids=id_map is not None,
        architecture=architecture,
        lora=settings.lora,
    )
    return TextTask(spec, files.__getitem__, resumes=bool(begun))


def _announce_columns(columns: TextColumns, given: TextSettings, corpora: list[Corpus]) -> None:
    if any(corpus.columns for corpus in corpora):
        log.info("Label: column %s. Text: %s.", columns.label, ", ".join(columns.text or ()))
    elif corpora:
        for name in given.model_dump(include=set(TextColumns.model_fields), exclude_none=True):
            raise UsageError(f"{option(name)} is for tables, and {corpora[0].path} is not one.")


def _find_classes(corpora: list[Corpus]) -> Classes:
    if not corpora:
        raise UsageError("The server needs the classes. Give --labels FILE, --val or DATA.")
    require_classes(corpora)
    labels = in_order(label_of(label) for corpus in corpora for label in set(corpus.labels or ()))
    spellings = {folded(label): label for label in labels if label}
    rows = sum(len(corpus.texts) for corpus in corpora)
    if len(spellings) < 2 or len(spellings) > max(rows / 2, 20):
        raise UsageError(
            f"{corpora[0].path} has {len(spellings):,} different labels in {rows:,} rows. "
            "Check --label, or list the classes with --labels FILE."
        )
    return Classes(in_order(spellings.values()), [])


def _from_scratch(
    settings: TextSettings, public: list[Corpus], private: list[Corpus]
) -> tuple[dict[str, Any], Tokenizer, list[int] | None]:
    size, id_map = settings.vocab_size, None
    if settings.vocab:
        tokens, id_map = vocabulary.read_vocabulary(locate(settings.vocab))
        needed = max(id_map) + 1 if id_map else len(tokens)
        if (size := size or needed) < needed:
            raise UsageError(
                f"{settings.vocab} needs a --vocab-size of {needed}, and it is {size}."
            )
    elif public or private:
        if not public:
            log.warning(
                "The vocabulary is built from the clients' text, which a real server never sees. "
                "To simulate one faithfully, give --vocab, --server-data or --val."
            )
        size, texts = size or _DEFAULT_VOCABULARY, (t for c in public or private for t in c.texts)
        tokens = vocabulary.build_vocabulary(texts, size)
    else:
        raise UsageError("albert needs a vocabulary. Give --vocab, or the server text of its own.")
    return models.SMALL_ALBERT | {"vocab_size": size}, vocabulary.wordpiece(tokens), id_map


def _cut(
    settings: TextSettings, architecture: dict[str, Any], encoder: Encoder, public: list[Corpus]
) -> tuple[int, Truncation]:
    """A batch is only as long as its longest text, so room that no text needs costs nothing.

    Clients' texts are not measured: the length is published.
    """
    most = models.most_tokens(architecture)
    if (settings.max_length or 0) > most:
        raise UsageError(f"--max-length is {settings.max_length}, and the model takes {most}.")
    if settings.max_length:
        return settings.max_length, settings.truncation or "head"
    texts, most = [text for corpus in public for text in corpus.texts], min(most, _MOST_LENGTH)
    if not texts:
        return min(most, _USUAL_LENGTH), settings.truncation or "ends"
    # A hundredth may be cut, or one book among letters would fill the memory.
    top = heapq.nlargest(len(texts) // 100 + 1, texts, len)
    own = len(encoder.before) + len(encoder.after)
    longest, long = (own + len(ids) for ids in encoder.encode([top[0], top[-1]], most + 1))
    length = min(most, max(long, _USUAL_LENGTH))
    if longest <= length:  # `transformers.pipeline` can only keep the head
        return length, settings.truncation or "head"
    log.info("Texts of over %d tokens are cut. See --max-length and --truncation.", length)
    return length, settings.truncation or "ends"
