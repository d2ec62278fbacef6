"""`GossipSFTTrainer`, in place of TRL's `SFTTrainer`."""

from looseknit.errors import require_extra
from looseknit.integrations.counts import Counts

require_extra("trl", "trl")

from trl import SFTTrainer  # noqa: E402

from looseknit.integrations.transformers import GossipTrainer  # noqa: E402

__all__ = ["GossipSFTTrainer"]


class GossipSFTTrainer(GossipTrainer, SFTTrainer):  # type: ignore[misc]
    """Use it in place of TRL's `SFTTrainer`. It also takes the arguments of `GossipTrainer`.

    TRL's own count of tokens covers all workers.
    """

    _total_train_tokens: float

    def _counters(self) -> Counts:
        return {**super()._counters(), "num_tokens": self._total_train_tokens}

    def _set_counters(self, counts: Counts) -> None:
        super()._set_counters(counts)
        self._total_train_tokens = counts["num_tokens"]
        if "num_tokens" in self._metrics["train"]:
            self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
