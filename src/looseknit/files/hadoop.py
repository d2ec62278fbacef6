"""hdfs://, and viewfs://, a table of mounts over several name nodes, which fsspec does not know."""

import posixpath
from typing import Any

import fsspec
from fsspec.implementations.arrow import HadoopFileSystem
from upath.implementations.hdfs import HDFSPath
from upath.registry import register_implementation


class _Hdfs(HadoopFileSystem):  # type: ignore[misc]
    @classmethod
    def _parent(cls, path: str) -> str:  # UPath calls it on the class, where fsspec's fails
        return posixpath.dirname(cls._strip_protocol(path).rstrip("/")) or "/"


class _Viewfs(_Hdfs):
    protocol = "viewfs"

    def __init__(self, host: str = "", **options: Any) -> None:
        super().__init__(f"viewfs://{host}", **options)  # libhdfs takes a host with its scheme


def register() -> None:
    for system in (_Hdfs, _Viewfs):
        fsspec.register_implementation(system.protocol, system, clobber=True)
        register_implementation(system.protocol, HDFSPath, clobber=True)
