"""One replica's whole state: what a checkpoint holds, and what a newcomer is given."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import IO, Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map

from looseknit.cluster.siblings import Siblings
from looseknit.errors import UsageError
from looseknit.job.agreement import LAYOUT
from looseknit.job.data.position import Position
from looseknit.job.data.random_states import random_states
from looseknit.job.recovery.gathering import Gathering
from looseknit.job.worker import Worker
from looseknit.replica.packing import load, pack, unpack
from looseknit.replica.shards import is_sharded

FORMAT_VERSION = 1
Snapshot = dict[str, Any]
"""Its tensors are still in its file, until they are given to `load`."""

_EACH_WORKERS_OWN = ("buffers", "extra_states", "state", "random", "mixer")


@contextmanager
def snapshot_of(
    worker: Worker, with_mixer: bool = True, **more: Any
) -> Iterator[Callable[[], Iterator[bytes | memoryview]] | None]:
    """All of the replica enter it. The first gets a way to the bytes, which are no copy."""
    state, gathering = _state(worker, with_mixer), Gathering(siblings := worker.group.siblings)
    if siblings.size > 1:
        more["siblings"] = gathering.others(_unlike_the_firsts(state, siblings))
    whole = gathering.whole(state) | more
    with gathering.serving() as is_first:
        yield (lambda: pack(whole)) if is_first else None


def own_part(snapshot: Snapshot, worker: Worker) -> Snapshot | None:
    """As this worker's counterpart saved it, if that replica was laid out as this one is."""
    index = worker.group.siblings.index
    if not index or not has_same_layout(snapshot, worker):
        return None if index else snapshot
    parts = snapshot["siblings"][index - 1].items()
    return snapshot | {key: unpack(io.BytesIO(load(data).numpy())) for key, data in parts}


def has_same_layout(snapshot: Snapshot, worker: Worker) -> bool:
    return bool(snapshot["facts"].get(LAYOUT) == worker.facts.get(LAYOUT))


def _unlike_the_firsts(state: Snapshot, siblings: Siblings) -> dict[str, bytes]:
    digests = {}
    for key in _EACH_WORKERS_OWN:
        digest = hashlib.sha256()
        for block in pack(state[key]):
            digest.update(block)
        digests[key] = digest.hexdigest()
    firsts = siblings.first("saving", digests)
    return {
        key: b"".join(map(bytes, pack(state[key])))
        for key in digests
        if digests[key] != firsts[key]
    }


def _state(worker: Worker, with_mixer: bool) -> Snapshot:
    """Frozen weights are left out: the script that resumes loads them as the first one did."""
    replica = worker.replica
    groups, state = worker.after_batches or schedules(worker)
    first, *others = map(_with_groups, replica.optimizers.state_dicts(), groups)
    return {
        "format_version": FORMAT_VERSION,
        "facts": worker.facts,
        "setup": asdict(worker.setup),
        "position": asdict(worker.position),
        "parameters": replica.trainable,
        "trained": replica.what_is_trained(),
        "names": replica.names_in_state_dict(),
        "buffers": replica.buffers.current(),
        "extra_states": replica.buffers.extra_states(),
        "optimizer": first,
        "other_optimizers": others,
        "optimizer_class": replica.optimizers.kind,
        "state": state,
        "random": random_states(replica.weights.device),
        "draws_apart": worker.draws_apart,
        "mixer": worker.mixer.state_dict() if with_mixer else None,
    }


def schedules(worker: Worker) -> tuple[list[Any], dict[str, Any]]:
    """What the end of an epoch's body may advance: the optimizers' rates, and the user's state."""
    state = {name: part.state_dict() for name, part in worker.state.items()}
    return [each.get("param_groups") for each in worker.replica.optimizers.state_dicts()], state


def open_snapshot(file: IO[bytes], source: str) -> Snapshot:
    snapshot: Snapshot = unpack(file)
    if snapshot["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{source} is from a later looseknit. Upgrade to read it.")
    return snapshot


def load_training_state(worker: Worker, snapshot: Snapshot, own: Snapshot | None = None) -> None:
    """All but the parameters, the random states and the mixer's.

    Given this worker's `own`, only the place in the loop and the schedules are the other's.
    """
    replica, own = worker.replica, own or snapshot
    replica.train_again(**snapshot.get("trained", {"groups": [], "unfrozen": []}))
    replica.buffers.load(own["buffers"])
    replica.buffers.load_extra_states(own.get("extra_states", {}))
    for name, part in worker.state.items():
        # Only a module's tensors are known to be its own, and so safe to overwrite.
        into = part.state_dict() if isinstance(part, nn.Module) else None
        if into is None and replica.is_sharded:
            into = tree_map(lambda t: t.clone() if is_sharded(t) else None, part.state_dict())
        source = snapshot if isinstance(part, LRScheduler) else own
        part.load_state_dict(load(source["state"][name], into=into))
    groups = (each.get("param_groups") for each in _optimizers(snapshot))
    replica.optimizers.load(list(map(_with_groups, _optimizers(own), groups)))
    worker.position = Position(**snapshot["position"])
    worker.group.own.steps = worker.position.steps


def _optimizers(snapshot: Snapshot) -> list[dict[str, Any]]:
    return [snapshot["optimizer"], *snapshot.get("other_optimizers", ())]


def _with_groups(state: dict[str, Any], groups: Any) -> dict[str, Any]:
    return state if groups is None else state | {"param_groups": groups}
