"""WordPiece tokenizers for a model from scratch: from a vocab.txt, or built from texts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from looseknit.errors import UsageError, quoted
from looseknit.files.texts import read_lines
from looseknit.tasks.text.encoder import pieces

ID_MAP = "vocab_map_ids.txt"

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LONGEST_ENDING = 4
_MOST_IDS = 1 << 20


def wordpiece(tokens: Sequence[str]) -> Tokenizer:
    """A token's id is its position. Text is lower-cased, unless the tokens have capitals."""
    ids = {token: position for position, token in enumerate(tokens)}
    cased = sum(token != token.lower() and token[0] not in "[<" for token in ids) > len(ids) / 20
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=not cased)  # it parts Chinese too
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(
        ("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"])
    )
    return tokenizer


def build_vocabulary(texts: Iterable[str], size: int) -> list[str]:
    """The commonest characters, endings and words.

    The trainer in `tokenizers` breaks ties by chance, and workers must agree.
    """
    tokenizer, words = wordpiece(_SPECIAL), Counter[str]()
    for text in (piece for whole in texts for piece in pieces(whole)):
        parted = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))
        words.update(word for word, _ in parted)
    characters, endings = Counter[str](), Counter[str]()
    for word, count in words.items():
        for position, character in enumerate(word):
            characters["##" * (position > 0) + character] += count
        endings.update(f"##{word[-n:]}" for n in range(2, min(_LONGEST_ENDING + 1, len(word) - 2)))

    def commonest(counts: Counter[str], least: int) -> list[str]:
        return sorted((t for t in counts if counts[t] >= least), key=lambda t: (-counts[t], t))

    tokens = commonest(characters, 1)[: size // 2] + commonest(endings, 5)[: size // 20]
    return list(dict.fromkeys([*_SPECIAL, *tokens, *commonest(words, 2)]))[:size]


def read_vocabulary(path: Path) -> tuple[list[str], list[int] | None]:
    """The tokens, and the id of each if there is a map beside them."""
    tokens = _entries(path)
    for token in _SPECIAL[1:4]:
        if token not in tokens:
            raise UsageError(f"{path} has no line {token}. It must be a WordPiece vocabulary.")
    if not (beside := path.parent / ID_MAP).exists():
        return tokens, None
    ids = parse_ids(_entries(beside), str(beside))
    if len(ids) != len(tokens):
        raise UsageError(f"{beside} has {len(ids)} lines, and {path} has {len(tokens)}.")
    return tokens, ids


def parse_ids(lines: Sequence[str], source: str) -> list[int]:
    for number, line in enumerate(lines, start=1):
        if not line.isdecimal() or len(line) > 7 or int(line) >= _MOST_IDS:
            raise UsageError(f"{source}, line {number}: {quoted(line)} is not an id below 2**20.")
    return list(map(int, lines))


def _entries(path: Path) -> list[str]:
    lines = [line.strip(" \t") for line in read_lines(path)]
    while lines and not lines[-1]:
        lines.pop()
    return lines
