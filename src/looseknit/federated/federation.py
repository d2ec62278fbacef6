"""The global model from round to round, whether its clients are simulated or remote."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from looseknit.errors import LooseknitError, UsageError
from looseknit.federated.aggregation import OuterOptimizer, Total, create_total
from looseknit.federated.journal import Journal, write_model
from looseknit.federated.layout import Layout, as_real, load_state
from looseknit.federated.local import Learner
from looseknit.federated.messages import Payload
from looseknit.federated.plan import Plan, survey_terms
from looseknit.federated.round import Review, Round, clients_to_start, quorum_of
from looseknit.federated.settings import WaitSettings
from looseknit.federated.units import SURVEY, Norms, ballot_layout
from looseknit.tasks.task import Examples
from looseknit.training.evaluation import in_words
from looseknit.training.probe import Probe

log = logging.getLogger(__name__)

MOST_FAILURES = 5
"""In a row."""


class UselessModelError(LooseknitError):
    """More waiting would not mend it. Clients are told the message."""


def create_round(
    number: int,
    chosen: Sequence[str],
    plan: Plan,
    layout: Layout,
    total: Total,
    quorum: int,
    threshold: float | None,
) -> Round:
    if not plan.secure:
        return Round(number, chosen, plan, layout, total, quorum)
    from looseknit.federated.privacy.secure_round import SecureRound

    return SecureRound(number, chosen, plan, layout, total, quorum, threshold)


class Federation:
    def __init__(
        self,
        learner: Learner,
        journal: Journal,
        own: Examples | None,
        val: Examples | None,
        secure_threshold: float | None,
        waits: WaitSettings,
        probes: Sequence[Probe],
    ) -> None:
        """`learner` has the global model, and `own` is the server's data to train on."""
        self.learner, self.plan, self.layout = learner, learner.plan, learner.layout
        self.round = self.spent = 0
        """Rounds that are in the model, and that count against the privacy budget."""
        self.figures: dict[str, Any] = {}
        self.norms: Norms | None = None
        self.counted: dict[str, int] = {}
        """The last round that each deployed site's update is in, for the site's record."""
        self.journal, self.own, self.probes = journal, own, probes
        self._val, self._threshold, self._waits = val, secure_threshold, waits
        self._useful = self._wasted = 0
        """Of the rounds that drew enough clients: those that most of them were in, and the rest."""
        self._failures, self._failed = 0, set[str]()
        self._outer = OuterOptimizer(self.plan.rounds, self.layout.parameters)
        self._total, self._began = create_total(self.layout, self.plan.rounds), time.monotonic()

    def restore(self, saved: Payload) -> None:
        load_state(self.learner.state, saved.tensors)
        self.round, self.figures = saved.fields["round"], saved.fields["figures"]
        self._useful, self._wasted = saved.fields.get("tally", (self.round, 0))
        self.norms, self.counted = saved.fields.get("norms"), saved.fields.get("counted", {})
        self._began -= self.figures["seconds"]
        for name, moment in self._outer.state.items():
            if f"({name})" in saved.tensors:
                moment.copy_(self._widened(saved.tensors[f"({name})"]))
            elif not self.is_over:
                raise UsageError(
                    f"fedadam goes on only from the last checkpoint, which "
                    f"{self.journal.folder.path} has lost. Restore it, or choose another --out."
                )

    @property
    def is_over(self) -> bool:
        if self.plan.example_privacy:  # a round that was lost has been paid for all the same
            return self.spent >= self.plan.rounds.rounds or self.round >= self.plan.rounds.rounds
        if self.round >= self.plan.rounds.rounds or not (privacy := self.plan.privacy):
            return self.round >= self.plan.rounds.rounds
        from looseknit.federated.privacy.accounting import affords

        return not affords(privacy, self.spent + 1)

    def open_round(self, enrolled: Sequence[str], present: Sequence[str]) -> Round:
        return self._open(enrolled, present, self.plan, self.layout, self._total)

    def open_survey(self, enrolled: Sequence[str], present: Sequence[str]) -> Round:
        plan, layout = survey_terms(self.plan), ballot_layout()
        round = self._open(enrolled, present, plan, layout, create_total(layout, self.plan.rounds))
        round.subject = SURVEY
        return round

    def open_review(self, clients: list[str]) -> Review:
        return Review(self.round + 1, clients, self.plan, self.layout, self._total)

    def note_failure(self, round: Round, advice: str, may_differ: bool = True) -> None:
        """The round is to begin again, with other clients if there are enough."""
        self._failures += 1
        self._failed |= set(round.chosen) - round.accepted
        if self._failures >= MOST_FAILURES or not may_differ:
            times = f" {self._failures} times" * (self._failures > 1)
            raise LooseknitError(f"Round {round.number} failed{times}: {round.failure}. {advice}")
        log.warning("Round %d begins again: %s.", round.number, round.failure)

    def conclude(self, round: Round, must_save: bool) -> bool:
        """Returns whether it counted. Under differential privacy even an empty one does."""
        if round.failure and not self.plan.privacy:
            return False
        self._failures, self._failed = 0, set()
        if len(round.chosen) >= round.quorum:
            is_useful = not round.failure and 2 * round.total.clients >= len(round.chosen)
            self._useful, self._wasted = self._useful + is_useful, self._wasted + (not is_useful)
        figures = self._apply(round.total)
        self.round, self.spent = self.round + 1, self.spent + 1
        if self.own:
            self.learner.train_as_server(self.own, self.round)
        scores = self.learner.score(self._val) if self._val else {}
        self._require_finite(scores)
        figures |= {"seconds": int(1000 * (time.monotonic() - self._began)) / 1000}
        self.figures = {"round": self.round} | figures | scores
        if self.plan.is_private:  # nothing noisy may be seen before it is accounted for
            self._save()
        self.journal.folder.record(self.figures)
        if not self.plan.is_private and (
            must_save or self.is_over or self.journal.is_worth_saving()
        ):
            self._save()
        self._announce(scores)
        return True

    def finish(self, about: dict[str, Any], verdicts: Sequence[bool] = ()) -> dict[str, Any]:
        """Writes the model, and returns the summary. `verdicts` are those of a `Review`."""
        if self.plan.privacy and self._useful < max(self._wasted, 1):
            raise UselessModelError(
                f"In {self.round - self._useful} of {self.round} rounds too few clients answered, "
                "so the model is little but noise. See why in the server's log, or raise "
                "--deadline or --clients-per-round, and start again with --overwrite."
            )
        self._require_finite(scores := self.figures | about)
        verdicts = [*verdicts, *(probe.is_far_worse(probe.loss(scores)) for probe in self.probes)]
        if 2 * sum(verdicts) > len(verdicts):
            raise self._diverged()
        if self.round < self.plan.rounds.rounds:
            log.warning("Stopped after round %d: another would exceed --dp-epsilon.", self.round)
        summary = (
            self.figures | {"held_out": bool(self._val)} | about | self._privacy_spent(self.spent)
        )
        write_model(self.journal.session, self.learner.model, summary)
        return summary

    def _open(
        self,
        enrolled: Sequence[str],
        present: Sequence[str],
        plan: Plan,
        layout: Layout,
        total: Total,
    ) -> Round:
        number, quorum = self.round + 1, quorum_of(self.plan, len(enrolled), self._waits)
        if plan.privacy:  # a client's chance must not depend on who else is there
            from looseknit.federated.privacy.randomness import poisson_sample

            chosen = sorted({*poisson_sample(enrolled, plan.privacy.rate)} & {*present})
        else:
            others = [name for name in present if name not in self._failed]
            if len(others) >= clients_to_start(plan, len(enrolled), self._waits):
                present = others  # or the same would be drawn again
            order = np.random.default_rng([plan.step.seed, number]).permutation(sorted(present))
            chosen = order[: self.plan.rounds.clients_per_round].tolist()
        return create_round(number, chosen, plan, layout, total, quorum, self._threshold)

    def _require_finite(self, scores: dict[str, float]) -> None:
        """Of the global model, with those scores."""
        trained = (as_real(self.learner.state[name]) for name, _, _ in self.layout.trained)
        if not all(
            map(math.isfinite, [*(float(weights.sum()) for weights in trained), *scores.values()])
        ):
            raise self._diverged()

    def _widened(self, moment: Tensor) -> Tensor:
        """Format 1 had moments for only the real part of a complex weight."""
        if len(moment) == self.layout.parameters:
            return moment
        has_one = torch.ones(self.layout.parameters, dtype=torch.bool)
        for name, _, span in self.layout.trained:
            has_one[span][1::2] = not self.learner.state[name].is_complex()
        return torch.zeros(len(has_one)).masked_scatter_(has_one, moment)

    def _diverged(self) -> UselessModelError:
        noise = ", or the noise has drowned it" * self.plan.is_private
        return UselessModelError(
            f"Training diverged by round {self.round}{noise}. Lower --lr, --outer-lr or "
            f"{'--dp-clip' if noise else '--server-lr'}, and start again with --overwrite."
        )

    def _apply(self, total: Total) -> dict[str, Any]:
        figures: dict[str, Any] = {"clients": total.clients}
        if total.losses:
            figures["train_loss"] = total.loss()
        if privacy := self.plan.privacy:
            from looseknit.federated.privacy.randomness import gaussian

            total.sum.add_(gaussian(self.layout.size), alpha=privacy.noise * privacy.clip)
            figures = self._privacy_spent(self.spent + 1)
        mean = total.mean(privacy.expected if privacy else total.weight)
        self.layout.add(self.learner.state, self._outer.change(mean))
        for name, _, _ in self.layout.buffers:
            if privacy and name.endswith("running_var"):  # noise must not make a variance negative
                self.learner.state[name].clamp_(min=privacy.noise * privacy.clip / privacy.expected)
        return figures

    def _privacy_spent(self, rounds: int) -> dict[str, Any]:
        if terms := self.plan.example_privacy:  # no site spends more, and each knows its own
            return {"epsilon": terms.budget, "delta": terms.delta, "dp_unit": "example"}
        if not (privacy := self.plan.privacy):
            return {}
        from looseknit.federated.privacy.accounting import epsilon

        return {"epsilon": epsilon(privacy, rounds), "delta": privacy.delta}

    def _save(self) -> None:
        outer = {f"({name})": tensor for name, tensor in self._outer.state.items()}
        fields = {"round": self.round, "spent": self.spent, "figures": self.figures}
        fields |= {"tally": [self._useful, self._wasted], "norms": self.norms}
        if not self.plan.privacy:  # under which who was drawn is a secret
            fields["counted"] = self.counted
        self.journal.save(fields, self.learner.state | outer)

    def _announce(self, scores: dict[str, float]) -> None:
        words = {"clients": "{} clients", "train_loss": "loss {:.4f}", "epsilon": "ε {:.2f}"}
        said = [
            form.format(self.figures[key]) for key, form in words.items() if key in self.figures
        ]
        scored = f"; {in_words(scores)}" if scores else ""
        log.info("Round %d/%d: %s%s", self.round, self.plan.rounds.rounds, ", ".join(said), scored)
