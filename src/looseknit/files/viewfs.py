"""viewfs://, Hadoop's table of mounts over several name nodes, which fsspec does not know."""

from typing import Any

import fsspec
from fsspec.implementations.arrow import HadoopFileSystem
from upath.implementations.hdfs import HDFSPath
from upath.registry import register_implementation


class ViewFileSystem(HadoopFileSystem):  # type: ignore[misc]
    protocol = "viewfs"

    def __init__(self, host: str = "", **options: Any) -> None:
        super().__init__(f"viewfs://{host}", **options)  # libhdfs takes a host with its scheme


def register() -> None:
    fsspec.register_implementation("viewfs", ViewFileSystem, clobber=True)
    register_implementation("viewfs", HDFSPath, clobber=True)
