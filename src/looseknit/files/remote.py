"""Paths at URLs, through fsspec. Each client finds its own credentials and settings."""

import re
from pathlib import Path
from typing import Any

import fsspec

from looseknit.errors import UsageError

_URL = re.compile(r"([a-z][a-z0-9]+)://", re.IGNORECASE)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_HADOOP = {"hdfs", "viewfs"}
"""A file that is being written there is visible, so it is written under another name."""
_CLIENTS = {"botocore", "aiobotocore", "aiohttp", "gcsfs", "google"}


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def is_remote(path: object) -> bool:
    return hasattr(path, "fs")


def path_at(url: str) -> Any:
    from upath import UPath

    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme == "file":
        return Path(rest)
    if scheme in _HADOOP:
        from looseknit.files.hadoop import register

        register()
    try:
        fsspec.get_filesystem_class(scheme)
        return UPath(f"{scheme}://{rest}", use_listings_cache=False)  # other workers write too
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        remedy = f"In looseknit's folder, run: pip install '.[{extra}]'" if extra else error
        raise UsageError(f"{url} needs a package that is missing. {remedy}") from None
    except ValueError as error:
        raise UsageError(f"{url} is not a path that can be opened: {error}.") from None


def system_of(path: Any) -> tuple[Any, str]:
    """The fsspec file system, and the path's name in it."""
    return (path.fs, path.path) if is_remote(path) else (fsspec.filesystem("file"), str(path))


def upload(source: Path, path: Any) -> None:
    """It appears whole or not at all."""
    if path.protocol in _HADOOP:
        draft = path.with_name(f".{path.name}.part")
        path.fs.makedirs(path.parent.path, exist_ok=True)
        path.fs.put_file(str(source), draft.path)
        path.fs.mv(draft.path, path.path)
    else:
        path.fs.put_file(str(source), path.path)


def is_clients(error: BaseException) -> bool:
    """Whether a store's client raised it. Theirs have no base class in common."""
    return type(error).__module__.partition(".")[0] in _CLIENTS
