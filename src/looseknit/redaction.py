"""Taking the secrets out of URLs, wherever text leaves the program: files, errors and logs."""

import logging
import re
from typing import Any, TypeVar

Value = TypeVar("Value")

HIDDEN = "***"

# The name goes too, as it may be the token. A password may hold an unescaped @, space or slash.
LOGIN = re.compile(
    r"""(?<=://) (?: [^\s/?#:\[]* : [^\s/]* (?=@)
                   | [^\s/?#:@\[]* : (?! \d*(?:[\s/?#]|\Z) ) (?: [^\n/]* | \S*? ) (?=@) )
      | (?<=looseknit://) [\w-] [^\s@]*
      | (?: (?<=http://) | (?<=https://) ) [^\s/?#]+ (?=@)""",
    re.VERBOSE | re.IGNORECASE,
)
_QUERY = re.compile(r"""(://[^\s?]*\?)([^\s"]*[^\s"'.,:;)>])""")
_SECRET_NAME = re.compile(
    r"sig|token|key|secret|pass|pwd|auth|cred|session|jwt|hmac|policy|expires"
    r"|^x-(amz|goog)-|^(code|sas|se|st|pw)$",  # a URL that is signed again has other times too
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"[A-Za-z0-9]{16}|[\w%+/=-]{32}")


def without_secrets(value: Value) -> Value:
    """A text, or a JSON value, with `HIDDEN` for the logins and tokens of its URLs."""
    plain: Any = value
    if isinstance(value, str) and "://" in value:
        plain = _QUERY.sub(_without_tokens, LOGIN.sub(HIDDEN, value))
    elif isinstance(value, dict):
        plain = {without_secrets(key): without_secrets(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        plain = [without_secrets(item) for item in value]
    return plain


def lost_its_secrets(url: str) -> bool:
    return bool(re.search(rf"://{re.escape(HIDDEN)}@|\?(.*[=&])?{re.escape(HIDDEN)}", url))


def redact_logs() -> None:
    """Our own records only. A filter would not do: it sees no record of a logger's children."""
    make = logging.getLogRecordFactory()

    def redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if str(record.name).startswith("looseknit") and "://" in (text := record.getMessage()):
            record.msg, record.args = without_secrets(text), ()
        return record

    logging.setLogRecordFactory(redacted)


def _without_tokens(url: re.Match[str]) -> str:
    fields = []
    for field in url[2].split("&"):
        name, equals, value = field.partition("=")
        if _SECRET_VALUE.search(name) and not value.strip("="):
            field = HIDDEN
        elif equals and (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value)):
            field = f"{name}={HIDDEN}"
        fields.append(field)
    return url[1] + "&".join(fields)
