"""DiFacto's syntax: `key=value`, on the command line and in the files that `argfile` names."""

import re
from collections.abc import Iterator, Sequence

from looseknit.errors import UsageError
from looseknit.files.paths import locate, reading

_MOST_BYTES, _MOST_FILES = 1 << 20, 64
_BETWEEN = re.compile(r"(?:\s|#[^\n]*)*+")
_PAIR = re.compile(r'([^\s=#"]+)[ \t]*=[ \t]*(?:"((?:\\"|[^"\n])*+)"|(?!")([^\s#]+)|(?=\s|#|$))')
_WHOLE_ARGUMENT = re.compile(r'(\w+)=([^"=]*)')


def read_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """The last value wins, but the command line wins over any file."""
    # The shell has taken the quotes off a value with a space in it.
    quoted = (
        f'{m[1]}="{m[2]}"' if (m := _WHOLE_ARGUMENT.fullmatch(a)) and m[2] else a for a in arguments
    )
    return _with_files(list(_pairs(" ".join(quoted), "the command line")), [])


def _with_files(pairs: list[tuple[str, str]], opened: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for name in (value for key, value in pairs if key.lower() == "argfile"):
        opened.append(name)
        if len(opened) > _MOST_FILES:
            raise UsageError(f"{name} names itself as argfile, or there are over {_MOST_FILES}.")
        values |= _with_files(list(_pairs(_read(name), name)), opened)
    return values | {key.lower(): value for key, value in pairs if key.lower() != "argfile"}


def _pairs(text: str, source: str) -> Iterator[tuple[str, str]]:
    position = 0
    while (position := next(_BETWEEN.finditer(text, position)).end()) < len(text):
        if not (pair := _PAIR.match(text, position)):
            line = f", line {text.count(chr(10), 0, position) + 1}" if "\n" in text else ""
            word = text[position : position + 60].split()[0]
            raise UsageError(f"{source}{line}: {word!r} is not key=value.")
        yield pair[1], pair[3] or (pair[2] or "").replace('\\"', '"')
        position = pair.end()


def _read(name: str) -> str:
    with reading(locate(name)) as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{name} is over 1 MB, too large for a config file.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
