"""Where a task trains otherwise than the loop would. Runs and `--help` both read it here.

What depends on the model or the data is added by the task's `defaults`. Imports no torch.
"""

from typing import Any

_FINE_TUNING = dict(optimizer="adamw", clip=1.0, batch_size=16, epochs=3)

FOR_A_PRETRAINED_IMAGE_MODEL = _FINE_TUNING
FOR_TASK: dict[str, dict[str, Any]] = {
    "text": _FINE_TUNING,
    "lm": dict(optimizer="adamw", clip=1.0, batch_size=8, epochs=1, val_every=0)
    | dict(weight_decay=0.1, no_decay=["norm", "ln_", "bias"]),
    "table": dict(optimizer="adamw"),
    "tracks": dict(optimizer="adamw", lr=2e-3, clip=1.0, batch_size=128),
}
IN_A_FEDERATION = {"schedule": "constant", "warmup_share": 0.0}
