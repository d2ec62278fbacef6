"""Lightning's fit loop, with gaps between its steps, and able to go on from another's place."""

import os
import signal
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from looseknit.cluster.signals import Stopped
from looseknit.integrations.member import (
    LoopMovedError,
    LoopState,
    Member,
    SharedLoopState,
    TrainerSetup,
)
from looseknit.integrations.object_checksums import with_checksums, with_objects

# The job carries the optimizers and schedulers itself, and each script has its hyperparameters.
_NOT_SAVED = ("optimizer_states", "lr_schedulers", "hyper_parameters", "hparams_", "datamodule_h")
# Lightning's checkpoints lack these, though they decide what workers exchange.
_OF_CHECKPOINT_CALLBACKS = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)


class FitLoop:
    """For one call of `fit`."""

    def __init__(self, trainer: Any, member: Member, unnamed: list[Any]) -> None:
        """`unnamed` are the checkpoint callbacks whose folder Lightning chose."""
        self._trainer, self._member, self._unnamed = trainer, member, unnamed
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._place, self._own = SharedLoopState(self._read_place), LoopState(self._read_own)
        self._step_at_gap = 0
        self._is_in_gap = self._has_ended = self._must_seek = self._came_to_a_gap = False
        self._loader_states: list[Any] = []

    def run(self) -> None:
        fit, member = self._fit, self._member
        fit.setup_data()
        if self._trainer.limit_train_batches == 0 or fit.max_batches == 0:
            return
        self._set_up_validation()  # or a newcomer would exchange its lengths after the others had
        self._must_seek = fit.is_resuming
        if member.run:
            self._trainer._signal_connector.teardown()  # the job saves on these signals
        with member.training(self._setup()), self._with_gaps():
            self._take_up_place()
            fit.reset()
            fit.on_run_start()
            member.end_setup()
            self._run_to_the_end()
        rank_zero_only.rank = 0 if member.leads else max(member.rank, 1)
        fit._restarting = False
        fit.on_run_end()

    def _run_to_the_end(self) -> None:
        while True:
            try:
                self._step_at_gap = self._trainer.global_step
                self._run_epochs()
                self._has_ended = True
                return self._gap()
            except LoopMovedError:
                self._take_up_place()
                self._fit.reset()

    def _run_epochs(self) -> None:
        fit = self._fit
        with suppress(StopIteration):
            while not self._has_ended and not fit.done:
                fit.on_advance_start()
                fit.advance()
                fit.on_advance_end()
                fit.on_iteration_done()

    @contextmanager
    def _with_gaps(self) -> Iterator[None]:
        advance = self._epoch.advance

        def advance_after_gap(fetcher: Any) -> None:
            if self._must_seek:
                self._seek(fetcher)
            if self._trainer.global_step != self._step_at_gap:
                self._gap()
            advance(fetcher)

        self._epoch.advance = advance_after_gap
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
                yield
        except Stopped:
            if launcher := self._trainer.strategy.launcher:  # as Lightning's own handler does
                launcher.kill(signal.SIGTERM)
            raise
        finally:
            del self._epoch.advance

    def _gap(self) -> None:
        trainer, every = self._trainer, self._trainer.log_every_n_steps
        if every and not self._epoch._batches_that_stepped % every:
            self._member.record({})
        self._step_at_gap, self._is_in_gap = trainer.global_step, True
        try:
            self._member.gap()
        finally:
            self._is_in_gap = False

    def _setup(self) -> TrainerSetup:
        trainer, module = self._trainer, self._trainer.lightning_module
        configs = trainer.lr_scheduler_configs
        settings = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
        recipe = [dict(settings), module.hparams, trainer.datamodule and trainer.datamodule.hparams]
        if trainer.max_steps < 0 and any(config.interval == "step" for config in configs):
            settings["for a schedule by steps, the number of workers"] = self._member.shares
        # Under manual optimization, Lightning counts each optimizer's steps.
        batches = self._epoch.batch_progress.total.processed
        return TrainerSetup(
            module,
            trainer.optimizers,
            [config.scheduler for config in configs],
            trainer.global_step if module.automatic_optimization else batches,
            self._place,
            self._own,
            trainer.default_root_dir,
            settings,
            [recipe, trainer.accumulate_grad_batches, os.environ.get("PL_GLOBAL_SEED")],
        )

    def _set_up_validation(self) -> None:
        if self._trainer.enable_validation:
            self._trainer.validating = True
            self._epoch.val_loop.setup_data()
            self._trainer.training = True

    # What the job carries

    def _dump_checkpoint(self) -> dict[str, Any]:
        with self._member.alone():
            whole = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        return {key: part for key, part in whole.items() if not key.startswith(_NOT_SAVED)}

    def _read_place(self) -> dict[str, Any]:
        trainer, checkpoint = self._trainer, self._dump_checkpoint()
        # The job has the weights too, but a hook may have put others in their place.
        live = set(map(_identity, trainer.lightning_module.state_dict().values()))
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {k: v for k, v in weights if _identity(v) not in live}
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        return {
            "checkpoint": with_checksums(checkpoint),
            "in_gap": self._is_in_gap,
            "ended": self._has_ended,
            "should_stop": trainer.should_stop,
            "shares": self._member.shares,
            "metrics": trainer._logger_connector._callback_metrics,
            "saved": [
                {name: value for name, value in vars(c).items() if name in _OF_CHECKPOINT_CALLBACKS}
                for c in trainer.checkpoint_callbacks
            ],
            "loaded": [
                self._fit._last_train_dl_reload_epoch,
                self._epoch.val_loop._last_val_dl_reload_epoch,
            ],
        }

    def _read_own(self) -> dict[str, Any]:
        return {"of": self._reader(), "loaders": self._fit._combined_loader._state_dicts()}

    def _reader(self) -> list[int]:
        """A loader's own state holds only for the same share of the same epoch."""
        return [self._member.rank, self._member.shares, self._trainer.current_epoch]

    def _take_up_place(self) -> None:
        if not (place := self._place.take()):
            return
        trainer, member, own = self._trainer, self._member, self._own.take()
        with member.alone():
            self._restore(with_objects(place["checkpoint"], self._dump_checkpoint()))
            self._came_to_a_gap, self._has_ended = place["in_gap"], place["ended"]
            trainer.should_stop, self._must_seek = place["should_stop"], True
            trainer._logger_connector.reset_results()
            trainer._logger_connector._callback_metrics.update(place["metrics"])
            for callback, saved in zip(trainer.checkpoint_callbacks, place["saved"], strict=False):
                vars(callback).update(saved)
            self._reload_data(*place["loaded"])
        self._loader_states = own["loaders"] if own["of"] == self._reader() else []
        if place["shares"] != member.shares:
            self._rescale_batches(place["shares"] / member.shares)

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        """As Lightning does from its own checkpoint, without what the job has already set."""
        module, connector = self._trainer.lightning_module, self._trainer._checkpoint_connector
        checkpoint["state_dict"] = module.state_dict() | checkpoint["state_dict"]
        for callback in self._unnamed:  # each start has a new version_N, and would forget the best
            before = checkpoint["callbacks"].get(callback.state_key, {}).get("dirpath")
            if before and PurePath(before).parts[:-2] == PurePath(callback.dirpath).parts[:-2]:
                callback.dirpath = before
        call._call_lightning_module_hook(self._trainer, "on_load_checkpoint", checkpoint)
        connector._loaded_checkpoint = checkpoint
        try:
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_loops()
        finally:
            connector._loaded_checkpoint = {}

    def _reload_data(self, *last_reloads: float) -> None:
        fit, validation = self._fit, self._epoch.val_loop
        if self._trainer.reload_dataloaders_every_n_epochs:
            fit._last_train_dl_reload_epoch = validation._last_val_dl_reload_epoch = float("-inf")
            fit.setup_data()
            self._set_up_validation()
            fit._last_train_dl_reload_epoch, validation._last_val_dl_reload_epoch = last_reloads

    def _rescale_batches(self, factor: float) -> None:
        """For a run that resumes with another number of workers."""
        progress, group = self._epoch.batch_progress.current, self._trainer.accumulate_grad_batches
        done = int(min(progress.completed * factor, self._fit.max_batches - 1)) // group * group
        progress.reset()
        progress.increment_by(done)

    def _seek(self, fetcher: Any) -> None:
        """Lightning resumes an epoch's count of batches, but would read it again from the top."""
        fit, done = self._fit, self._epoch.batch_progress.current.ready
        loader, self._must_seek = fit._combined_loader, False
        if self._epoch.batch_progress.is_last_batch:  # only its validation may be left
            fetcher.reset()
            fetcher.done = True
            return
        if self._came_to_a_gap:
            self._begin_in_mid_epoch()
        if self._loader_states:
            loader._load_state_dicts(self._loader_states)
        elif loader._state_dicts() and not self._came_to_a_gap:
            return  # Lightning has restored them
        for each in loader.flattened:
            _set_sampler_epoch(each, self._trainer.current_epoch)
        iter(fetcher)
        if self._loader_states:
            fetcher.fetched += done
        else:
            deque(islice(getattr(fetcher, "iterator_wrapper", fetcher), done), maxlen=0)

    def _begin_in_mid_epoch(self) -> None:
        """A gap leaves Lightning nothing to finish, but callbacks set an epoch up at its start."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()
        with self._member.alone():
            call._call_callback_hooks(self._trainer, "on_train_epoch_start")
            call._call_lightning_module_hook(self._trainer, "on_train_epoch_start")


def _identity(value: Any) -> Any:
    return value.data_ptr() if isinstance(value, Tensor) and not value.is_sparse else id(value)
