"""`GossipTrainer`, in place of Transformers' `Trainer`."""

import json
import math
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from looseknit.cluster.limits import PATIENCE_SECONDS, SILENCE_SECONDS
from looseknit.errors import UsageError, require_extra
from looseknit.integrations.counts import Counts, JobCounts
from looseknit.integrations.member import (
    LoopMovedError,
    LoopState,
    Member,
    RunOption,
    SharedLoopState,
    TrainerSetup,
)
from looseknit.integrations.transformers_data import SamplerShare, StreamShare
from looseknit.strategies.base import Strategy

require_extra("transformers", "transformers", "accelerate")

from transformers import PreTrainedModel, Trainer  # noqa: E402
from transformers.trainer_callback import ExportableState  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint, has_length  # noqa: E402

from looseknit.integrations.transformers_device import keep_out_of_groups  # noqa: E402

__all__ = ["GossipTrainer"]

if not hasattr(Trainer, "get_resumed_dataloader"):
    raise UsageError("GossipTrainer needs a later Transformers: pip install 'transformers>=5.27'")
keep_out_of_groups()

_PLACE_FILE = "looseknit_place.json"
_FROM_THE_JOB = "the job's state"  # in place of a checkpoint's folder
_NOT_SAVED = (
    *("is_local_process_zero", "is_world_process_zero", "stateful_callbacks"),
    *("num_train_epochs", "train_batch_size", "logging_steps", "eval_steps", "save_steps"),
)
_COUNTERS = ("num_input_tokens_seen", "total_flos")
_MOST_STEPS_BETWEEN_RESHARING = 100
_NOT_RECORDED = ("_runtime", "_per_second", "_preparation_time")
_RECIPE = ("seed", "data_seed", "train_batch_size", "gradient_accumulation_steps", "max_grad_norm")
_SETTINGS = ("num_train_epochs", "max_steps", "lr_scheduler_type", "warmup_steps")


class GossipTrainer(Trainer):  # type: ignore[misc]
    """Use it in place of Transformers' `Trainer`, whose arguments it takes.

    Workers gossip after each optimizer step. The model is never wrapped in DDP.
    Each trains on its share of the data. Evaluation and checkpoints see the workers' mean model,
    and after `train` each holds it. The added arguments are those of `looseknit.distribute`, but
    `run` is by default a folder in `output_dir`.
    """

    gossips = True
    control: Any
    state: Any

    def __init__(
        self,
        *arguments: Any,
        strategy: str | Strategy = "gossip",
        run: RunOption = True,
        min_workers: int | None = None,
        timeout: float = SILENCE_SECONDS,
        patience: float = PATIENCE_SECONDS,
        **options: Any,
    ) -> None:
        self._member = Member(strategy, run, min_workers, timeout, patience)
        self._in_job = ExitStack()
        self._stream: StreamShare | None = None
        self._epoch = self._batches = self._fetched = self._step_at_gap = 0
        self._has_ended = self._was_moved = self._ignores_skip = False
        self._missing_checkpoint: Any = None
        super().__init__(*arguments, **options)

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        if args.deepspeed or args.fsdp or args.train_sampling_strategy == "batch_rebalance":
            raise UsageError(
                "GossipTrainer works with none of deepspeed, fsdp and batch_rebalance."
            )
        args.accelerator_config.dispatch_batches = False
        super().create_accelerator_and_postprocess()

    # The way through a job

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """A checkpoint need be on only one worker's disk."""
        found, out = resume_from_checkpoint or None, self.args.output_dir
        if found is True:
            found = get_last_checkpoint(out) if Path(out).is_dir() else None
        found = found if found and Path(found).is_dir() else None
        self._missing_checkpoint = None if found else resume_from_checkpoint
        return super().train(found, *arguments, **options)

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        with self._in_job:
            self._member.begin_setup()
            self._in_job.callback(self._member.end_setup)
            self._follow_leader()
            return super()._inner_training_loop(*arguments, **options)

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        self._epoch, self._batches = super()._init_training_state(*arguments, **options)
        return 0, 0  # `_run_epoch` is then called at least once, and runs them all

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        prepared = super()._prepare_for_training(max_steps, loader, checkpoint)
        self._has_ended = self._was_moved = False
        self._stream = loader if isinstance(loader, StreamShare) else None
        self._go_to(*self._place_in_checkpoint(checkpoint))
        self._counts = JobCounts(self._member.shares, self._counters())
        self._place, self._own = SharedLoopState(self._read_place), LoopState(self._read_own)
        self.state.compute_steps(self.args, max_steps)  # alike, whichever checkpoint each has read
        self._in_job.enter_context(self._member.training(self._setup(max_steps)))
        self._take_up_place(resumes=self._member.is_founder)
        self._follow_leader()
        if (missing := self._missing_checkpoint) and not self.state.global_step:
            where = f"in {self.args.output_dir}" if missing is True else f"at {missing}"
            raise UsageError(f"No worker has a checkpoint {where} to resume from.")
        return prepared

    def _run_epoch(self, **loop: Any) -> None:
        """All of them, since the job may move this worker to an earlier one."""
        self._member.end_setup()
        while True:
            try:
                self._run_epochs(loop)
                if not self._has_ended:
                    self._count()
                    self._count_and_reshare()
                self._has_ended = self.control.should_training_stop = True
                return self._member.gap()
            except LoopMovedError:
                self._take_up_place_in_loop()

    def _run_epochs(self, loop: dict[str, Any]) -> None:
        """The callbacks have been told that the first has begun."""
        state, args, first = self.state, self.args, self._epoch
        self._step_at_gap, self._ignores_skip = state.global_step, args.ignore_data_skip
        loop |= {"resume_from_checkpoint": _FROM_THE_JOB} if self._was_moved else {}
        while not self._is_over():
            if self._epoch > first:
                self.control = self.callback_handler.on_epoch_begin(args, state, self.control)
            place = {"epoch": self._epoch, "epochs_trained": first}
            place["steps_trained_in_current_epoch"] = self._fetched = self._batches
            if self._batches:  # they must be counted even so, or workers would end epochs apart
                args.ignore_data_skip = False  # until `get_resumed_dataloader`
            super()._run_epoch(**loop | place)
            self._go_to(self._epoch + 1, 0, 0)

    def _is_over(self) -> bool:
        state = self.state
        has_run_out = self.args.max_steps <= 0 and self._epoch >= state.num_train_epochs
        is_stopped = self._has_ended or self.control.should_training_stop
        return is_stopped or has_run_out or state.global_step >= state.max_steps

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        if self._member.job and self.state.global_step != self._step_at_gap:
            self._step_at_gap = self.state.global_step
            if self._can_reshare() and not self._step_at_gap % _MOST_STEPS_BETWEEN_RESHARING:
                self._count_and_reshare()
            self._member.gap()
            self._follow_leader()
        batches, items = super().get_batch_samples(*arguments, **options)
        self._fetched += len(batches)
        return batches, items

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        self._batches = self._fetched
        self._count()
        if self.control.should_evaluate or self.control.should_save:
            self._count_and_reshare()
        super()._maybe_log_save_evaluate(*arguments, **options)

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        self._in_job.close()
        self._follow_leader()
        return super()._finalize_training(*arguments, **options)

    def _setup(self, max_steps: int) -> TrainerSetup:
        args, data = self.args, self.train_dataset
        settings = {name: getattr(args, name) for name in _SETTINGS}
        recipe = [dict(settings), [getattr(args, name) for name in _RECIPE]]
        return TrainerSetup(
            self.model,
            [self.optimizer],
            [self.lr_scheduler],
            self.state.global_step,
            self._place,
            self._own,
            args.output_dir,
            settings | {"the number of steps, which follows the workers and batches": max_steps},
            [recipe, len(data) if has_length(data) else None],
        )

    def _follow_leader(self) -> None:
        """The leader prints and saves. Loggers and the bar stay where they were set up."""
        self.state.is_local_process_zero = leads = self._member.leads
        self.args.distributed_state.process_index = 0 if leads else max(self._member.rank, 1)

    # What the job carries

    def _read_place(self) -> dict[str, Any]:
        state = {name: part for name, part in vars(self.state).items() if name not in _NOT_SAVED}
        scaler = self.accelerator.scaler
        return {
            "state": json.dumps(state, default=_as_plain),
            "callbacks": [each.state()["attributes"] for each in self._stateful_callbacks()],
            "scaler": scaler and scaler.state_dict(),
            "data": self._place_in_data(),
            "readers": self._stream.ranks if self._stream is not None else [],
            "ended": self._has_ended,
            "should_stop": self.control.should_training_stop,
            "counts": [self._counts.workers, self._counts.exact],
        }

    def _read_own(self) -> dict[str, Any]:
        return {"rank": self._member.rank, "counts": self._counts.own}

    def _take_up_place(self, resumes: bool = False) -> None:
        """A job that `resumes` has other workers than those who saved."""
        if not (place := self._place.take()):
            return
        own, self._was_moved = self._own.take(), True
        vars(self.state).update(json.loads(place["state"]))
        for callback, saved in zip(self._stateful_callbacks(), place["callbacks"], strict=False):
            vars(callback).update(saved)
        if self.accelerator.scaler and place["scaler"]:
            self.accelerator.scaler.load_state_dict(place["scaler"])
        if self._stream is not None and not resumes:
            self._stream.ranks = place["readers"]
        self._go_to(*place["data"])
        self._has_ended, self.control.should_training_stop = place["ended"], place["should_stop"]
        workers, exact = place["counts"]
        # Another worker's own counts are still to come from it. Ours may be in the totals by now.
        counts = own["counts"] if own["rank"] == self._member.rank else {}
        if exact == self._counts.exact:
            counts = counts or self._counts.own
        self._counts = JobCounts(workers, exact, counts)
        self._set_counters(self._counts.totals())

    def _take_up_place_in_loop(self) -> None:
        """The means that the trainer logs stay those of the steps that this process took."""
        state = self.state
        step, tokens = state.global_step, state.num_input_tokens_seen
        self._take_up_place()
        self._initial_global_step += state.global_step - step
        self._globalstep_last_logged += state.global_step - step
        self._initial_num_input_tokens_seen += state.num_input_tokens_seen - tokens
        self._follow_leader()
        with self._member.alone():
            self.control = self.callback_handler.on_epoch_begin(self.args, state, self.control)

    def _stateful_callbacks(self) -> list[Any]:
        return [c for c in self.callback_handler.callbacks if isinstance(c, ExportableState)]

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint != _FROM_THE_JOB:
            super()._load_rng_state(checkpoint)

    # Data

    def get_train_dataloader(self) -> Any:
        loader, member = super().get_train_dataloader(), self._member
        is_stream = isinstance(self.train_dataset, IterableDataset)
        return StreamShare(loader, member.rank, [*range(member.shares)]) if is_stream else loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._ignores_skip:
            self.args.ignore_data_skip = True
            if self._stream is not None:
                self._stream.position = 0
        if self._ignores_skip or self._stream is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _get_train_sampler(self, *arguments: Any) -> Any:
        whole, member = super()._get_train_sampler(*arguments), self._member
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return whole and SamplerShare(whole, member.share, member.shares, seed + member.order)

    def _place_in_data(self) -> list[int]:
        """The epoch, and the examples that all workers have taken of it, as batches and a size."""
        if self._stream is not None:
            return [self._epoch, self._stream.position, self._train_batch_size]
        return [self._epoch, self._batches, self._member.shares * self._train_batch_size]

    def _place_in_checkpoint(self, checkpoint: str | None) -> list[int]:
        """Transformers takes a stream to be in its first pass."""
        if checkpoint and not self.args.ignore_data_skip and not has_length(self.train_dataset):
            with suppress(FileNotFoundError):  # the plain trainer wrote it
                return json.loads(Path(checkpoint, _PLACE_FILE).read_text())
        return [self._epoch, self._batches, self._member.shares * self._train_batch_size]

    def _go_to(self, epoch: int, batches: int, size: int) -> None:
        group, ours = self.args.gradient_accumulation_steps, self._place_in_data()[-1]
        self._epoch = epoch
        if self._stream is not None:
            self._stream.position = batches * size // ours
            steps = math.ceil(self._stream.position / len(self._stream.ranks) / group)
            # Transformers ends a pass after `max_steps`, which fewer workers would reach too soon.
            self._batches = min(steps, self.state.global_step) * group
        else:
            self._batches = batches if size == ours else batches * size // ours // group * group

    def _can_reshare(self) -> bool:
        """Data with a length keeps its shares, since the number of steps follows from them."""
        return self._stream is not None and not has_length(self.train_dataset)

    # Figures

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        loss = super().training_step(*arguments, **options)
        self._member.show_loss(loss * self.current_gradient_accumulation_steps)
        return loss

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        super().log(logs, *arguments, **options)
        kept = (name for name in logs if name != "loss" and not name.endswith(_NOT_RECORDED))
        self._member.record({name: logs[name] for name in kept})

    def _counters(self) -> Counts:
        return {name: getattr(self.state, name) for name in _COUNTERS}

    def _set_counters(self, counts: Counts) -> None:
        for name in _COUNTERS:
            setattr(self.state, name, counts[name])

    def _count(self) -> None:
        self.store_flos()
        self._set_counters(self._counts.estimate(self._counters()))

    def _count_and_reshare(self) -> None:
        """All workers do so at one step, and thereby agree on who reads the stream from there."""
        said = self._member.gather([self._member.rank, self._counts.own])
        self._set_counters(self._counts.make_exact([counts for _, counts in said]))
        if self._stream is not None and self._can_reshare():
            self._stream.ranks = sorted(rank for rank, _ in said)

    # The mean model

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Each worker scores all of the data, so that metrics are exact with nothing exchanged."""
        with self._member.averaged():
            return super().evaluate(*arguments, **options)

    def _evaluate(self, trial: Any, ignored: Any, skip_scheduler: bool = False) -> Any:
        if skip_scheduler and self._was_moved:  # `eval_on_start`, which the job is past
            return {}
        return super()._evaluate(trial, ignored, skip_scheduler)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with self._member.averaged():
            self._follow_leader()
            super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)
            Path(output_dir, _PLACE_FILE).write_text(json.dumps(self._place_in_data()))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # In a script that has a process group, only its rank 0 would save, and that may be dead.
        models = [part for part in self.model.modules() if isinstance(part, PreTrainedModel)]
        for model in models:
            model.should_save_on_this_rank = bool
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            for model in models:
                del model.should_save_on_this_rank
        if _internal_call:
            self._member.gather(None)  # each worker then looks for the best checkpoint's folder


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
