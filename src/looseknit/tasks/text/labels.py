"""Refusing labels that are not classes: amounts, several labels in one cell, and a stray header."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

from looseknit.errors import UsageError, quoted
from looseknit.files.columns import plain
from looseknit.files.header import MISSING
from looseknit.tasks.classes import USUAL_LABELS
from looseknit.tasks.text.columns import USUAL_TEXTS
from looseknit.tasks.text.corpus import Corpus

_AMOUNT = re.compile(r"[-+]?[$€£]?(?=[.,]?\d)\d*(?P<fraction>[.,]\d+)?(e[-+]?\d+)? ?[%€]?")
_NAME_OF_AN_AMOUNT = re.compile(r"score|rating|price|amount|salary|(^|_)age$")
_MOST_GRADES, _MOST_WHOLE_GRADES = 5, 20
_LIST = re.compile(r"""\[.*(,|['"\d] +['"\d]).*\]|[({].*,.*[)}]|__label__.*__label__.*""")


def require_classes(corpora: Sequence[Corpus]) -> None:
    labels = {plain(label) for corpus in corpora for label in set(corpus.labels or ())}
    labels -= set(MISSING)
    for corpus in corpora if labels & set(USUAL_LABELS) else ():
        for row, (label, text) in enumerate(zip(corpus.labels or (), corpus.texts, strict=False)):
            if plain(label) in USUAL_LABELS and plain(text) in USUAL_TEXTS:
                place = f"{corpus.path}, {corpus.place(row)}"
                raise UsageError(f"{place}: it is a header, among the rows. Remove it.")
    columns = corpora[0].columns
    if amounts := _amounts(labels, columns.label or "" if columns else ""):
        commas = ", or else several labels" * any("," in label for label in amounts)
        cause = f"is an amount{commas}, and `train text` learns classes, not scores"
        _refuse(corpora, amounts, f"{cause}. Round the amounts into a few grades")
    several = set(filter(_LIST.fullmatch, labels)) or _listed(labels)
    if several := several or _joined(labels, r"\s*[/+&#]\s*") or _joined(labels, r"\s+"):
        cause = "holds several labels, and `train text` gives each text one class"
        _refuse(corpora, several, f"{cause}. Keep one label a row, or train a model for each")


def _amounts(labels: set[str], column: str) -> set[str]:
    numbers = list(map(_AMOUNT.fullmatch, labels))
    if len(labels) <= _MOST_GRADES or not all(numbers):
        return set()
    fractions = {n[0] for n in numbers if n and (n["fraction"] or "").strip(".,0")}
    is_named = len(labels) > _MOST_WHOLE_GRADES and _NAME_OF_AN_AMOUNT.search(column)
    return fractions or (labels if is_named else set())


def _listed(labels: set[str]) -> set[str]:
    """Those that list others. The parts of a name such as "Arts, Crafts" occur nowhere apart."""
    parts = {label: set(re.split(r"\s*[,;|]\s*", label)) - {""} for label in labels}
    holders = defaultdict[str, set[str]](set)
    for label in labels:
        for part in parts[label]:
            holders[part].add(label)

    def is_list(label: str) -> bool:
        if parts[label] & labels and ", " not in label:  # which is prose, as in "Yes, often"
            return True
        rarest_first = sorted((holders[part] for part in parts[label]), key=len)
        return not all(a <= b for a, b in itertools.pairwise(rarest_first))  # a hierarchy nests

    return _if_most([label for label in labels if len(parts[label]) > 1], is_list)


def _joined(labels: set[str], separator: str) -> set[str]:
    """Names often have these separators, so every part must be a label of its own."""
    parts = {label: set(re.split(separator, label)) - {""} for label in labels}
    return _if_most([x for x in labels if len(parts[x]) > 1], lambda x: parts[x] <= labels)


def _if_most(labels: list[str], holds: Callable[[str], bool]) -> set[str]:
    found = set(filter(holds, labels))
    return found if 2 * len(found) > len(labels) else set()


def _refuse(corpora: Sequence[Corpus], labels: set[str], problem: str) -> NoReturn:
    corpus, row, label = next(
        (corpus, row, label)
        for corpus in corpora
        for row, label in enumerate(corpus.labels or ())
        if plain(label) in labels
    )
    raise UsageError(
        f"{corpus.path}, {corpus.place(row)}: {quoted(label)} {problem}. "
        "If each is truly a class, list them with --labels FILE."
    )
