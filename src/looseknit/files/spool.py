"""Room on this machine's disk for what is too large to hold in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from looseknit.files.paths import explained


@contextmanager
def spooling() -> Iterator[IO[bytes]]:
    """A file to fill, which stays open if the block ends well.

    It has no name, so it is gone once it is closed or its process is killed.
    """
    with explained(f"A file in {tempfile.gettempdir()} (TMPDIR)", "written"), ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        yield file
        file.flush()
        stack.pop_all()
