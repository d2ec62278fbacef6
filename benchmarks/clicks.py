"""Generates clicks in the shape of Criteo's: 39 fields of Zipf values, labelled by a hidden model.

python benchmarks/clicks.py train.svm --rows 1000000 --seed 0
"""

import argparse
from pathlib import Path

import numba
import numpy as np

SIZES = [60] * 13 + [4, 10, 18, 24, 27, 105, 305, 580, 630, 1460, 2200, 3200, 5600, 5700]
SIZES += [12_500, 15_000, 93_000, 142_000, 286_000, 2_200_000, 5_400_000, 7_000_000]
SIZES += [8_300_000, 10_100_000, 3, 15]
"""How many values each field has. The last 26 are about those of Criteo's challenge."""

_EXPONENT, _RANK, _ROWS_AT_ONCE = 1.1, 4, 50_000


def write_clicks(
    path: Path, rows: int, seed: int, for_vw: bool = False, numbers: np.ndarray | None = None
) -> Path:
    """Writes libsvm, or Vowpal Wabbit's format.

    With `numbers` from `new_numbers`, ids have no gaps, in all files that share it. xLearn needs
    that: its memory follows the largest id.
    """
    random, sizes = np.random.default_rng(seed), np.array(SIZES)
    with path.open("wb") as file:
        for first in range(0, rows, _ROWS_AT_ONCE):
            draws = random.random((min(_ROWS_AT_ONCE, rows - first), len(sizes)))
            power = 1 - _EXPONENT
            ranks = ((1 + draws * ((sizes + 1.0) ** power - 1)) ** (1 / power)).astype(np.int64) - 1
            ids = np.cumsum(sizes) - sizes + np.minimum(ranks, sizes - 1)
            clicked = random.random(len(ids)) < 1 / (1 + np.exp(-_log_odds(ids)))
            if numbers is not None:
                _renumber(ids.reshape(-1), numbers)
            file.write(lines_of(clicked, ids, for_vw))
    return path


def new_numbers() -> np.ndarray:
    """Each feature's id, or 0 if it has none yet. The last element is the largest id."""
    return np.zeros(sum(SIZES) + 1, np.int32)


@numba.njit(cache=True)
def _renumber(ids, numbers):
    for i, feature in enumerate(ids):
        if not numbers[feature]:
            numbers[-1] += 1
            numbers[feature] = numbers[-1]
        ids[i] = numbers[feature]


@numba.njit(cache=True)
def _hidden(feature, k):
    """One of the feature's true weights, of mean 0 and variance 1."""
    z = np.uint64(feature * 8 + k + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return (((z ^ (z >> np.uint64(29))) >> np.uint64(11)) * 2.0**-53 - 0.5) * 12**0.5


@numba.njit(cache=True)
def _log_odds(ids):
    out = np.full(len(ids), -1.3)
    for row in range(len(ids)):
        for feature in ids[row]:
            out[row] += 0.16 * _hidden(feature, _RANK)
        for k in range(_RANK):
            total = squares = 0.0
            for feature in ids[row]:
                v = 0.12 * _hidden(feature, k)
                total, squares = total + v, squares + v * v
            out[row] += (total * total - squares) / 2
    return out


@numba.njit(cache=True)
def lines_of(clicked, ids, for_vw):
    text, end = np.empty(ids.size * 24 + len(ids) * 8, np.uint8), 0
    for row in range(len(ids)):
        if for_vw:
            end = _put(text, end, "1 |f" if clicked[row] else "-1 |f")
        else:
            end = _put(text, end, "1" if clicked[row] else "0")
        for feature in ids[row]:
            end, power = _put(text, end, " "), 1
            while power * 10 <= feature:
                power *= 10
            while power:
                text[end], end, power = 48 + feature // power % 10, end + 1, power // 10
            if not for_vw:
                text[end], text[end + 1], end = 58, 49, end + 2
        end = _put(text, end, "\n")
    return text[:end]


@numba.njit(cache=True)
def _put(text, end, word):
    for i in range(len(word)):
        text[end + i] = ord(word[i])
    return end + len(word)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_clicks(arguments.out, arguments.rows, arguments.seed)
