"""The arithmetic of secure aggregation: fixed-point numbers, masks, and shares of secrets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray
from torch import Tensor

from looseknit.federated.layout import Layout
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.privacy.randomness import KEY_BYTES, stream
from looseknit.federated.safeguards import MOST_CLIENTS
from looseknit.federated.updates import require_finite

KEYS, SHARES, UNMASK = "keys", "shares", "unmask"
PARAMETER_STEP, BUFFER_STEP = 2.0**-27, 2.0**-32
_LARGEST_PARAMETER, _LARGEST_BUFFER = 15.0, 2.0**30
_HALF = KEY_BYTES // 2  # Shamir's field here has 16 bytes


class Residues(NamedTuple):
    """Whole numbers that wrap round. Buffers, such as counts, need the wider range."""

    parameters: NDArray[np.int32]
    buffers: NDArray[np.int64]

    @staticmethod
    def zeros(layout: Layout) -> "Residues":
        buffers = np.zeros(layout.size - layout.parameters, np.int64)
        return Residues(np.zeros(layout.parameters, np.int32), buffers)

    @staticmethod
    def of(change: Tensor, share: float, layout: Layout) -> "Residues":
        """Shares add up to 1, so no sum overflows. Rounding is towards 0, as a clip needs."""
        require_finite(layout.parts(change))
        for entries, most in (
            (layout.trained, _LARGEST_PARAMETER),
            (layout.buffers, _LARGEST_BUFFER),
        ):
            for name, _, span in entries:
                if (change[span].abs() > most).any():
                    raise RefusedError(f"its {name} moved by over {most:g}, too far to be masked")
        parameters, buffers = np.split(change.double().numpy() * share, [layout.parameters])
        return Residues(
            (parameters / PARAMETER_STEP).astype(np.int32), (buffers / BUFFER_STEP).astype(np.int64)
        )

    def numbers(self) -> Tensor:
        scaled = [self.parameters * PARAMETER_STEP, self.buffers * BUFFER_STEP]
        return torch.from_numpy(np.concatenate(scaled))

    def message(self) -> Payload:
        return Payload({}, {f"masked {k}": torch.from_numpy(v) for k, v in self._asdict().items()})

    def add_message(self, message: Payload) -> None:
        parameters = message.tensor("masked parameters", torch.int32, len(self.parameters))
        buffers = message.tensor("masked buffers", torch.int64, len(self.buffers))
        self.parameters[:] += parameters.numpy()
        self.buffers[:] += buffers.numpy()

    def mask(self, key: bytes, adding: bool) -> None:
        noise, offset = stream(key, self.buffers.nbytes + self.parameters.nbytes), 0
        for own in (self.buffers, self.parameters):
            part = np.frombuffer(noise, own.dtype.newbyteorder("<"), len(own), offset)
            (np.add if adding else np.subtract)(own, part, out=own)
            offset += own.nbytes


def public_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agree(secret: bytes, public: bytes) -> bytes:
    """The key that only the holders of this secret and of the other's can find."""
    try:
        theirs = X25519PublicKey.from_public_bytes(public)
        shared = X25519PrivateKey.from_private_bytes(secret).exchange(theirs)
    except ValueError:
        raise RefusedError("a public key is not valid") from None
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=b"looseknit secure aggregation").derive(shared)


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    halves = (Shamir.split(threshold, count, half) for half in (secret[:_HALF], secret[_HALF:]))
    return [first + second for (_, first), (_, second) in zip(*halves, strict=True)]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """By their places in what `split` gave."""
    halves = ([(n + 1, s[start:][:_HALF]) for n, s in shares.items()] for start in (0, _HALF))
    return b"".join(map(Shamir.combine, halves))


def by_seat(value: Any, size: int) -> dict[int, bytes]:
    """From a message's {seat: hex}, where each must have that size."""
    try:
        found = {int(seat): bytes.fromhex(text) for seat, text in value.items()}
        if all(0 <= seat < MOST_CLIENTS and len(data) == size for seat, data in found.items()):
            return found
    except (ValueError, TypeError, AttributeError):
        pass
    raise RefusedError("its keys or shares are malformed")


def as_field(by_seat: Mapping[int, bytes]) -> dict[str, str]:
    return {str(seat): data.hex() for seat, data in by_seat.items()}
