"""`looseknit report`."""

import logging

from looseknit.errors import UsageError
from looseknit.files.paths import replacing
from looseknit.runs.folder import RunFolder

log = logging.getLogger(__name__)


def report(*runs: str, out: str = "report.html") -> None:
    """Write one HTML page on runs, finished or not: learning, workers, traffic and failures.

    Args:
        runs: Folders that training wrote. Their curves are overlaid.
        out: The file to write.
    """
    if not runs:
        raise UsageError("Name one or more run folders.")
    from looseknit.report.history import read_history
    from looseknit.report.page import page_of

    page = page_of([read_history(run) for run in runs])
    for run in runs:
        path = RunFolder.at(run).outside(out)
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    log.info("The report is in %s", out)
