"""A site's answers on their way out, and its reasons to leave."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.joining.connection import Connection, DeclinedError
from looseknit.federated.joining.heartbeat import ClientHeartbeat
from looseknit.federated.joining.record import Record
from looseknit.federated.messages import Payload

log = logging.getLogger(__name__)


@dataclass
class Exchange:
    connection: Connection
    heartbeat: ClientHeartbeat
    _answer: tuple[str, Payload] | None = None
    """Kept, so that a failed upload does not mean doing the work again."""

    def answer(
        self, instruction: Payload, round: int, reply: Callable[[], Payload], record: Record
    ) -> None:
        step = str(instruction.fields["step"])
        try:
            if not self._answer or self._answer[0] != step:
                self.heartbeat.step = step
                self._answer = step, reply()
            answer = self._answer[1]
            record.note_sending(round, instruction, answer, body := answer.encode())
            self.connection.request("answer", 1 << 16, "POST", body, round=round, step=step)
        except DeclinedError as error:
            log.warning("Round %d: this site is refused: %s.", round, error)
        finally:
            self.heartbeat.step = ""

    @contextlib.contextmanager
    def leaving_on_a_mistake(self, why: str) -> Iterator[None]:
        """The server is told only that word, for the message may quote the site's data."""
        try:
            yield
        except UsageError:
            self.leave(why)
            raise

    def leave(self, why: str) -> None:
        self.heartbeat.stop()
        with contextlib.suppress(LooseknitError):
            self.connection.ask("goodbye", "POST", why=why)

    def leave_if_failed(self, notice: dict[str, Any], record: Record) -> None:
        if failure := notice.get("failure"):
            record.note("failed", why=str(failure)[:300])
            self.leave("")
            raise LooseknitError(f"The server has given up: {str(failure)[:300]!r}")
