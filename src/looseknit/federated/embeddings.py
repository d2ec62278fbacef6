"""Embedding tables. A row changes only if its word is used, so learning one shows the words."""

import logging
from collections.abc import Iterator
from typing import Literal

from torch import nn

from looseknit.errors import UsageError, quoted
from looseknit.tasks.lm.settings import BYTES_ALONE
from looseknit.tasks.task import FullTask

log = logging.getLogger(__name__)

Choice = Literal["frozen", "learned"] | None

FEWEST_WORDS = 32  # a smaller table may be as long as the list of classes by chance


def freeze_embeddings(model: nn.Module, choice: Choice) -> list[str]:
    """By default, those that are pretrained. Returns the tables that are still to be learned."""
    pretrained = {
        module
        for part in model.modules()
        if getattr(part, "name_or_path", "")  # Transformers notes where weights came from
        for module in part.modules()
    }
    learned = []
    for name, table in list(_tables(model)):
        if choice == "frozen" or (choice is None and table in pretrained):
            table.requires_grad_(False)
        elif any(parameter.requires_grad for parameter in table.parameters()):
            learned.append(name or "the model")
    return learned


def has_embeddings(model: nn.Module) -> bool:
    return any(_tables(model))


def require_hidden_words(task: FullTask, learned: list[str], deployed: bool) -> None:
    """For tables that would be learned with no noise, though the user has not asked for that."""
    description = task.describe()
    is_bytes = description["name"] == "lm" and description["shape"].get("vocab_size") == BYTES_ALONE
    if not learned or is_bytes:
        return
    danger = (
        f"{quoted(learned[0])} is a table of embeddings that is not pretrained, and the rows that "
        "change would show each site which words or codes the others have."
    )
    refuse_to_show_words(danger, "Use a pretrained model, --embeddings frozen or", deployed)


def refuse_to_show_words(danger: str, remedy: str, deployed: bool) -> None:
    """A simulation has nobody to show them to, and only warns."""
    if deployed:
        raise UsageError(
            f"{danger} {remedy} --dp-epsilon; or if the sites accept that, --embeddings learned."
        )
    log.warning("%s `fed serve` will ask for --embeddings.", danger)


def _tables(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """With a language model's last layer, which has a row for each word too."""
    modules = list(model.named_modules())
    tables = {n: m for n, m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    yield from tables.items()
    words = max((table.num_embeddings for table in tables.values()), default=0)
    for name, module in [(n, m) for n, m in modules if isinstance(m, nn.Linear)][-1:]:
        if module.out_features == words >= FEWEST_WORDS:
            yield name, module
