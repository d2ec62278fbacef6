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
    return torch.special.ndtri(_uniform(size))


def poisson_indices(size: int, rate: float) -> list[int]:
    return (_uniform(size) < rate).nonzero().flatten().tolist()


def poisson_sample(names: Sequence[str], rate: float) -> list[str]:
    return [names[index] for index in poisson_indices(len(names), rate)]


def _uniform(size: int) -> Tensor:
    words = np.frombuffer(stream(secrets.token_bytes(KEY_BYTES), 8 * size), np.uint64)
    return torch.from_numpy(((words >> np.uint64(12)) + 0.5) * 2.0**-52)
