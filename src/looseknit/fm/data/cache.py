"""Blocks of rows on disk: a file of them for each part of the data, and a manifest written last."""

import contextlib
import json
import os
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from looseknit.errors import InputLostError, UsageError
from looseknit.files.paths import explained, replacing
from looseknit.fm.rows import Rows

_VERSION = 3


class CachedChunk(NamedTuple):
    offset: int
    checksum: int
    size: int


class Cache:
    def __init__(self, folder: Path, source: Any) -> None:
        """`source` is all that the rows depend on, as JSON."""
        self.folder, self._source = folder, json.dumps([_VERSION, source])
        self.blocks: dict[str, list[CachedChunk]] = defaultdict(list)
        self.kinds: dict[str, int] = {}
        """Of the cells that the rows were read from."""
        self._files: dict[str, Any] = {}

    def reopen(self) -> Any:
        """What `commit` was given, or None if there is no whole cache of this source."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads(self._manifest.read_bytes())
            if manifest["source"] == self._source:
                for part, blocks in manifest["blocks"].items():
                    self.blocks[part] = [CachedChunk(*block) for block in blocks]
                    self._files[part] = self._path(part).open("rb")
                    if self._path(part).stat().st_size != manifest["sizes"][part]:
                        raise ValueError
                self.kinds.update(manifest["kinds"])
                return manifest["facts"]
        self.close()
        return None

    def add(self, part: str, rows: Rows) -> None:
        data = rows.as_bytes().data
        with explained(self.folder, "written"):
            if part not in self._files:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._manifest.unlink(missing_ok=True)
                self._path(part).unlink(missing_ok=True)  # another run may still be reading it
                self._files[part] = self._path(part).open("w+b")
            self.blocks[part].append(
                CachedChunk(self._files[part].tell(), zlib.crc32(data), len(data))
            )
            self._files[part].write(data)
            self._files[part].flush()

    def commit(self, facts: Any) -> None:
        sizes = {part: file.tell() for part, file in self._files.items()}
        blocks = {part: self.blocks[part] for part in sizes}
        manifest = {"source": self._source, "blocks": blocks, "sizes": sizes, "facts": facts}
        with replacing(self._manifest) as draft:
            draft.write_text(json.dumps(manifest | {"kinds": self.kinds}))

    def read(self, part: str, block: CachedChunk) -> Rows:
        """Any number of threads may call it."""
        data = np.empty(block.size, np.uint8)
        try:
            with explained(self._path(part), "read"):
                read = os.preadv(self._files[part].fileno(), [data.data], block.offset)
            if read < len(data) or zlib.crc32(data.data) != block.checksum:
                raise UsageError(f"{self._path(part)}, a cache of the rows, is damaged.")
        except UsageError as error:
            with contextlib.suppress(OSError):
                self._manifest.unlink()
            raise InputLostError(str(error)) from None
        return Rows.from_bytes(data)

    def close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):
                file.close()
        self._files.clear()
        self.blocks.clear()

    @property
    def _manifest(self) -> Path:
        return self.folder / "manifest.json"

    def _path(self, part: str) -> Path:
        return self.folder / f"{part}.rows"
