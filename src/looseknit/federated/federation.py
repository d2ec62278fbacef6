"""The global model from round to round, whether its clients are simulated or remote."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from looseknit.errors import LooseknitError
from looseknit.federated.aggregation import OuterOptimizer, Total
from looseknit.federated.journal import Journal, write_model
from looseknit.federated.layout import load_state
from looseknit.federated.local import Learner
from looseknit.federated.messages import Payload
from looseknit.federated.round import Round
from looseknit.tasks.task import Examples
from looseknit.training.evaluation import in_words
from looseknit.training.probe import Probe

log = logging.getLogger(__name__)


class DivergedError(LooseknitError):
    pass


class Federation:
    def __init__(
        self,
        learner: Learner,
        journal: Journal,
        own: Examples | None,
        val: Examples | None,
        secure_threshold: float | None,
        probe: Probe | None,
    ) -> None:
        """`learner` has the global model, and `own` is the server's data to train on."""
        self.learner, self.plan, self.layout = learner, learner.plan, learner.layout
        self.round = self.spent = 0
        """Rounds that are in the model, and that count against the privacy budget."""
        self.figures: dict[str, Any] = {}
        self._journal, self._own, self._val, self._threshold = journal, own, val, secure_threshold
        self._probe = probe
        self._outer = OuterOptimizer(self.plan.rounds, self.layout.parameters)
        self._total, self._began = Total(self.layout), time.monotonic()

    def restore(self, saved: Payload) -> None:
        load_state(self.learner.state, saved.tensors)
        load_state(
            self._outer.state, {name: saved.tensors[f"({name})"] for name in self._outer.state}
        )
        self.round, self.figures = saved.fields["round"], saved.fields["figures"]
        self._began -= self.figures["seconds"]

    @property
    def is_over(self) -> bool:
        if self.round >= self.plan.rounds.rounds or not (privacy := self.plan.privacy):
            return self.round >= self.plan.rounds.rounds
        from looseknit.federated.privacy.accounting import affords

        return not affords(privacy, self.spent + 1)

    def open_round(self, enrolled: Sequence[str], present: Sequence[str]) -> Round:
        plan, number = self.plan, self.round + 1
        if plan.privacy:  # a client's chance must not depend on who else is there
            from looseknit.federated.privacy.randomness import poisson_sample

            chosen = sorted({*poisson_sample(enrolled, plan.privacy.rate)} & {*present})
        else:
            order = np.random.default_rng([plan.step.seed, number]).permutation(sorted(present))
            chosen = order[: plan.rounds.clients_per_round].tolist()
        if not plan.secure:
            return Round(number, chosen, plan, self.layout, self._total)
        from looseknit.federated.privacy.secure_round import SecureRound

        return SecureRound(number, chosen, plan, self.layout, self._total, self._threshold)

    def conclude(self, round: Round, must_save: bool) -> bool:
        """Returns whether it counted. Under differential privacy even an empty one does."""
        if round.failure and not self.plan.privacy:
            return False
        figures = self._apply(round.total)
        self.round, self.spent = self.round + 1, self.spent + 1
        if self._own:
            self.learner.train_as_server(self._own, self.round)
        scores = self.learner.score(self._val) if self._val else {}
        self.require_sound(scores)
        figures |= {"seconds": int(1000 * (time.monotonic() - self._began)) / 1000}
        self.figures = {"round": self.round} | figures | scores
        if self.plan.privacy:  # nothing noisy may be seen before it is accounted for
            self._save()
        self._journal.folder.record(self.figures)
        if not self.plan.privacy and (must_save or self.is_over or self._journal.is_worth_saving()):
            self._save()
        self._announce(scores)
        return True

    def finish(self, about: dict[str, Any]) -> dict[str, Any]:
        """Writes the model, and returns the summary."""
        if self.round < self.plan.rounds.rounds:
            log.warning("Stopped after round %d: another would exceed --dp-epsilon.", self.round)
        summary = (
            self.figures | {"held_out": bool(self._val)} | about | self._privacy_spent(self.spent)
        )
        write_model(self._journal.session, self.learner.model, summary)
        return summary

    def require_sound(self, scores: dict[str, float]) -> None:
        """Of the global model, with those scores."""
        sums = (float(self.learner.state[name].sum()) for name, _, _ in self.layout.trained)
        probe = self._probe if self.is_over else None
        far_worse = probe and probe.is_far_worse(probe.loss(scores))
        if far_worse or not all(map(math.isfinite, [*sums, *scores.values()])):
            raise DivergedError(
                f"Training diverged in round {self.round}. Lower --lr, --outer-lr or --server-lr, "
                "and start again with --overwrite."
            )

    def _apply(self, total: Total) -> dict[str, Any]:
        figures: dict[str, Any] = {"clients": total.clients}
        if total.loss is not None:
            figures["train_loss"] = total.loss / total.weight
        if privacy := self.plan.privacy:
            from looseknit.federated.privacy.randomness import gaussian

            total.sum.add_(gaussian(self.layout.size), alpha=privacy.noise * privacy.clip)
            figures = self._privacy_spent(self.spent + 1)
        mean = total.sum.div_(privacy.expected if privacy else total.weight).float()
        self.layout.add(self.learner.state, self._outer.change(mean))
        for name, _, _ in self.layout.buffers:
            if privacy and name.endswith("running_var"):  # noise must not make a variance negative
                self.learner.state[name].clamp_(min=privacy.noise * privacy.clip / privacy.expected)
        return figures

    def _privacy_spent(self, rounds: int) -> dict[str, Any]:
        if not (privacy := self.plan.privacy):
            return {}
        from looseknit.federated.privacy.accounting import epsilon

        return {"epsilon": epsilon(privacy, rounds), "delta": privacy.delta}

    def _save(self) -> None:
        outer = {f"({name})": tensor for name, tensor in self._outer.state.items()}
        fields = {"round": self.round, "spent": self.spent, "figures": self.figures}
        self._journal.save(fields, self.learner.state | outer)

    def _announce(self, scores: dict[str, float]) -> None:
        words = {"clients": "{} clients", "train_loss": "loss {:.4f}", "epsilon": "ε {:.2f}"}
        said = [
            form.format(self.figures[key]) for key, form in words.items() if key in self.figures
        ]
        scored = f"; {in_words(scores)}" if scores else ""
        log.info("Round %d/%d: %s%s", self.round, self.plan.rounds.rounds, ", ".join(said), scored)
