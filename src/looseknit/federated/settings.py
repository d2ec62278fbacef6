"""The options of a federation. Imports no torch."""

import math
from typing import Annotated, Literal

from pydantic import Field

from looseknit.errors import UsageError, option
from looseknit.settings import Settings
from looseknit.training.settings import Rate

Seconds = Annotated[float, Field(gt=0, le=1e7)]


class RoundSettings(Settings):
    rounds: int = Field(10, ge=1)
    """How many times the clients' updates are combined. Raise it to go on with a finished run."""
    clients_per_round: int | None = Field(None, ge=1)
    """The clients drawn for a round: on average, under differential privacy. Default: all."""
    local_epochs: int = Field(1, ge=0)
    """A client's passes over its data in a round. 0 trains nothing, to try the plumbing."""
    algorithm: Literal["fedavg", "fedprox", "fedadam"] = "fedavg"
    """fedprox keeps clients near the global model, and fedadam applies their mean with Adam."""
    aggregate: Literal["mean", "median", "trimmed-mean"] = "mean"
    """The last two stand against a site that lies, and show the server each site's update."""
    trim: float | None = Field(None, gt=0, lt=0.5)
    """For trimmed-mean: the share of the sites to drop at each end, rounded up. Default: 0.2."""
    unit_tolerance: float | None = Field(None, ge=0)
    """Leave out a site whose numbers are so many times most sites'. 0 checks none. Default: 5."""
    mu: Rate | None = None
    """For fedprox: the penalty on distance. Default: 0.01."""
    outer_lr: Rate | None = None
    """The server's rate for the mean update. Default: 0.003 for fedadam; else 1."""
    sparse: float | None = Field(None, gt=0, le=1)
    """Send only this share of an update, its largest values, in 8 bits each."""
    eval_batch_size: int | None = Field(None, ge=1)
    """The batch size for scoring a global model.
    Default: 1024 for table; by the size of the logits for lm; else 64."""
    server_epochs: int | None = Field(None, ge=0)
    """The server's passes over its own data, after each round. Default: 1."""
    server_lr: Rate | None = None
    """The learning rate of those passes. Default: that of --lr."""
    server_batch_size: int | None = Field(None, ge=1)
    """The batch size of those passes. Default: that of --batch-size."""

    def liars_among(self, clients: int) -> int:
        """How many the aggregate withstands, which is how many it drops at each end."""
        share = {"mean": 0, "median": 0.5, "trimmed-mean": self.trim or 0.2}[self.aggregate]
        return min(math.ceil(share * clients - 1e-9), max(clients - 1, 0) // 2)

    def check(self) -> None:
        if self.mu and self.algorithm != "fedprox":
            raise UsageError("--mu has no effect without --algorithm fedprox.")
        if self.trim and self.aggregate != "trimmed-mean":
            raise UsageError("--trim has no effect without --aggregate trimmed-mean.")
        if self.sparse and self.aggregate != "mean":
            raise UsageError(
                f"The {self.aggregate} of sparse updates is mostly 0. Leave --sparse out."
            )
        if self.unit_tolerance and self.unit_tolerance < 2:
            raise UsageError("--unit-tolerance is 2 or more, or else 0 to check no units.")


class PrivacySettings(Settings):
    secure: bool | None = None
    """The server sees only the sum of the updates."""
    embeddings: Literal["frozen", "learned"] | None = None
    """Learned ones show which words the sites have. Default: frozen if they are pretrained."""
    secure_threshold: float | None = Field(None, gt=0.5, le=1)
    """The share of a round's clients that must stay for the sum to open. Default: 0.6."""
    dp_unit: Literal["client", "example"] | None = None
    """Whom differential privacy hides: a whole client, or each example. Default: client."""
    dp_epsilon: float | None = Field(None, ge=0.02, le=1e6)
    """Differential privacy with this budget. Training stops before it would be exceeded."""
    dp_noise: float | None = Field(None, ge=0.01, le=1e6)
    """Differential privacy with this noise multiplier. Default: what spends the budget exactly."""
    dp_clip: Rate | None = None
    """The largest norm of a client's update, or of an example's gradient. Default: 1."""
    dp_delta: float | None = Field(None, gt=0, lt=1)
    """The δ of (ε, δ) differential privacy. Default: 0.00001."""

    @property
    def is_differential(self) -> bool:
        return bool(self.dp_epsilon or self.dp_noise)

    @property
    def hides_clients(self) -> bool:
        return self.is_differential and self.dp_unit != "example"

    def check(self) -> None:
        if self.dp_unit == "example" and (self.dp_noise or not self.dp_epsilon):
            raise UsageError(
                "Under --dp-unit example each site works out its own noise. Give --dp-epsilon, "
                "and no --dp-noise."
            )
        for name in ("dp_unit", "dp_clip", "dp_delta"):
            if getattr(self, name) and not self.is_differential:
                raise UsageError(
                    f"{option(name)} has no effect without --dp-epsilon or --dp-noise."
                )


class SampleSettings(Settings):
    sample: str | None = None
    """Made-up or public rows that show the columns. They are neither trained on nor scored."""


class ScoreSettings(Settings):
    sum_scores: bool = False
    """For a table: add up the final model's scores on the sites' own --val, which each needs."""


class SplitSettings(Settings):
    """How a simulation gets its clients. By default, each file or folder is one."""

    clients: int | None = Field(None, ge=1, le=1_000_000)
    """Deal all the data out to so many. Default: 10 for data in one piece; else one a path."""
    dirichlet: Rate | None = None
    """Deal each class by a Dirichlet draw with this alpha. Smaller is more uneven."""
    partition_by: str | None = Field(None, coerce_numbers_to_str=True)
    """A client for each value in this column."""

    def check(self) -> None:
        if self.partition_by and (self.clients or self.dirichlet):
            raise UsageError("Give --partition-by, or else --clients and --dirichlet.")


class PoolSettings(Settings):
    workers: int = Field(1, ge=1, le=256)
    """Processes that train clients at once, on one core each."""


class WaitSettings(Settings):
    """When a deployed round starts and closes. These may change when a run resumes."""

    min_clients: int | None = Field(None, ge=1)
    """A round starts when so many are connected. Default: at first all, and later most."""
    close_share: float = Field(1, gt=0, le=1)
    """A round closes when this share of its clients have answered."""
    deadline: Seconds = 3600
    """Seconds after which it closes in any case."""
    timeout: float = Field(30, ge=1, le=3600)
    """Seconds of silence after which a client is no longer waited for."""
    patience: Seconds = 86_400
    """Seconds to wait for enough clients, before the server stops."""


class ListenSettings(Settings):
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs TLS."""
    port: int = Field(8470, ge=0, le=65_535)
    """The port to listen on. 0 takes any that is free."""
    cert: str | None = None
    """A PEM file with the server's certificate and its chain."""
    key: str | None = None
    """A PEM file with its private key, unless that is in --cert."""
    behind_proxy: bool = False
    """A proxy in front provides TLS."""


class DeviceSettings(Settings):
    device: str = "auto"
    """cpu, cuda or cuda:N. auto is cuda where there is one."""


class SiteSettings(DeviceSettings):
    ca_file: str | None = None
    """A PEM file of the authorities to trust, in place of the system's."""
    require_secure: bool = False
    """Take part only under secure aggregation."""
    min_clients: int | None = Field(None, ge=3)
    """Take part only in secure sums over at least so many sites."""
    trust_task: bool = False
    """This site's copy of the task differs from the server's on purpose."""
    max_epsilon: Rate | None = None
    """Take part only under differential privacy with at most this ε, at δ = 0.00001."""
    patience: Seconds = 3600
    """Seconds to go on trying a server that does not answer."""
