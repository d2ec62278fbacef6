"""The last mean, kept on disk: a loop that validates and then ends asks for the same one twice."""

import contextlib
from typing import IO

from looseknit.errors import UsageError
from looseknit.files.spool import spooling
from looseknit.replica import Weights
from looseknit.replica.tensor_file import read_header, serialize


class LastMean:
    def __init__(self) -> None:
        self.source = ""
        """What it is the mean of; empty if none is kept."""
        self._file: IO[bytes] | None = None

    def keep(self, mean: Weights, source: str) -> None:
        self.close()
        with contextlib.suppress(UsageError):  # with no room, it is only sent again
            with spooling() as file:
                file.writelines(serialize({str(i): t for i, t in enumerate(mean.tensors())}))
            self._file, self.source = file, source

    def copy_to(self, out: Weights) -> None:
        assert self._file is not None
        stored = read_header(self._file)
        for index, tensor in enumerate(out.tensors()):
            stored[str(index)].copy_to(tensor)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self.source = None, ""
