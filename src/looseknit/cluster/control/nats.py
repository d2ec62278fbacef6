"""The coordinator as one JetStream stream, which keeps the last message of each subject.

NATS's own key-value buckets are not used: any writer may purge one, and a watch misses values.
"""

import asyncio
import base64
import contextlib
import json
import uuid
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from looseknit.cluster.control.coordinator import CoordinatorError
from looseknit.cluster.hub import subjects
from looseknit.cluster.hub.connection import HubConnection
from looseknit.cluster.hub.framing import framed, unframed
from looseknit.cluster.hub.invitation import Invitation
from looseknit.cluster.runtime import ThreadRuntime

Result = TypeVar("Result")
Request = tuple[str, bytes, dict[str, str] | None]
Reply = dict[str, Any]

_WHOLE = "v"
"""Ends the subject of a key's whole text. Each text that is appended has an ending of its own."""
_IF_NEW = {"Nats-Expected-Last-Subject-Sequence": "0"}
_READ_AHEAD = 8
_LONGEST_CALL = 120.0  # seconds. Each has a shorter limit of its own
_NO_MESSAGE, _NOT_NEW = 10037, 10071


class NatsCoordinator:
    def __init__(self, invitation: Invitation, seconds: float) -> None:
        """Waits so long for a hub to answer."""
        self.runtime, self.connection = ThreadRuntime(), HubConnection(invitation)
        self._known: dict[str, tuple[int, str]] = {}
        """By key, the last message that was read, and the text as of it."""
        self._calls: set[Future[Any]] = set()
        self._is_closed = False
        try:
            self.run(self.connection.open(seconds))
        except BaseException:
            self.runtime.close()
            raise

    def read(self, key: str) -> str:
        sequence, text = self._known.get(key, (0, ""))
        for message in self._messages(key, after=sequence):
            body = unframed(message["subject"], base64.b64decode(message.get("data", "")))
            is_whole = body is not None and message["subject"] == _subject(key, _WHOLE)
            piece = str(body or b"", errors="replace")
            _, text = self._known[key] = message["seq"], piece if is_whole else text + piece
            if is_whole:
                break
        return text

    def put(self, key: str, text: str) -> None:
        self._write(_subject(key, _WHOLE), text)

    def append(self, key: str, text: str) -> None:
        self._write(_subject(key, uuid.uuid4().hex[:16]), text)

    def claim(self, key: str, text: str) -> str:
        if "error" not in self._write(_subject(key, _WHOLE), text, _IF_NEW):
            return text
        if not (first := self.read(key)):
            raise CoordinatorError("The hubs are choosing a leader.")
        return first

    def announce_end(self, address: str) -> None:
        """Of one of this member's processes. The hub cannot tell that from a broken connection."""
        self.runtime.call(lambda: self.connection.publish(subjects.ended(address)))

    def run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """On the connection's thread."""
        if self._is_closed:
            coroutine.close()
            raise CoordinatorError("The connection to the hub is closed.")
        self._calls.add(call := asyncio.run_coroutine_threadsafe(coroutine, self.runtime.loop))
        try:
            return call.result(_LONGEST_CALL)
        except (CancelledError, TimeoutError):
            raise CoordinatorError("The connection to the hub is closed.") from None
        finally:
            self._calls.discard(call)

    def close(self) -> None:
        with contextlib.suppress(CoordinatorError):
            self.run(self.connection.close())
        self._is_closed = True
        for call in list(self._calls):
            call.cancel()
        self.runtime.close()

    def _messages(self, key: str, after: int) -> Iterator[Reply]:
        """A request gives one. Lines mostly lie close together, so it asks for several at once."""
        ahead = 1
        while True:
            starts = range(after + 1, after + 1 + ahead)
            queries = ({"seq": start, "next_by_subj": _subject(key, "*")} for start in starts)
            requests = [(subjects.READ_STORE, json.dumps(q).encode(), None) for q in queries]
            replies = dict(zip(starts, self._ask(requests, _NO_MESSAGE), strict=True))
            while reply := replies.get(after + 1):
                if "message" not in reply:
                    return
                yield reply["message"]
                after = reply["message"]["seq"]
            ahead = _READ_AHEAD

    def _write(self, subject: str, text: str, headers: dict[str, str] | None = None) -> Reply:
        return self._ask([(subject, framed(subject, [text.encode()]), headers)], _NOT_NEW)[0]

    def _ask(self, requests: Sequence[Request], allowed_error: int) -> list[Reply]:
        async def ask_all() -> list[bytes]:
            return await asyncio.gather(*(self.connection.request(*each) for each in requests))

        replies: list[Reply] = list(map(json.loads, self.run(ask_all())))
        for error in (reply["error"] for reply in replies if "error" in reply):
            if error.get("err_code") != allowed_error:
                raise CoordinatorError(f"The hub's store failed: {error.get('description')}.")
        return replies


def _subject(key: str, ending: str) -> str:
    return f"{subjects.STORE}.{key}.{ending}"
