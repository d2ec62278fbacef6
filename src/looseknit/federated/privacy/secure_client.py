"""A client's side of secure aggregation (Bonawitz et al., 2017). Peers are known only by seat."""

import secrets
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from looseknit.federated.layout import Layout
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.privacy import masks
from looseknit.federated.privacy.masks import KEYS, SHARES, UNMASK, Residues, as_field, by_seat
from looseknit.federated.privacy.randomness import KEY_BYTES
from looseknit.federated.round import UPDATE

SEALED_BYTES = 2 * KEY_BYTES + 16
_FOLLOWS = {SHARES: KEYS, UPDATE: SHARES, UNMASK: UPDATE}


class SecureClient:
    def __init__(self, layout: Layout, weight: int, fewest: int) -> None:
        self._fewest = max(2, fewest)
        self._layout, self._weight, self._last = layout, weight, ""

    def answer(self, instruction: Payload, train: Callable[[], Tensor]) -> Payload:
        """Each phase is answered once, in order: a second answer could give both secrets away."""
        phase, last, self._last = str(instruction.fields.get("phase")), self._last, ""
        if phase != KEYS and _FOLLOWS.get(phase) != last:
            raise RefusedError("it has no keys for this phase")
        if phase == UPDATE:
            answer = self._mask(instruction, train)
        else:
            answer = {KEYS: self._keys, SHARES: self._share, UNMASK: self._unmask}[phase](
                instruction
            )
        self._last = phase
        return answer

    def _keys(self, instruction: Payload) -> Payload:
        self._letter_key, self._pair_key, self._own_mask = map(secrets.token_bytes, [KEY_BYTES] * 3)
        self._public = masks.public_key(self._letter_key) + masks.public_key(self._pair_key)
        return Payload({"keys": self._public.hex(), "weight": self._weight})

    def _share(self, instruction: Payload) -> Payload:
        """Each peer gets a sealed share of the key for pairs' masks, and of the own mask."""
        self._peers = by_seat(instruction.fields.get("keys"), 2 * KEY_BYTES)
        count, seats = len(self._peers), {keys: seat for seat, keys in self._peers.items()}
        self._threshold = instruction.count("threshold", max(self._fewest, count // 2 + 1), count)
        if self._public not in seats or sorted(seats.values()) != list(range(count)):
            raise RefusedError("the list of keys lacks its own, or repeats one")
        self._seat = seats[self._public]
        parts = (masks.split(s, self._threshold, count) for s in (self._pair_key, self._own_mask))
        shares = dict(enumerate(map(b"".join, zip(*parts, strict=True))))
        self._held = {self._seat: shares.pop(self._seat)}
        nonce = _nonce(self._seat)
        sealed = {seat: self._box(seat).encrypt(nonce, s, None) for seat, s in shares.items()}
        return Payload({"shares": as_field(sealed)})

    def _mask(self, instruction: Payload, train: Callable[[], Tensor]) -> Payload:
        sealed = by_seat(instruction.fields.get("shares"), SEALED_BYTES)
        try:
            self._held |= {s: self._box(s).decrypt(_nonce(s), x, None) for s, x in sealed.items()}
        except (InvalidTag, KeyError):
            raise RefusedError("a peer's share was altered") from None
        if len(self._held) < self._threshold or self._seat in sealed:
            raise RefusedError("too few peers are left to hide among")
        share = self._weight / instruction.count("weight", self._weight, 1 << 62)
        residues = Residues.of(train(), share, self._layout)
        residues.mask(self._own_mask, adding=True)
        for seat in sealed:
            key = masks.agree(self._pair_key, self._peers[seat][KEY_BYTES:])
            residues.mask(key, adding=self._seat < seat)
        return residues.message()

    def _unmask(self, instruction: Payload) -> Payload:
        """For a peer in the sum, the share of its own mask; for another, of its pairs' key."""
        summed = by_seat(instruction.fields.get("summed"), 0).keys()
        if len(summed) < self._threshold or not {self._seat} <= summed <= self._held.keys():
            raise RefusedError("too few peers are in the sum")
        shares = {
            seat: both[KEY_BYTES:] if seat in summed else both[:KEY_BYTES]
            for seat, both in self._held.items()
        }
        return Payload({"shares": as_field(shares)})

    def _box(self, seat: int) -> AESGCM:
        return AESGCM(masks.agree(self._letter_key, self._peers[seat][:KEY_BYTES]))


def _nonce(sender: int) -> bytes:
    """A pair's key is new each round, and each end seals one message with it."""
    return sender.to_bytes(12, "little")
