"""All that one worker has for another in one tick, as one message: each costs system calls."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from looseknit.fm.kernels.compiling import Array
from looseknit.fm.sharded.team import FIRST_FREE_TAG, ClusterTeam, Transfer

_HEAD = 3
"""8-byte words, which say where each section ends."""


class Sections(NamedTuple):
    """Each has an array from every worker. Numbers run on to the end of their letter's memory."""

    weights: list[Array]
    requests: list[Array]
    gradients: list[Array]


class Letter:
    """It is written a section at a time, in the order of `Sections`."""

    def __init__(self, words: Array) -> None:
        self.words, self.end, self._sections = words, _HEAD, 0

    def room(self, kind: type) -> Array:
        return self.words[self.end :].view(kind)

    def close_section(self, size_in_bytes: int) -> None:
        self.end += (size_in_bytes + 7) // 8
        self.words[self._sections] = self.end
        self._sections += 1


class Mail:
    """Letters arrive in the order that they were sent. Their memory is used again."""

    def __init__(self, team: ClusterTeam) -> None:
        self._team = team
        self._spare: list[Array] = []
        self._opened: list[Array] = []
        self._coming: deque[Transfer] = deque()
        self._going: deque[tuple[Transfer, list[Letter]]] = deque()

    def expect(self, most_bytes: Sequence[int]) -> None:
        """gloo sends only into a receive that has been posted, so call it early."""
        self._coming.append(self._team.receive(FIRST_FREE_TAG, list(map(self._take, most_bytes))))

    def blank(self, most_bytes: Sequence[int]) -> list[Letter]:
        return [Letter(self._take(size)) for size in most_bytes]

    def send(self, letters: list[Letter]) -> None:
        parts = [letter.words[: letter.end] for letter in letters]
        self._going.append((self._team.send(FIRST_FREE_TAG, parts), letters))

    def open(self) -> Sections:
        """The oldest letters. They last until the next are opened."""
        (sending, sent), rooms = self._going.popleft(), self._coming.popleft().wait()
        sending.wait()
        self._spare += self._opened
        self._opened = [*rooms, *(letter.words for letter in sent)]
        sections = Sections([], [], [])
        for peer, room in enumerate(rooms):
            words = sent[peer].words if peer == self._team.rank else room
            sections.weights.append(words[_HEAD:].view(np.float32)[None])
            sections.requests.append(words[words[0] : words[1]])
            sections.gradients.append(words[words[1] :].view(np.float32)[None])
        return sections

    def _take(self, size: int) -> Array:
        words = 2 * _HEAD + size // 8
        if self._spare and len(room := self._spare.pop()) >= words:
            return room
        return np.empty(words + words // 2, np.uint64)
