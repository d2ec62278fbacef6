"""Where the thread that runs the rounds meets the requests of clients."""

import logging
import math
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

from looseknit.errors import LooseknitError
from looseknit.federated.messages import RefusedError
from looseknit.federated.plan import NO_MODEL, Plan
from looseknit.federated.round import UPDATE, Round, clients_to_start
from looseknit.federated.serving.claims import Claims
from looseknit.federated.serving.tokens import Tokens
from looseknit.federated.settings import WaitSettings
from looseknit.federated.units import Norms

log = logging.getLogger(__name__)

RESTART = "To go on, start the server again."
_OFTEN_MISSED = 3
_LOOK_AGAIN_SECONDS = 0.25
_SECONDS_BETWEEN_NOTES = 60.0
_REASONS_TO_LEAVE = {
    "task": "its task is not the server's",
    "data": "its data does not fit the task",
    "privacy": "it cannot spend the privacy that is asked for",
    "units": "its data seems to be in other units",
    "words": "the model would show the words or codes in its inputs. See --embeddings",
}


class StaleError(RefusedError):
    """An answer that is no longer wanted, or has been counted already."""


class Hub:
    def __init__(self, plan: Plan, tokens: Tokens, waits: WaitSettings) -> None:
        self.plan, self.tokens, self.waits = plan, tokens, waits
        self.model: tuple[int, bytes] = (NO_MODEL, b"")
        """After how many rounds, and its message."""
        self.frozen = b""
        """The message with the rest of the model, which a client fetches once."""
        self.norms: Norms | None = None
        self.counted: dict[str, int] = {}
        self.largest_answer = 1 << 16
        """In bytes."""
        self.beat = min(waits.timeout / 4, 5)
        """Seconds between a client's heartbeats."""
        self.claims, self.delivered = Claims(silence=3 * self.beat), set[str]()
        self.step = ""
        """Names the phase that is open. None comes twice, even after a restart."""
        self.on_news: Callable[[], None] = lambda: None
        self._round: Round | None = None
        self._figures: dict[str, Any] = {}
        self._ending: dict[str, Any] = {}
        self._heard: dict[str, float] = {}
        self._missed = Counter[str]()
        self._changed = threading.Condition()

    # For requests.

    def hear(self, client: str, is_working: bool = False) -> None:
        if not (is_working and self._ending):  # one that hangs must not hold up the end
            self._heard[client] = time.monotonic()

    def heading(self) -> dict[str, Any]:
        return {"run": self.plan.run, "rounds": self.plan.rounds.rounds, "model": self.model[0]}

    def notice_for(self, client: str) -> dict[str, Any]:
        """With the instruction, if there is work for it."""
        with self._changed:
            notice = self.heading() | {"norms": self.norms, "counted": self.counted.get(client)}
            notice |= self._ending
            if self._round and client in self._round.waiting_for:
                return notice | {"step": self.step} | self._round.instruction(client).fields
            return notice

    def wants(self, client: str, step: str) -> bool:
        round = self._round
        return round is not None and step == self.step and client in round.waiting_for

    def require_wanted(self, client: str, number: str, step: str) -> None:
        if not self.wants(client, step):
            now = self._round.number if self._round else self.model[0] + 1
            why = f"it is for round {number[:9]!r}, and this is {now}"
            why = "it was answered already, or its phase has closed" if number == str(now) else why
            log.warning("Round %d: %s is refused: %s.", now, client, why)
            raise StaleError(why)

    def submit(self, client: str, number: str, step: str, body: bytes) -> None:
        with self._changed:
            self.require_wanted(client, number, step)
            assert self._round
            try:
                self._round.accept(client, body)
            except RefusedError as error:
                log.warning("Round %d: %s is refused: %s.", self._round.number, client, error)
                raise
            finally:
                self._changed.notify_all()

    def let_go(self, client: str, why: str, is_holder: bool) -> None:
        """Unless it `is_holder` of the token's claim, another process of that name is here."""
        if why in _REASONS_TO_LEAVE:
            log.warning("%s is refused: %s.", client, _REASONS_TO_LEAVE[why])
        with self._changed:
            if is_holder:
                self._heard.pop(client, None)
            if why == "finished" and self._ending:
                self.delivered.add(client)
            self._changed.notify_all()

    def status(self, site: str | None) -> dict[str, Any]:
        """For that site, which learns nothing of the others, or else for an observer."""
        enrolled, present, round = self.tokens.clients(), self.present(), self._round
        sites = {n: {"connected": n in present, "missed": self._missed[n]} for n in enrolled}
        progress = {
            "state": "ended" if self._ending else "training" if round else "waiting",
            "round": max(self.model[0], 0),
            "rounds": self.plan.rounds.rounds,
        }
        if site:
            return progress | {"sites": {name: x for name, x in sites.items() if name == site}}
        return progress | {
            # A round's length would tell whether a slow site was drawn.
            "last": {name: x for name, x in self._figures.items() if name != "seconds"},
            "sites": sites,
            "keep_missing": [name for name in enrolled if self._missed[name] >= _OFTEN_MISSED],
        }

    # For the thread that runs the rounds.

    def present(self) -> set[str]:
        since = time.monotonic() - self.waits.timeout
        return {name for name, heard in list(self._heard.items()) if heard > since}

    def publish(self, rounds_done: int, model: bytes, figures: dict[str, Any]) -> None:
        self.model, self._figures = (rounds_done, model), figures
        self.on_news()

    def gather(self, everyone: bool) -> tuple[list[str], list[str]]:
        """Waits until a round can start. Returns the enrolled, and those of them that are here."""
        waits, began = self.waits, time.monotonic()
        noted_at, enough_at = began - 55, math.inf
        while True:
            enrolled, now = self.tokens.clients(), time.monotonic()
            needed = clients_to_start(self.plan, len(enrolled), waits)
            here = sorted(self.present() & set(enrolled))
            enough_at = min(enough_at, now) if len(here) >= needed else math.inf
            hopeful = everyone and not waits.min_clients and here != enrolled
            if now - enough_at >= min(waits.deadline, waits.patience) * hopeful:
                return enrolled, here
            if now - began > waits.patience and len(here) < needed:
                raise LooseknitError(
                    f"{len(here)} clients are connected, and a round needs {needed}. {RESTART}"
                )
            if now - noted_at >= _SECONDS_BETWEEN_NOTES:
                absent = ", ".join(sorted(set(enrolled) - set(here))[:20])
                log.info("Waiting for %s.", absent or "clients, which need tokens from `fed token`")
                noted_at = now
            time.sleep(_LOOK_AGAIN_SECONDS)

    def run(self, round: Round) -> None:
        with self._changed:
            self._round, self.largest_answer = round, max(self.largest_answer, round.largest_answer)
            while round.phase:
                self.step = uuid.uuid4().hex
                self.on_news()
                self._wait(lambda: self._may_close(round))
                round.close_phase()
            self._round, self.step = None, ""

    def note_absences(self, round: Round, enrolled: list[str]) -> None:
        # Under differential privacy, who was chosen is a secret.
        late = set() if self.plan.privacy else set(round.chosen) - round.accepted
        for name in (missing := late | (set(enrolled) - self.present())):
            self._missed[name] += 1
            if self._missed[name] == _OFTEN_MISSED:
                log.warning("%s has missed %d rounds in a row.", name, _OFTEN_MISSED)
        for name in set(enrolled if self.plan.privacy else round.chosen) - missing:
            del self._missed[name]

    def end(self, failure: str, awaited: set[str], least: float = 0) -> None:
        """Tells the clients, and waits until those that are connected have left.

        It stays for `least` seconds, and a while for the `awaited` to fetch the model.
        """
        began, most = time.monotonic(), self.waits.patience

        def may_leave() -> bool:
            stayed = time.monotonic() - began
            has_waited = stayed >= most or (stayed >= least and awaited <= self.delivered)
            return has_waited and not self.present()

        with self._changed:
            self._ending, self._round = {"ended": True, "failure": failure}, None
            self.on_news()
            self._wait(may_leave)

    def _may_close(self, round: Round) -> bool:
        wanted = math.ceil(self.waits.close_share * len(round.chosen) - 1e-9)
        has_share = round.phase == UPDATE and len(round.accepted) >= max(wanted, round.quorum)
        return has_share or not round.waiting_for & self.present()

    def _wait(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self.waits.deadline
        while not is_done() and (left := deadline - time.monotonic()) > 0:
            self._changed.wait(min(left, _LOOK_AGAIN_SECONDS))
