"""`fed simulate`: the rounds of a deployment, with messages handed over in memory."""

import copy
import itertools
import logging
import os
import zlib
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset

from looseknit.errors import LooseknitError, UsageError, quoted
from looseknit.federated.federation import Federation
from looseknit.federated.founding import Data, Founding, as_examples, paths_in
from looseknit.federated.local import Learner
from looseknit.federated.messages import RefusedError
from looseknit.federated.options import Options
from looseknit.federated.round import UPDATE, Round
from looseknit.federated.settings import PoolSettings, SplitSettings
from looseknit.federated.simulation.pool import Train, training
from looseknit.federated.simulation.splits import clients_from_files, dealt
from looseknit.federated.site import Site
from looseknit.progress import Show, showing_progress
from looseknit.tasks.own import OwnExamples
from looseknit.tasks.task import Examples, FullTask, Task
from looseknit.training.evaluation import in_words
from looseknit.training.settings import StepSettings

log = logging.getLogger(__name__)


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
        task: "image", "text", "lm", "tracks", a `looseknit.Task`, or "file.py:object".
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
    with founding.begun(
        [p for part in parts for p in paths_in(part)], server_data, val, overwrite
    ) as full:
        clients = _clients(full, data, founding.options)
        sizes = {name: len(examples) for name, examples in clients.items()}
        pooled = OwnExamples(ConcatDataset(clients.values()), "the clients")  # type: ignore[arg-type]
        federation = founding.federation(len(clients), zlib.crc32(ascii(sizes).encode()), pooled)
        fewest, most = min(sizes.values()), max(sizes.values())
        log.info(
            "%s clients, with %s to %s examples each.",
            *map("{:,}".format, (len(sizes), fewest, most)),
        )
        _run(federation, clients, founding.options[PoolSettings].workers)
        if federation.plan.privacy:  # nothing exact may be said of the clients' data
            return federation.finish({})
        about: dict[str, Any] = {"train_examples": sum(sizes.values())}
        if not founding.val:
            paths = paths_in(data)
            scores = federation.learner.score(
                full.read_training_to_score(paths) if paths else pooled
            )
            federation.require_sound(scores)
            log.info("Nothing is held out. On the training data: %s.", in_words(scores))
            about |= scores
        return federation.finish(about)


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


def _run(federation: Federation, clients: dict[str, Examples], workers: int) -> None:
    server, names = federation.learner, sorted(clients)
    learner = Learner(server.task, copy.deepcopy(server.model), server.plan)
    with training(learner, server.state, clients, workers) as train, showing_progress() as show:
        while not federation.is_over:
            round = federation.open_round(names, present=names)
            sites = {n: Site(server.plan, server.layout, len(clients[n])) for n in round.chosen}
            while round.phase:
                _ask_all(round, sites, train, show, server.plan.rounds.rounds)
                round.close_phase()
            if not federation.conclude(round, must_save=False):
                raise LooseknitError(
                    f"Round {round.number} failed: {round.failure}. If training diverged, lower "
                    "--lr or set --clip, and start again with --overwrite."
                )


def _ask_all(round: Round, sites: dict[str, Site], train: Train, show: Show, rounds: int) -> None:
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
            show((round.number - 1 + done / len(names)) / rounds, f"round {round.number}/{rounds}")
