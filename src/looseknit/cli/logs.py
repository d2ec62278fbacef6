"""Logs as plain lines on standard error."""

import logging
import sys
import traceback

from looseknit.cluster.placement import find_placement
from looseknit.redaction import without_secrets


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar puts its own in place.
        print(record.getMessage(), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    log = logging.getLogger("looseknit")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)
    sys.excepthook = _print_crash


def _print_crash(kind: object, error: BaseException, trace: object) -> None:
    """Such as one in a user's own task, which was handed the URLs whole."""
    sys.stderr.write(without_secrets("".join(traceback.format_exception(error))))


def leave_data_warnings_to_first_worker() -> None:
    """Every worker reads the same data, and would say the same of it."""
    placement = find_placement()
    logging.getLogger("looseknit.tasks").setLevel(
        logging.ERROR if placement and placement.rank else logging.NOTSET
    )
