"""The options of the loop, from the command line and from config files. Imports no torch."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from looseknit.errors import UsageError

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class LoopSettings(_Settings):
    epochs: int = Field(10, ge=1)
    """Passes over the data, by all workers together."""
    batch_size: int = Field(32, ge=1)
    """For one worker."""
    seed: int = Field(0, ge=0, lt=2**32)
    """For the first weights, the order of examples and augmentation."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """SGD has Nesterov momentum."""
    lr: Rate | None = None
    """The peak learning rate. Default: 0.03 for sgd, 0.001 for adamw."""
    lr_batch: int | None = Field(None, ge=1)
    """Scale the rate by the batch of all workers over this."""
    momentum: float | None = Field(None, ge=0, lt=1)
    """For sgd. Default: 0.9."""
    weight_decay: Amount | None = None
    """Default: 0.0001 for sgd, 0.01 for adamw."""
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup_epochs: Amount | None = None
    """Default: a twentieth of the run."""
    milestones: list[Amount] | None = None
    """The epochs at which the step schedule falls. Default: 1/3, 2/3 and 8/9 of the run."""
    decay: float | None = Field(None, gt=0, le=1)
    """The step schedule's factor. Default: 0.1."""
    clip: Rate | None = None
    """Clip the gradient to this norm."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """bf16 and fp16 are mixed precision. Default: bf16 on a GPU that has it, else fp32."""

    def check(self) -> None:
        """For what no single option shows."""
        for option, owner, needed in (
            ("momentum", "optimizer", "sgd"),
            ("milestones", "schedule", "step"),
            ("decay", "schedule", "step"),
        ):
            if getattr(self, option) is not None and getattr(self, owner) != needed:
                raise UsageError(f"--{option} has no effect without --{owner} {needed}.")
        if (self.warmup_epochs or 0) >= self.epochs:
            raise UsageError(
                f"A warm-up of {self.warmup_epochs:g} epochs fills all {self.epochs}. "
                "Lower --warmup-epochs, or raise --epochs."
            )


class StrategySettings(_Settings):
    strategy: str = "gossip"
    """gossip, sgp, osgp, dpsgd, adpsgd, local, diloco or allreduce."""
    topology: str | None = None
    """For sgp, osgp, dpsgd and adpsgd: n-peer-exponential, directed-exponential,
    bipartite-exponential, directed-linear, bipartite-linear or ring."""
    peers: str | None = Field(None, coerce_numbers_to_str=True)
    """For sgp, osgp and dpsgd: peers a step, or by epoch as in 0:1,30:2."""
    tau: int | None = None
    """For osgp: the steps after which a message is added. Default: 1."""
    sync_every: int | None = None
    """For local and diloco: steps between averages. Default: 8 and 50."""
    outer_lr: float | None = None
    """For diloco. Default: 0.7."""
    outer_momentum: float | None = None
    """For diloco. Default: 0.9."""
    compression: Literal["none", "fp16", "powersgd"] | None = None
    """For allreduce."""
    powersgd_rank: int | None = None
    """Default: 4."""

    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"strategy"}, exclude_none=True)


class MachineSettings(_Settings):
    """These may differ from one machine to the next."""

    device: str = "auto"
    """cpu, cuda (one GPU a worker) or cuda:N. auto is cuda where there is one."""
    loader_workers: int | None = Field(None, ge=0, le=256)
    """Processes that read data, for each worker. Default: by the cores, if the data streams."""
