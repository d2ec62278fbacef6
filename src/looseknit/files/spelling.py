"""Telling when two names are one name, typed in two ways."""

import unicodedata


def folded(name: str) -> str:
    """The same whatever the letter case, the Unicode form, or a final full stop."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return plain.rstrip(".") or plain
