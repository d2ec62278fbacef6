"""How far one worker is through its epochs."""

from collections.abc import Iterator
from typing import Any


class Position:
    def __init__(self) -> None:
        self.epoch: int | None = None
        """None outside `job.epochs`."""
        self.fraction = 0.0
        self.paused = False
        self._epochs = 1
        self._epoch_has_loader = False

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self.epoch, self._epochs, self._epoch_has_loader = epoch, epochs, False
        self.fraction = epoch / epochs

    def end_epochs(self) -> None:
        self.epoch, self.fraction = None, 1.0

    def follow(self, batches: Iterator[Any], length: int | None) -> Iterator[Any]:
        """Count batches as they are delivered. An epoch's first loader is its training loader."""
        epoch = self.epoch
        if epoch is None or self.paused or self._epoch_has_loader or not length:
            yield from batches
            return
        self._epoch_has_loader = True
        for done, batch in enumerate(batches):
            self.fraction = (epoch + min(done / length, 1)) / self._epochs
            yield batch
        self.fraction = (epoch + 1) / self._epochs
