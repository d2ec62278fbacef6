"""DiFacto's keys, with its defaults, and what each becomes. Imports no Numba."""

import difflib
import logging
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from looseknit.errors import UsageError, unknown_name
from looseknit.fm.command import Command
from looseknit.fm.settings import Amount, Format, InputSettings, LearningSettings, Rate
from looseknit.settings import complaint

log = logging.getLogger(__name__)

Count = Annotated[int, Field(ge=0, lt=2**32 - 1)]
Positive = Annotated[int, Field(ge=1, le=1 << 24)]
Share = Annotated[float, Field(gt=0, lt=1)]
Dim = Annotated[int, Field(ge=0, le=4096)]

_MISSPELT = 0.75
_NOT_NEEDED = ("num_jobs_per_epoch", "data_chunk_size", "chunk_size", "compute_hession")


class Keys(BaseModel):
    model_config = ConfigDict(
        alias_generator=str.lower, protected_namespaces=(), allow_inf_nan=False
    )

    data_in: str = Field(min_length=1)
    num_threads: int = Field(0, ge=0, le=1024)
    overwrite: bool = False


class Convert(Keys):
    data_format: Literal["libsvm", "libffm", "criteo", "criteo_test", "adfea", "rec"]
    data_out: str = Field(min_length=1)
    data_out_format: Literal["libsvm", "rec"]
    part_size: float = -1


class Predict(Keys):
    data_format: Format | None = None
    model_in: str = Field(min_length=1)
    pred_out: str = ""
    data_out: str = ""


class Train(Keys):
    data_val: str = ""
    data_format: Format = "libsvm"
    data_cache: str = ""
    model_in: str = ""
    model_out: str = ""
    loss: Literal["fm", "logit", "logit_delta"] = "fm"
    seed: Count = 0
    max_num_epochs: Positive = 20

    def command(self) -> Command:
        learning, fine = self._translate()
        common = dict(loss="logistic", intercept=False, val_share=0, early_stopping=0)
        return Command(
            data=[self.data_in],
            val=[self.data_val] if self.data_val else [],
            init_from=self.model_in or None,
            input=InputSettings(format=self.data_format),
            learning=LearningSettings.model_validate(
                common | learning | dict(seed=self.seed, epochs=self.max_num_epochs)
            ),
            difacto=fine | dict(scale_values=False),
        )

    def _translate(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Options of `train fm`, and the rest of the recipe."""
        raise NotImplementedError


class _WithFactors(Train):
    V_dim: Dim
    V_l2: Amount = 0.01
    V_init_scale: Rate = 0.01
    V_threshold: Count
    stop_rel_objv: Amount = 1e-5
    stop_val_auc: float = 1e-5

    def _translate(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.V_dim and self.loss != "fm":
            raise UsageError(f"loss={self.loss} is a linear model. Give V_dim=0, or loss=fm.")
        fine = dict(v_l2=self.V_l2, v_init=self.V_init_scale, v_threshold=self.V_threshold)
        fine |= dict(least_change=self.stop_rel_objv, least_auc_gain=self.stop_val_auc)
        return dict(dim=self.V_dim), fine | (dict(clip=20.0) if self.V_dim else {})


class SgdKeys(_WithFactors):
    batch_size: Positive
    shuffle: Count = 10
    neg_sampling: float = Field(1, gt=0, le=1)
    l1: Amount = 1
    l2: Amount = 0
    lr: Rate = 0.01
    lr_beta: Amount = 1
    V_lr: Rate = 0.01
    V_lr_beta: Amount = 1
    V_threshold: Count = 10

    def _translate(self) -> tuple[dict[str, Any], dict[str, Any]]:
        learning, fine = super()._translate()
        learning |= self.model_dump(include={"batch_size", "l1", "l2", "lr"})
        learning |= dict(solver="sgd", shuffle=self.shuffle > 0, keep_negatives=self.neg_sampling)
        return learning, fine | dict(lr_beta=self.lr_beta, v_lr=self.V_lr, v_lr_beta=self.V_lr_beta)


class LbfgsKeys(_WithFactors):
    max_num_epochs: Positive = 100
    min_num_epochs: Count = 10
    m: int = Field(10, ge=1, le=1000)
    alpha: Rate = 1
    init_alpha: float = 0
    c1: Share = 1e-4
    c2: Share = 0.9
    rho: Share = 0.5
    gamma: Rate = 1
    max_num_linesearchs: int = Field(5, ge=1, le=1000)
    load_epoch: Literal["0"] = "0"
    l2: Amount = 0.1
    V_threshold: Count = 0
    tail_feature_filter: Count = 4

    def _translate(self) -> tuple[dict[str, Any], dict[str, Any]]:
        learning, fine = super()._translate()
        learning |= dict(solver="lbfgs", l2=self.l2, min_count=self.tail_feature_filter + 1)
        fine |= self.model_dump(include={"c1", "c2", "gamma"})
        fine |= dict(pairs=self.m, step=self.alpha, first_step=max(self.init_alpha, 0.0))
        fine |= dict(shrink=self.rho, trials=self.max_num_linesearchs)
        return learning, fine | dict(min_epochs=self.min_num_epochs + 1)


class BcdKeys(Train):
    l1: Amount = 1
    l2: Amount = 0.01
    lr: Rate = 0.9
    block_ratio: Rate = 4
    random_block: bool = True
    num_feature_group_bits: int = Field(0, ge=0, le=16, multiple_of=4)
    tail_feature_filter: Count = 4

    def _translate(self) -> tuple[dict[str, Any], dict[str, Any]]:
        learning = self.model_dump(include={"l1", "l2", "lr"}) | dict(shuffle=self.random_block)
        learning |= dict(solver="bcd", min_count=self.tail_feature_filter + 1)
        fine = dict(block_ratio=self.block_ratio, group_bits=self.num_feature_group_bits)
        return learning, fine | dict(least_change=0.0)


_LEARNERS: dict[str, type[Keys]] = {"sgd": SgdKeys, "lbfgs": LbfgsKeys, "bcd": BcdKeys}


def translate(given: dict[str, str]) -> Keys:
    given = dict(given)
    task, learner = given.pop("task", "train").lower(), given.pop("learner", "sgd").lower()
    trainer = _choose("learner", learner, _LEARNERS)
    kind = _choose("task", task, {"train": trainer, "predict": Predict, "convert": Convert})
    spelt = {name.lower(): name for name in kind.model_fields}
    _check_unused([key for key in given if key not in spelt], spelt)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        key = spelt[str(first["loc"][0])]
        if first["type"] == "missing":
            raise UsageError(f"task={task} needs {key}. Add {key}=VALUE.") from None
        raise UsageError(complaint(error, spelt.__getitem__)) from None


def _choose(key: str, value: str, choices: dict[str, type[Keys]]) -> type[Keys]:
    if value not in choices:
        raise unknown_name(key, value, choices)
    return choices[value]


def _check_unused(unused: list[str], usable: dict[str, str]) -> None:
    kinds: tuple[type[Keys], ...] = (*_LEARNERS.values(), Predict, Convert)
    known = {name.lower() for kind in kinds for name in kind.model_fields} | {*_NOT_NEEDED}
    if idle := [key for key in unused if key in known]:
        log.warning("These keys have no effect here: %s.", ", ".join(idle))
    for key in (key for key in unused if key not in known):
        # DiFacto passes over any key, but the default of one that is misspelt gives another model.
        if meant := difflib.get_close_matches(key, usable, n=1, cutoff=_MISSPELT):
            raise UsageError(f'There is no key "{key}". Did you mean "{usable[meant[0]]}"?')
        log.warning('There is no key "%s". It is passed over.', key)
