"""How a run trains, by what its rows are to the model: its first, its last again, or new ones."""

import logging
import math
from dataclasses import replace
from typing import Any

from looseknit.errors import UsageError
from looseknit.fm.command import Command
from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.loading import Facts
from looseknit.fm.data.tally import RowTally
from looseknit.fm.engine import Engine
from looseknit.fm.lineage import Lineage, in_weights_of, set_up, tally_with
from looseknit.fm.plausibility import discounted_if_implausible
from looseknit.fm.recipe import Recipe, choose_recipe
from looseknit.fm.solvers.anchor import anchor_of
from looseknit.fm.solvers.base import Problem
from looseknit.fm.start import Start

log = logging.getLogger(__name__)

_MOST_PASSES = 5


class TrainingPlan:
    def __init__(self, command: Command, start: Start, engine: Engine) -> None:
        self._start, self._engine, self._given = start, engine, command.learning
        share, before = command.learning.val_share, start.lineage
        self.sets_aside = not before or before.sets_aside or share is not None
        """Whether rows are kept back to validate on, until `choose_split` has seen them."""
        if before and share is None and not command.val:
            learning = command.learning.model_copy(update={"val_share": before.val_share})
            command = command.model_copy(update={"learning": learning})
        self.command = command
        self._has_chosen_split = not before or start.resumed

    def choose_split(self, facts: Facts) -> None:
        """New rows are all trained on: no later run would see those that were kept back."""
        before, given = self._start.lineage, self._given
        if before and not self._has_chosen_split and not self._are_the_last(facts):
            asked = given.val_share is not None or given.epochs is not None
            self.sets_aside = asked or before.has_met(facts) or self._hold_all_so_far(facts)
        self._has_chosen_split = True

    def set_up(self, data: Dataset, facts: Facts) -> tuple[Problem, Lineage]:
        start, engine, before = self._start, self._engine, self._start.lineage
        if before and start.resumed:
            problem, lineage = set_up(engine, data, facts, before.recipe, before)
            return replace(problem, anchor=start.anchor), lineage
        if before and not before.recipe.weight_unit and self.command.difacto is None:
            unit = 1.0 if facts.train.has_repeats else before.rows.mean_weight
            before = in_weights_of(unit, engine.model, before)
        are_new = bool(before) and not self._are_the_last(facts)
        if before and are_new:
            before = self._before_other_rows(facts, before)
        recipe = self._recipe(facts, before, are_new)
        self._drop_what_no_longer_holds(facts, recipe)
        counts = engine.model.counts.copy()
        problem, lineage = set_up(engine, data, facts, recipe, before)
        if before and before.is_update:
            if recipe.solver != "sgd":
                anchor = None if are_new else start.anchor
                anchor = anchor or anchor_of(problem, counts, before.rows.rows)
                problem = replace(problem, anchor=anchor)
            if are_new:
                log.info("Updating a model that has learnt from %s rows.", f"{before.rows.rows:,}")
                problem = discounted_if_implausible(problem, before.rows.rows)
        lineage = replace(lineage, recipe=problem.recipe, sets_aside=self.sets_aside)
        return problem, replace(lineage, val_share=self.command.learning.val_share)

    def _before_other_rows(self, facts: Facts, before: Lineage) -> Lineage:
        """The lineage to go on from, where the rows are not those that it last trained on."""
        if self._hold_all_so_far(facts):
            self._engine.model.counts[:] = 0  # or the earlier rows would be counted twice
            return replace(before, is_update=False, rows=RowTally(), counted=frozenset())
        if not before.is_update:
            # Rates fall with the root of the epochs, so this many passes learn as one once did.
            epochs = self._start.history.earlier if before.recipe.solver == "sgd" else 1
            before = replace(before, passes=min(max(math.isqrt(epochs), 1), _MOST_PASSES))
        return replace(before, is_update=self.command.difacto is None)  # its keys say it all

    def _are_the_last(self, facts: Facts) -> bool:
        last = self._start.facts
        return last is not None and last.train_digest == facts.train_digest

    def _hold_all_so_far(self, facts: Facts) -> bool:
        """As a folder does that gains a file each day, or a file that grows."""
        before, last = self._start.lineage, self._start.facts
        assert before
        assert last
        if last.content == facts.content:
            return not before.is_update
        enough = facts.train.rows + facts.held.rows >= before.rows.rows
        return enough and bool(before.openings) and before.openings <= facts.opening_digests

    def _recipe(self, facts: Facts, before: Lineage | None, are_new: bool) -> Recipe:
        learning = self.command.learning
        unit = 1.0 if facts.train.has_repeats else facts.train.mean_weight
        overrides: dict[str, Any] = {"weight_unit": unit, "penalty_unit": unit}
        if before:
            overrides["penalty_unit"] = before.recipe.penalty_unit
            overrides["weight_unit"] = unit if are_new else before.recipe.weight_unit
        if self.command.difacto is not None:
            overrides = self.command.difacto
        updated = before if before and before.is_update else None
        if updated and learning.solver == "sgd" and not (learning.epochs or facts.held.rows):
            overrides["epochs"] = updated.passes
        recipe = choose_recipe(
            learning, tally_with(facts, before), self._engine.team.size, **overrides
        )
        _check_labels(recipe, facts, first_training=before is None)
        is_inherited = updated and updated.recipe.early_stopping == recipe.early_stopping
        if learning.early_stopping and not facts.held.rows and not is_inherited:
            raise UsageError("--early-stopping needs rows to validate on. Give --val.")
        return recipe

    def _drop_what_no_longer_holds(self, facts: Facts, recipe: Recipe) -> None:
        start, last = self._start, self._start.facts
        same_rows = last and last.digest == facts.digest and last.held == facts.held
        if not same_rows or not start.lineage or start.lineage.recipe.solver != recipe.solver:
            start.history.forget_scores()
            start.solver = None
        elif _penalties(start.lineage.recipe) != _penalties(recipe):
            start.solver = None


def _penalties(recipe: Recipe) -> tuple[float, ...]:
    return recipe.l1, recipe.l2, recipe.v_l2, recipe.min_count, recipe.v_threshold


def _check_labels(recipe: Recipe, facts: Facts, first_training: bool) -> None:
    rows = facts.train
    if recipe.loss != "logistic":
        return
    if (first_training or rows.other_labels) and rows.positive_rows in (0, rows.rows):
        kind = "positive, over 0" if rows.positive_rows else "negative, 0 or less"
        raise UsageError(
            f"Every label is {kind}. Logistic loss needs both classes, as 1 and 0. "
            "For ratings or amounts, give --loss squared."
        )
    if rows.other_labels:
        log.warning("Some labels are not 0, 1 or -1. Those over 0 count as positive.")
