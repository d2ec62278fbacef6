"""The model in an unfinished run's last checkpoint: the mean of the workers' files on this disk."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.job.buffer_means import is_direction
from looseknit.job.recovery.snapshot import open_snapshot
from looseknit.replica.fragments import as_real, pieces_of
from looseknit.replica.packing import Packed, load
from looseknit.replica.tensor_file import read_header
from looseknit.runs.checkpoints import Checkpoints, DamagedError, Name, Shard, require_own
from looseknit.runs.folder import RunFolder

log = logging.getLogger(__name__)

_FROZEN = re.compile(r"frozen with checksum ([0-9a-f]{8})")
_OUTSIDE_THE_MODEL = re.compile(r"\d+ of the optimizer")
_LISTINGS = 3


def plain_name(name: str) -> str:
    """As it was before `torch.compile`."""
    return name.replace("_orig_mod.", "")


@dataclass
class _File:
    """What one worker saved of the model."""

    parameters: Mapping[str, Any]
    buffers: Mapping[str, Any] = field(default_factory=dict)
    extra_states: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[str, str | None] | None = None
    frozen: Mapping[str, int] = field(default_factory=dict)
    steps: int = 0
    run: str = ""


class SavedModel:
    """Its tensors stay in their files until they are read. Keys are those of the state dict."""

    def __init__(self, files: Sequence[_File]) -> None:
        self._files, first = files, files[0]
        saved = {**first.parameters, **first.buffers}
        own = {plain_name(name): name for name in saved if not _OUTSIDE_THE_MODEL.fullmatch(name)}
        self._names = {key: name for key, name in (first.names or own).items() if name in saved}
        self.knows_ties = first.names is not None
        """If not, tied tensors have only the first of their keys."""
        self.frozen = {key: mark for key, mark in first.frozen.items() if key not in self._names}
        """The checksums of the weights that are left out."""

    def keys(self) -> list[str]:
        return list(self._names)

    def extra_states(self) -> dict[str, Any]:
        states = self._files[0].extra_states.items()
        return {plain_name(f"{name}._extra_state").lstrip("."): load(x) for name, x in states}

    def tensors(self) -> dict[str, Tensor]:
        """Tied keys share one."""
        read = {
            name: self.read(key) for name, key in {n: k for k, n in self._names.items()}.items()
        }
        return {key: read[name] for key, name in self._names.items()}

    def read(self, key: str, into: Tensor | None = None) -> Tensor:
        """It fills and returns `into`, if that fits. What has no mean is the first worker's."""
        name, files = self._names[key], self._files
        is_buffer = name in files[0].buffers
        saved = [(file.buffers if is_buffer else file.parameters).get(name) for file in files]
        tensor: Tensor = load(saved[0], into)
        has_mean = len(saved) > 1 and _are_alike(saved) and as_real(tensor).is_floating_point()
        if has_mean and not (is_buffer and all(is_direction(load(each)) for each in saved)):
            _average(saved, as_real(tensor.detach()))
        return tensor


def _are_alike(saved: Sequence[Any]) -> bool:
    dense = all(isinstance(each, Packed) for each in saved)
    return dense and len({(each.stored.dtype, each.stored.shape) for each in saved}) == 1


def _average(saved: Sequence[Any], mean: Tensor) -> None:
    """A fragment at a time, rounded once."""
    sources = [each.stored.pieces(mean) for each in saved]
    for view in pieces_of(mean):
        total = torch.zeros(view.shape, dtype=torch.float64)
        for source in sources:
            total += next(source)[1].double()
        view.copy_(total.div_(len(sources)))


def has_model(folder: RunFolder) -> bool:
    """A user's loop may save a model of its own there before it ends."""
    return folder.is_finished() or (folder.model.exists() and not folder.identity().own_loop)


@contextmanager
def last_checkpoint(folder: RunFolder) -> Iterator[SavedModel]:
    """It says which it is, so that nobody takes it for the finished model."""
    federated = "fed" in folder.read_config()["command"]
    with ExitStack() as stack:
        name, opened = _open_last(folder, stack)
        path = folder.checkpoints / str(name)
        files = [_of_round(f) if federated else _of_snapshot(f, str(path)) for f in opened]
        for file in files:
            require_own(folder.checkpoints, file.run, folder.identity().id)
        log.warning(
            "%s has no finished model. This is its checkpoint %s, %s%s.",
            *(folder.path, name, _progress(folder, name, max(file.steps for file in files))),
            f": the mean of {len(files)} workers' files" * (len(files) > 1),
        )
        yield SavedModel(files)


def _progress(folder: RunFolder, name: Name, steps: int) -> str:
    command = folder.read_config()["command"]
    if "fed" in command:
        return f"after round {name.epoch}"
    if "steps" in command:
        return f"at step {steps:,} of {command['steps']:,}"
    of_all = f" of {command['epochs']}" if "epochs" in command else ""
    return f"at step {steps:,}" + f", after epoch {name.epoch}{of_all}" * (name.epoch > 0)


def _open_last(folder: RunFolder, stack: ExitStack) -> tuple[Name, list[IO[bytes]]]:
    """As in a resume, one with a damaged file is the last resort."""
    checkpoints, damaged = Checkpoints(folder.checkpoints), set[tuple[Name, Shard]]()
    for _ in range(_LISTINGS):  # a job that is still training removes the oldest
        if not (listed := checkpoints.shards()):
            raise folder.nothing_saved()
        while found := _best(listed, damaged):
            with ExitStack() as attempt:
                name, files = found[0], []
                try:
                    for shard in found[1]:
                        files.append(attempt.enter_context(checkpoints.open(name, shard)))
                except DamagedError as error:
                    log.warning("%s It is passed over.", error)
                    damaged.add((name, shard))
                    continue
                stack.enter_context(attempt.pop_all())
                return name, files
    raise UsageError(f"Every checkpoint in {folder.checkpoints} is damaged. Restore one.")


def _best(
    listed: Sequence[tuple[Name, Shard]], damaged: set[tuple[Name, Shard]]
) -> tuple[Name, list[Shard]] | None:
    by_rank: dict[Name, dict[int, Shard]] = defaultdict(dict)
    for name, shard in sorted(set(listed) - damaged):
        by_rank[name][shard.rank] = shard
    spoilt = {name for name, _ in damaged}
    best = max(by_rank, key=lambda name: (name not in spoilt, name), default=None)
    return (best, list(by_rank[best].values())) if best else None


def _of_snapshot(file: IO[bytes], source: str) -> _File:
    snapshot = open_snapshot(file, source)
    frozen = {
        plain_name(name.removeprefix("parameter ")): int(found[1], 16)
        for name, fact in snapshot["facts"].items()
        if name.startswith("parameter ") and (found := _FROZEN.search(fact))
        if not _OUTSIDE_THE_MODEL.search(name)
    }
    return _File(
        snapshot["parameters"],
        snapshot["buffers"],
        snapshot.get("extra_states", {}),
        snapshot.get("names"),
        frozen,
        snapshot["position"]["steps"],
        snapshot.get("setup", {}).get("run", ""),
    )


def _of_round(file: IO[bytes]) -> _File:
    """A federation saves its whole model, beside what it needs itself in brackets."""
    tensors = {name: s for name, s in read_header(file).items() if not name.startswith("(")}
    strides = {name: torch.empty(s.shape, device="meta").stride() for name, s in tensors.items()}
    return _File({name: Packed(stored, strides[name]) for name, stored in tensors.items()})
