"""The options of the loop, from the command line and from config files. Imports no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from looseknit.errors import UsageError, option
from looseknit.settings import Settings

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_ONLY_WITH = (
    ("momentum", "optimizer", "sgd"),
    ("momentum_decay", "optimizer", "momentum-rmsprop"),
    ("update_decay", "optimizer", "momentum-rmsprop"),
    ("milestones", "schedule", "step"),
    ("decay", "schedule", "step"),
    ("power", "schedule", "polynomial"),
    ("end_lr", "schedule", "polynomial"),
)
_IN_EPOCHS = {"epochs", "warmup_epochs", "milestones"}


class StepSettings(Settings):
    batch_size: int = Field(32, ge=1)
    """The examples in a batch of one worker or client."""
    accumulate: int | None = Field(None, ge=1)
    """Add up the gradients of so many batches for each step. Default: 1."""
    seed: int = Field(0, ge=0, lt=2**32)
    """For the first weights, the order of examples and augmentation."""
    optimizer: Literal["sgd", "adamw", "adam-weight-decay", "momentum-rmsprop"] = "sgd"
    """sgd has Nesterov momentum, and adam-weight-decay is AdamW with no bias correction."""
    lr: Rate | None = None
    """The peak learning rate. Default: 0.03 for sgd; else 0.001."""
    momentum: float | None = Field(None, ge=0, lt=1)
    """The momentum of sgd. Default: 0.9."""
    momentum_decay: float | None = Field(None, gt=0, le=1)
    """For momentum-rmsprop: a new gradient's share of the mean, such as 0.1. Default: 1."""
    update_decay: float | None = Field(None, gt=0, le=1)
    """For momentum-rmsprop: its share of the mean square, such as 0.01. Default: 1."""
    weight_decay: Amount | None = None
    """How strongly each step pulls the weights towards 0.
    Default: 0.01 for adamw; 0 for momentum-rmsprop; else 0.0001."""
    no_decay: list[str] | None = None
    """No weight decay on parameters whose names contain one of these, in any case."""
    schedule: Literal["cosine", "step", "constant", "polynomial", "plateau"] = "cosine"
    """How the rate falls after the warm-up. plateau halves it whenever an epoch's loss rises."""
    warmup_share: float | None = Field(None, ge=0, lt=1)
    """The share of the run over which the rate rises to its peak. Default: 0.05."""
    power: Rate | None = None
    """The polynomial schedule's power, where 1 is a straight line. Default: 1."""
    end_lr: Amount | None = None
    """Where the polynomial schedule ends. Default: 0."""
    clip: Rate | None = None
    """Clip the gradient to this size."""
    clip_by: Literal["norm", "tensor-norm", "value"] | None = None
    """What --clip bounds: the whole gradient's norm, each tensor's, or each value.
    Default: norm."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """bf16 and fp16 are mixed precision. Default: bf16 for a GPU that has it; else fp32."""
    loss_scale: Rate | None = None
    """Scale the loss, from this on, halving it on an overflow. Default: 65536 for fp16."""
    loss_scale_window: int | None = Field(None, ge=1)
    """The steps without an overflow after which the loss scale doubles. Default: 2000."""

    @property
    def step_size(self) -> int:
        """The examples in one worker's optimizer step."""
        return self.batch_size * (self.accumulate or 1)

    def check(self) -> None:
        """For what no single option shows."""
        for name, owner, needed in _ONLY_WITH:
            if getattr(self, name, None) is not None and getattr(self, owner) != needed:
                raise UsageError(f"{option(name)} has no effect without --{owner} {needed}.")
        if self.clip_by and not self.clip:
            raise UsageError("--clip-by has no effect without --clip.")
        if self.loss_scale_window and not self.loss_scale and self.precision != "fp16":
            raise UsageError("--loss-scale-window has no effect without --loss-scale.")

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        """A task's, wherever the user was silent. Its rate is for its own kind of optimizer,
        and what it has under `for_adamw` is for that one alone."""
        given, known = self.model_dump(exclude_unset=True), type(self).model_fields
        if given.get("optimizer", "adamw") == "adamw":
            defaults = defaults | defaults.get("for_adamw", {})
        unsuited = {"lr"} if given.get("optimizer") == "sgd" else set()
        ours = {name: defaults[name] for name in (defaults.keys() & known.keys()) - unsuited}
        return self.model_validate(ours | given)


class LoopSettings(StepSettings):
    epochs: int = Field(10, ge=1)
    """Passes over the data, by all workers together."""
    steps: int | None = Field(None, ge=1)
    """In place of --epochs: each worker's optimizer steps, over as many passes as they take."""
    val_every: int | None = Field(None, ge=0)
    """Score the held-out data after every so many epochs, or with --steps so many steps, and at
    the end. 0 is at the end alone. Default: 0 for --steps; else 1."""
    lr_batch: int | None = Field(None, ge=1)
    """The batch size that --lr is meant for. The rate is scaled to the batch of all workers."""
    warmup_epochs: Amount | None = None
    """The warm-up in epochs, in place of --warmup-share."""
    milestones: list[Amount] | None = None
    """The epochs at which the step schedule falls. Default: 1/3, 2/3 and 8/9 of the run."""
    decay: float | None = Field(None, gt=0, le=1)
    """The step schedule's factor. Default: 0.1."""

    def check_given(self, mixing: "StrategySettings") -> None:
        """For what a task's defaults would hide."""
        for name in sorted(self.model_fields_set & _IN_EPOCHS) if self.steps else ():
            raise UsageError(f"{option(name)} has no effect with --steps. Leave one of them out.")
        if self.steps and "," in (mixing.peers or ""):
            raise UsageError("--peers by epoch has no effect with --steps. Give one number.")

    def check(self) -> None:
        super().check()
        if self.warmup_epochs is not None and self.warmup_share is not None:
            raise UsageError("Give one of --warmup-epochs and --warmup-share.")
        if (self.warmup_epochs or 0) >= self.epochs:
            raise UsageError(
                f"A warm-up of {self.warmup_epochs:g} epochs fills all {self.epochs}. "
                "Lower --warmup-epochs, or raise --epochs."
            )


class StrategySettings(Settings):
    strategy: str = "gossip"
    """How workers combine what they learn: gossip, sgp, osgp, dpsgd, adpsgd, local, diloco or
    allreduce."""
    topology: str | None = None
    """For sgp, osgp, dpsgd and adpsgd: n-peer-exponential, directed-exponential,
    bipartite-exponential, directed-linear, bipartite-linear or ring.
    Default: ring for dpsgd; bipartite-exponential for adpsgd; else n-peer-exponential."""
    peers: str | None = Field(None, coerce_numbers_to_str=True)
    """For sgp, osgp and dpsgd: peers a step, or by epoch as in 0:1,30:2.
    Default: 2 for dpsgd; else 1."""
    tau: int | None = None
    """For osgp: the steps after which a message is added. Default: 1."""
    sync_every: int | None = None
    """For local and diloco: steps between averages. Default: 8 for local; 50 for diloco."""
    outer_lr: float | None = None
    """For diloco: the rate at which the workers' mean change is applied. Default: 0.7."""
    outer_momentum: float | None = None
    """For diloco: the momentum of that outer step. Default: 0.9."""
    compression: Literal["none", "fp16", "powersgd"] | None = None
    """For allreduce: how gradients are compressed. Default: none."""
    powersgd_rank: int | None = None
    """For --compression powersgd: the rank of its factors. Default: 4."""
    shard: bool | None = None
    """With --replica-size: divide the model among a replica's workers by FSDP2, for one that is
    too large for a GPU. Otherwise each of them has a copy, under DDP."""

    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"strategy", "shard"}, exclude_none=True)


class MachineSettings(Settings):
    """These may differ from one machine to the next."""

    device: str = "auto"
    """cpu, cuda (one GPU a worker) or cuda:N. auto is cuda where there is one."""
    loader_workers: int | None = Field(None, ge=0, le=256)
    """Processes that read data, for each worker. Default: by the cores, if the data streams."""
