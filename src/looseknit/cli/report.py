"""`looseknit report`."""

import logging

from looseknit.errors import UsageError
from looseknit.files.endings import require_ending
from looseknit.files.outputs import claiming
from looseknit.files.paths import replacing
from looseknit.runs.folder import RunFolder

log = logging.getLogger(__name__)


def report(*runs: str, out: str = "report.html", overwrite: bool = False) -> None:
    """Write one HTML page on runs, finished or not: learning, workers, traffic and failures.

    Args:
        runs: Folders that training wrote. Their curves are overlaid.
        out: The file to write.
        overwrite: Replace a file that is not an earlier report, as it was written.
    """
    if not runs:
        raise UsageError("Name one or more run folders.")
    from looseknit.report.history import read_history
    from looseknit.report.page import page_of

    for run in runs:
        path = RunFolder.at(run).outside(out)
    require_ending(path, "HTML", ".html", ".htm")
    with claiming(path, "report", overwrite):
        page = page_of([read_history(run) for run in runs])
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    log.info("The report is in %s", out)
