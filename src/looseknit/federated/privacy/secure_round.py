"""The server's side of secure aggregation: it adds masked updates, then removes the sum's masks."""

import math
import secrets
from collections.abc import Iterable
from typing import Any

from looseknit.federated.aggregation import Total
from looseknit.federated.layout import Layout
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.plan import Plan
from looseknit.federated.privacy import masks
from looseknit.federated.privacy.masks import KEYS, SHARES, UNMASK, Residues, as_field, by_seat
from looseknit.federated.privacy.randomness import KEY_BYTES
from looseknit.federated.privacy.secure_client import SEALED_BYTES
from looseknit.federated.round import UPDATE, Round
from looseknit.federated.safeguards import MOST_CLIENTS
from looseknit.federated.updates import MOST_EXAMPLES

DEFAULT_THRESHOLD = 0.6


class SecureRound(Round):
    phase = KEYS

    def __init__(
        self,
        number: int,
        clients: Iterable[str],
        plan: Plan,
        layout: Layout,
        total: Total,
        quorum: int,
        threshold: float | None,
    ) -> None:
        super().__init__(number, clients, plan, layout, total, quorum)
        needed = (threshold or DEFAULT_THRESHOLD) * len(self.chosen)
        self.quorum = max(2, self.quorum, math.ceil(round(needed, 9)))
        self._keys: dict[str, bytes] = {}
        self._weights: dict[str, int] = {}
        self._seats: dict[str, int] = {}
        self._sealed: dict[int, dict[int, bytes]] = {}
        """By sender, then receiver."""
        self._whole_weight, self._summed = 0, set[str]()
        self._residues = Residues.zeros(layout)
        self._revealed: dict[int, dict[int, bytes]] = {}
        """By holder, then whose secret it is a share of."""

    def _details(self, client: str) -> dict[str, Any]:
        if self.phase == SHARES:
            keys = {seat: self._keys[name] for name, seat in self._seats.items()}
            return {"keys": as_field(keys), "threshold": self.quorum}
        if self.phase == UPDATE:
            seat = self._seats[client]
            letters = {
                sender: sent[seat] for sender, sent in self._sealed.items() if sender != seat
            }
            return {"shares": as_field(letters), "weight": self._whole_weight}
        if self.phase == UNMASK:
            return {"summed": as_field({self._seats[name]: b"" for name in self._summed})}
        return {}

    def _take(self, client: str, answer: Payload) -> None:
        if self.phase == KEYS:
            self._take_keys(client, answer)
        elif self.phase == UPDATE:
            self._residues.add_message(answer)
        elif self.phase == SHARES:
            peers = set(self._seats.values()) - {self._seats[client]}
            self._sealed[self._seats[client]] = _shares(answer, SEALED_BYTES, peers)
        else:
            self._revealed[self._seats[client]] = _shares(answer, KEY_BYTES, set(self._sealed))

    def _take_keys(self, client: str, answer: Payload) -> None:
        keys = by_seat({0: answer.fields.get("keys")}, 2 * KEY_BYTES)[0]
        for key in (keys[:KEY_BYTES], keys[KEY_BYTES:]):  # or one client could stop all the others
            masks.agree(secrets.token_bytes(KEY_BYTES), key)
        weight = answer.count("weight", 1, 1 if self._plan.privacy else MOST_EXAMPLES)
        if keys in self._keys.values() or len(self._keys) >= MOST_CLIENTS:
            raise RefusedError("its keys are another's, or the round is full")
        self._keys[client], self._weights[client] = keys, weight

    def _next_phase(self) -> str | None:
        if self.phase == KEYS:
            # In order of key, so that a seat says nothing of who is in it.
            self._seats = {
                c: n for n, c in enumerate(sorted(self._keys, key=self._keys.__getitem__))
            }
            return SHARES
        if self.phase == SHARES:
            self._whole_weight = sum(self._weights[client] for client in self.accepted)
            return UPDATE
        if self.phase == UPDATE:
            self._summed = set(self.accepted)
            return UNMASK
        self._unmask()
        return None

    def _unmask(self) -> None:
        pair_keys = {seat: self._keys[name][KEY_BYTES:] for name, seat in self._seats.items()}
        summed, holders = {self._seats[name] for name in self._summed}, list(self._revealed)
        for seat in self._sealed:
            secret = masks.combine({n: self._revealed[n][seat] for n in holders[: self.quorum]})
            if seat in summed:
                self._residues.mask(secret, adding=False)
            elif masks.public_key(secret) != pair_keys[seat]:
                self.failure = "a client's shares were wrong"
                return
            else:  # it left after the others had added their pairs' masks
                for other in summed:
                    self._residues.mask(masks.agree(secret, pair_keys[other]), adding=seat < other)
        self.total.sum.copy_(self._residues.numbers() * self._whole_weight)
        self.total.weight = sum(self._weights[client] for client in self._summed)
        self.total.clients, self.accepted = len(self._summed), self._summed


def _shares(answer: Payload, size: int, seats: set[int]) -> dict[int, bytes]:
    if (shares := by_seat(answer.fields.get("shares"), size)).keys() != seats:
        raise RefusedError("it lacks a share for some peer")
    return shares
