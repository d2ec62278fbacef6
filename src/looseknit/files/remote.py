"""Paths at URLs, through fsspec. Each client finds its own credentials and settings."""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import fsspec

from looseknit.errors import UsageError, how_to_install
from looseknit.redaction import LOGIN, lost_its_secrets, without_secrets

_URL = re.compile(r"([a-z][a-z0-9]+)://", re.IGNORECASE)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_HADOOP = {"hdfs", "viewfs"}
"""A file that is being written there is visible, so it is written under another name."""
_CLIENTS = {"botocore", "aiobotocore", "aiohttp", "gcsfs", "google", "paramiko", "ftplib"}
_WEB_VERSIONS = ("ETag", "Content-MD5", "Digest", "Last-Modified")
_THIS_PROCESS = os.urandom(8).hex()


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def is_remote(path: object) -> bool:
    return hasattr(path, "fs")


def path_at(url: str) -> Any:
    from looseknit.files.remote_path import RemotePath

    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme == "file":
        return Path(rest)
    if lost_its_secrets(url):
        raise UsageError(
            f"{url} needs its password or token, which a run does not store. To resume a run, "
            "give the command that began it again."
        )
    if scheme in _HADOOP:
        from looseknit.files.hadoop import register

        register()
    address = f"{scheme}://{rest}"
    if scheme in ("http", "https"):  # people paste passwords as they are
        address = LOGIN.sub(lambda login: quote(login[0], safe="%:"), address, count=1)
    try:
        fsspec.get_filesystem_class(scheme)
        path = RemotePath(address, use_listings_cache=False)  # other workers write too
        str(path)  # only now is it parsed
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        remedy = how_to_install(extra) if extra else error
        raise UsageError(f"{url} needs a package that is missing. {remedy}") from None
    except ValueError as error:
        # The reason may quote a piece of a password, which no longer looks like one.
        reason = error if without_secrets(url) == url else "check its scheme, and escape its login"
        raise UsageError(f"{url} is not a path that can be opened: {reason}.") from None
    if scheme in _EXTRAS and LOGIN.search(url):
        raise UsageError(f"{url} has a login. Give it to the {scheme} client, in its variables.")
    return path


def system_of(path: Any) -> tuple[Any, str]:
    """The fsspec file system, and the path's name in it."""
    if is_remote(path):
        return path.fs, path.path
    return fsspec.filesystem("file"), str(path.absolute())  # or fsspec would expand a ~


def version_of(path: Any) -> str:
    system, name = system_of(path)
    if not (is_remote(path) and path.is_web):
        return str(system.ukey(name))
    facts = system.info(name)  # fsspec's own key takes it that a web page never changes
    marks = [facts[key] for key in _WEB_VERSIONS if key in facts] or _THIS_PROCESS
    place = re.sub(r"//[^/]*@", "//", name, count=1)
    return hashlib.sha256(ascii([place, facts["size"], marks]).encode()).hexdigest()


def remove_tree(path: Any) -> None:
    """File by file, because fsspec's `rm` takes run[1] for a pattern that matches run1."""
    found = path.fs.find(path.path, withdirs=True, detail=True)
    folders = {name for name, facts in found.items() if facts["type"] == "directory"}
    for name in sorted(found.keys() - folders):
        path.fs.rm_file(name)
    for name in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # in a store of objects it went with its last file
            path.fs.rmdir(name)


def upload(source: Path, path: Any) -> None:
    """It appears whole or not at all."""
    if path.protocol in _HADOOP:
        draft = path.with_name(f".{path.name}.part")
        path.fs.makedirs(path.parent.path, exist_ok=True)
        try:
            path.fs.put_file(str(source), draft.path)
            path.fs.mv(draft.path, path.path)
        finally:
            draft.unlink(missing_ok=True)
    else:
        path.fs.put_file(str(source), path.path)


def is_clients(error: BaseException) -> bool:
    """Whether a store's client raised it. Theirs have no base class in common."""
    return type(error).__module__.partition(".")[0] in _CLIENTS
