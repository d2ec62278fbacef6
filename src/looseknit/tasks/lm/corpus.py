"""A corpus as a stream of passages, from plain text, JSON Lines and Parquet."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from looseknit.errors import UsageError, quoted
from looseknit.files.parquet import Parquet, is_parquet
from looseknit.files.paths import find_files, locate, plain_suffix
from looseknit.files.splits import is_note, part_named
from looseknit.files.texts import JSON_SUFFIXES, is_json_lines, read_json_lines, stream_text

_PASSAGE_CHARACTERS = 1 << 14
# Tokenizers part words before a space, or else at a new line, so a cut there changes no token.
_CUTS = [re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=\n\S)", re.DOTALL)]
SURROGATE = re.compile("[\ud800-\udfff]")


class Passage(NamedTuple):
    """A document, or a piece of one that is long."""

    text: str
    """What the model is to predict."""
    prompt: str | None = None
    """What it is given first, if the text is a completion."""
    ends: bool = True
    """If not, the next passage goes on with the same document."""
    owner: str = ""


class CorpusFiles(NamedTuple):
    files: Sequence[Path]
    text: Sequence[str] | None = None
    """The fields to read, if they are not the usual ones."""
    owner: str | None = None
    """The field that tells whose each record is."""

    @property
    def source(self) -> str:
        return ", ".join(map(str, self.files[:3])) + ", ..." * (len(self.files) > 3)

    def passages(self) -> Iterator[Passage]:
        first_of_kind, is_blank = dict[bool, str](), True
        for place, passage in itertools.chain.from_iterable(map(self._read, self.files)):
            first_of_kind.setdefault(passage.prompt is None, place)
            if len(first_of_kind) > 1:
                raise UsageError(
                    f"{first_of_kind[False]} has a prompt and a completion, but "
                    f"{first_of_kind[True]} has text alone. Give data of one kind."
                )
            is_blank = is_blank and not passage.text.strip()
            yield passage
        if is_blank:
            raise UsageError(f"There is no text in {self.source}. Name files that have some.")

    def _read(self, path: Path) -> Iterator[tuple[str, Passage]]:
        """Each with its file and line."""
        if is_parquet(path):
            records = Parquet(path).records(self._may_need)
        elif is_json_lines(path):
            records = read_json_lines(path)
        else:
            self._require_plain(path)
            yield from ((str(path), passage) for passage in _cut(stream_text(path)))
            return
        for line, record in records:
            place = f"{path}, {line}"
            yield from ((place, passage) for passage in self._of_record(record, place))

    def _may_need(self, key: str) -> bool:
        names = [*(self.text or ("text", "prompt", "completion")), self.owner or ""]
        return _plain(key) in map(_plain, names)

    def _of_record(self, record: Mapping[str, Any], place: str) -> Iterable[Passage]:
        owner = str(_field(record, self.owner, place)) if self.owner else ""
        keys = set(map(_plain, record))
        if not self.text and ("completion" in keys or ("prompt" in keys and "text" not in keys)):
            prompt, completion = (_string(record, name, place) for name in ("prompt", "completion"))
            return [Passage(completion, prompt, owner=owner)]
        texts = [_string(record, name, place) for name in self.text or ["text"]]
        return _cut(["\n".join(filter(None, texts))], owner)

    def _require_plain(self, path: Path) -> None:
        if plain_suffix(path) in (".csv", ".tsv"):
            raise UsageError(
                f"{path} is a table. Save it as JSON Lines or Parquet, or, to learn it with its "
                "commas and quotes, end its name in .txt."
            )
        if self.text or self.owner:
            option = "--text" if self.text else "--partition-by"
            raise UsageError(f"{option} is for JSON Lines and Parquet, and {path} is plain text.")


def corpus_files(name: str) -> list[Path]:
    """Any text may be a document, so notes are left out only beside records or named parts."""
    files = find_files([name])
    if files == [locate(name)]:
        if not files[0].is_file():
            raise UsageError(f"{name} is a pipe or a device, and is read twice. Save it first.")
    elif any(plain_suffix(f) in (*JSON_SUFFIXES, ".parquet") or part_named(f.name) for f in files):
        files = [file for file in files if not is_note(file)]
    if not files:
        raise UsageError(f"{name} holds only notes about data. Name the data itself.")
    return files


def _cut(document: Iterable[str], owner: str = "") -> Iterator[Passage]:
    """A tokenizer takes a hundred times the memory of its text, so it gets little at a time."""
    text = ""
    for piece in document:
        text, start = text + piece, 0
        while (most := start + _PASSAGE_CHARACTERS) < len(text):
            cuts = filter(None, (cut.match(text, start, most) for cut in _CUTS))
            end = next((cut.end() for cut in cuts), most)
            yield Passage(text[start:end], ends=False, owner=owner)
            start = end
        text = text[start:]
    if text:
        yield Passage(text, owner=owner)


def _plain(key: str) -> str:
    return key.strip().lower()


def _field(record: Mapping[str, Any], name: str, place: str) -> Any:
    keys = [key for key in record if _plain(key) == _plain(name)]
    if not keys:
        raise UsageError(
            f'{place}: there is no "{name}" among {quoted(", ".join(record))}. '
            'Give "text", or "prompt" and "completion", or name a field with --text.'
        )
    if len(keys) > 1:
        raise UsageError(f"{place}: {' and '.join(map(quoted, keys))} are one name. Keep one.")
    if record[keys[0]] is None:
        raise UsageError(f'{place}: "{name}" is null. Fill it in, or remove the record.')
    return record[keys[0]]


def _string(record: Mapping[str, Any], name: str, place: str) -> str:
    if not isinstance(value := _field(record, name, place), str):
        raise UsageError(f'{place}: "{name}" is {quoted(repr(value))[1:-1]}. Make it a string.')
    if SURROGATE.search(value):
        raise UsageError(f'{place}: "{name}" has half of a surrogate pair. Make it whole.')
    return value
