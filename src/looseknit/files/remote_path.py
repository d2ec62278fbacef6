"""A path at a URL. Unlike fsspec, it never takes its own name for a pattern."""

import contextlib
import glob
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, Self

from upath.extensions import ProxyUPath

from looseknit.files.paths import MissingError, explained, retried


class RemotePath(ProxyUPath):
    __slots__ = ()

    def __str__(self) -> str:
        """A URL that opens it again: UPath's leaves out the host of FTP, SFTP and Hadoop."""
        options = self.storage_options
        if not (host := options.get("host")):
            return super().__str__()
        user = options.get("username") or options.get("user")
        login = ":".join(filter(None, (user, options.get("password"))))
        port = f":{options['port']}" if options.get("port") else ""
        return f"{self.protocol}://{login}{'@' if login else ''}{host}{port}{self.path}"

    @property
    def is_web(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def parts(self) -> Sequence[str]:
        """Without the query, which would hide the ending, and may be secret."""
        return type(self)(self.path.partition("?")[0]).parts if self._has_query else super().parts

    @property
    def name(self) -> str:
        return self.parts[-1] if self._has_query else super().name

    @property
    def _has_query(self) -> bool:
        return self.is_web and "?" in self.path

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    def resolve(self, strict: bool = False) -> Self:
        """UPath's would ask a web server, and follow it to a URL with no login."""
        return self if self.is_web else super().resolve(strict)

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return super().exists() if self.is_web else self._kind() is not None

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return super().is_file() if self.is_web else self._kind() == "file"

    def _kind(self) -> str | None:
        """fsspec's own questions answer no when the store is out of reach, or refuses."""

        def ask() -> str | None:
            with contextlib.suppress(MissingError), explained(str(self), "reached"):
                return str(self.fs.info(self.path)["type"])
            return None

        return retried(self, ask)  # type: ignore[arg-type]

    def glob(self, pattern: str, **_: Any) -> Iterator[Self]:
        own = self.path.rstrip("/")
        for found in self.fs.glob(f"{own if self.is_web else glob.escape(own)}/{pattern}"):
            yield self / found.removeprefix(own).lstrip("/")

    def unlink(self, missing_ok: bool = False) -> None:
        if self.exists():
            self.fs.rm_file(self.path)
        elif not missing_ok:
            raise FileNotFoundError(str(self))
