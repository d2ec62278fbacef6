"""`fed simulate`: the rounds of a deployment, with messages handed over in memory."""

import copy
import functools
import itertools
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import ConcatDataset

from looseknit.errors import UsageError, quoted
from looseknit.federated.federation import Federation
from looseknit.federated.founding import Data, Founding, as_examples, paths_in
from looseknit.federated.layout import load_state
from looseknit.federated.local import Learner
from looseknit.federated.messages import RefusedError
from looseknit.federated.options import Options
from looseknit.federated.plan import Account
from looseknit.federated.round import UPDATE, Round
from looseknit.federated.settings import PoolSettings, RoundSettings, SplitSettings
from looseknit.federated.simulation.pool import Train, training
from looseknit.federated.simulation.splits import clients_from_files, dealt
from looseknit.federated.site import Site
from looseknit.federated.units import Scales, norms_of
from looseknit.progress import Show, showing_progress
from looseknit.tasks.own import OwnExamples
from looseknit.tasks.task import Examples, FullTask, Task
from looseknit.training.evaluation import in_words
from looseknit.training.settings import StepSettings

log = logging.getLogger(__name__)

_MOST_PROBED = 9
_ADVICE = "If training diverged, lower --lr or set --clip, and start again with --overwrite."


def simulate(
    task: str | Task,
    data: Data,
    *,
    out: str | os.PathLike[str],
    val: Data = None,
    server_data: Data = None,
    config: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train a model by federated learning on this machine. Returns the run's summary.

    Args:
        task: "image", "text", "lm", "table", "tracks", a `looseknit.Task`, or "file.py:object".
        data: paths or a dataset, to split; or a dict of each client's paths or dataset.
        out: the run folder. The same call on an unfinished run resumes it.
        val: paths or a dataset, to score each round's model on.
        server_data: paths or a dataset, which the server trains on after each round.
        config: a TOML file of options, or the name of a recipe.
        overwrite: replace the run that is in `out`.
        options: those of `looseknit fed simulate`, such as `rounds=20`.
    """
    founding = Founding("simulate", task, Options.of("simulate", options, config), out)
    parts = data.values() if isinstance(data, Mapping) else [data]
    with founding.begun(list(map(paths_in, parts)), server_data, val, overwrite):
        full = founding.create_task()
        clients = _clients(full, data, founding.options)
        sizes = {name: len(examples) for name, examples in clients.items()}
        pooled, checksum = _pooled(clients.values()), zlib.crc32(ascii(sizes).encode())
        rounds = founding.options[RoundSettings]
        kept = _in_the_same_units(
            clients, 0 if task == "table" else founding.unit_tolerance, rounds
        )
        trained = _pooled(kept.values())
        is_robust = rounds.aggregate != "mean"  # so some may be liars
        probed = list(kept.values())[:: 1 + len(kept) // (_MOST_PROBED + 1)]
        names = sorted(clients)
        federation = founding.federation(
            len(clients),
            checksum,
            pooled,
            probed if is_robust else [trained],
            [sizes[n] for n in names],
        )
        if not federation.plan.is_private:  # under which nothing exact may be said of their data
            counts = len(sizes), min(sizes.values()), max(sizes.values())
            log.info("%s clients, with %s to %s examples each.", *map("{:,}".format, counts))
        if federation.plan.example_privacy and len(founding.accounts) != len(names):
            raise UsageError("The clients have changed. Restore them, or add --overwrite.")
        accounts = dict(zip(names, founding.accounts, strict=False))
        _run(federation, names, kept, accounts, founding.options[PoolSettings].workers)
        if federation.plan.is_private:
            return federation.finish({})
        about: dict[str, Any] = {"train_examples": len(trained)}
        if len(kept) < len(clients):
            about["clients_left_out"] = len(clients) - len(kept)
        if not founding.val:
            paths = paths_in(data) if len(kept) == len(clients) else []
            scores = federation.learner.score(
                full.read_training_to_score(paths) if paths else trained
            )
            log.info("Nothing is held out. On the training data: %s.", in_words(scores))
            about |= scores
        return federation.finish(about)


def _pooled(clients: Iterable[Examples]) -> Examples:
    return OwnExamples(ConcatDataset(clients), "the clients")  # type: ignore[arg-type]


def _in_the_same_units(
    clients: dict[str, Examples], tolerance: float, rounds: RoundSettings
) -> dict[str, Examples]:
    if not tolerance:
        return clients
    scales = {name: Scales(examples) for name, examples in clients.items()}
    norms = norms_of(scales.values(), rounds)
    odd = {name: why for name, own in scales.items() if (why := own.complaint(norms, tolerance))}
    for name, why in odd.items():
        remedy = "Convert its units, or raise --unit-tolerance."
        if 2 * len(odd) >= len(clients):
            raise UsageError(f"The clients' units differ. Of {quoted(name)}, {why}. {remedy}")
        log.warning("%s is left out: %s. %s", quoted(name), why, remedy)
    return {name: examples for name, examples in clients.items() if name not in odd}


def _clients(task: FullTask, data: Data, options: Options) -> dict[str, Examples]:
    split, seed = options[SplitSettings], options[StepSettings].seed
    if paths := paths_in(data):
        return clients_from_files(task, paths, split, seed)
    if not isinstance(data, Mapping):
        if split.partition_by:
            raise UsageError("--partition-by is for tables. Give a dict of the clients' datasets.")
        return dealt(OwnExamples(data, "the data"), split, seed)
    if split.model_dump(exclude_none=True) or not data:
        raise UsageError("A dict of data needs a client or more, and no option to split it.")
    read = {
        str(name): as_examples(own, str(name), task.read_training) for name, own in data.items()
    }
    return {name: examples or OwnExamples([], name) for name, examples in read.items()}


def _run(
    federation: Federation,
    enrolled: list[str],
    clients: dict[str, Examples],
    accounts: dict[str, Account],
    workers: int,
) -> None:
    server, plan = federation.learner, federation.plan
    learner = Learner(server.task, copy.deepcopy(server.model), plan)
    needs_messages = plan.secure or plan.is_private or plan.rounds.sparse or workers > 1
    is_direct = not needs_messages and plan.rounds.aggregate == "mean"
    learners = [learner]
    if is_direct and all(tensor.is_cpu for tensor in server.state.values()):
        # The sum is twice a model's size, and two clients can share one pass over it.
        learners.append(Learner(server.task, copy.deepcopy(server.model), plan))
    told = {n: accounts[n].examples if accounts else len(own) for n, own in clients.items()}
    with (
        training(learner, server.state, clients, accounts, workers) as train,
        showing_progress() as show,
    ):
        while not federation.is_over:
            round = federation.open_round(enrolled, present=sorted(clients))
            note = functools.partial(_show_progress, show, round.number, plan.rounds.rounds)
            if is_direct and _add_up_directly(round, learners, server, clients, note):
                round.close_phase()
            sites = {n: Site(plan, server.layout, told[n]) for n in round.waiting_for}
            while round.phase:
                _ask_all(round, sites, train, note)
                round.close_phase()
            if not federation.conclude(round, must_save=False):
                federation.note_failure(round, _ADVICE, may_differ=len(round.chosen) < len(clients))


def _add_up_directly(
    round: Round,
    learners: list[Learner],
    server: Learner,
    clients: dict[str, Examples],
    note: Callable[[float], None],
) -> bool:
    """The sum that messages would give, with far less traffic to memory.

    It checks only the sum. If that is not finite it returns False, and messages find the culprit.
    """
    total, summed = round.total, {slot.name for slot in server.layout.entries}
    for learner in learners:
        load_state(learner.state, server.state)
    for done in range(0, len(round.chosen), len(learners)):
        group = [clients[name] for name in round.chosen[done : done + len(learners)]]
        for learner, examples in zip(learners, group, strict=False):
            total.losses.append((learner.train_as_client(examples, round.number), len(examples)))
            load_state({n: t for n, t in learner.state.items() if n not in summed}, server.state)
        states = [learner.state for learner in learners[: len(group)]]
        total.take_changes(states, server.state, [len(examples) for examples in group])
        note(done / len(round.chosen))
    if is_finite := math.isfinite(total.sum.sum() + total.loss()):
        round.accepted = set(round.chosen)
    else:
        total.clear()
    return is_finite


def _ask_all(
    round: Round, sites: dict[str, Site], train: Train, note: Callable[[float], None]
) -> None:
    names = sorted(round.waiting_for)
    updates = train(names if round.phase == UPDATE else [], round.number)
    for done, name in enumerate(names):
        trained = list(itertools.islice(updates, 1))  # also if it withdraws, to stay in step
        answer = sites[name].answer(round.instruction(name), trained.pop)
        try:
            round.accept(name, answer)
        except RefusedError as error:
            log.warning("Round %d: %s is refused: %s.", round.number, quoted(name), error)
        if round.phase == UPDATE:
            note(done / len(names))


def _show_progress(show: Show, round: int, rounds: int, share: float) -> None:
    show((round - 1 + share) / rounds, f"round {round}/{rounds}")
