"""Logs as plain lines on standard error."""

import logging
import sys

from looseknit.cluster.placement import find_placement


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar puts its own in place.
        print(record.getMessage(), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    log = logging.getLogger("looseknit")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


def leave_data_warnings_to_first_worker() -> None:
    """Every worker reads the same data, and would say the same of it."""
    placement = find_placement()
    logging.getLogger("looseknit.tasks").setLevel(
        logging.ERROR if placement and placement.rank else logging.NOTSET
    )
