"""Random numbers that nobody else can predict."""

import secrets
from collections.abc import Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

KEY_BYTES = 32


def stream(key: bytes, size: int) -> bytes:
    """AES-256 in counter mode. A key must be used for nothing else."""
    return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(size))


def gaussian(size: int) -> Tensor:
    """Standard normal, in float64."""
    words = np.frombuffer(stream(secrets.token_bytes(KEY_BYTES), 8 * size), np.uint64)
    return torch.special.ndtri(torch.from_numpy(((words >> np.uint64(12)) + 0.5) * 2.0**-52))


def poisson_sample(names: Sequence[str], rate: float) -> list[str]:
    chance = secrets.SystemRandom()
    return [name for name in names if chance.random() < rate]
