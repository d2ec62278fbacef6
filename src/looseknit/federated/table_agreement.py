"""Where a federation's table gets its columns, its scaling and its categories."""

from collections.abc import Sequence

import numpy as np

from looseknit.errors import UsageError, quoted
from looseknit.federated.options import Options
from looseknit.federated.settings import RoundSettings, SampleSettings, SplitSettings
from looseknit.federated.units import TableScales, norms_of, table_norms
from looseknit.files.splits import find_parts
from looseknit.tasks.classes import in_brief
from looseknit.tasks.settings import TaskSettings
from looseknit.tasks.table import creation
from looseknit.tasks.table.columns import first_sheet
from looseknit.tasks.table.robust_summary import agreed_statistics
from looseknit.tasks.table.settings import FEWEST_ROWS, TableColumns, TableSettings
from looseknit.tasks.table.summary import Summary, statistics_of
from looseknit.tasks.table.task import TableTask
from looseknit.tasks.task import FullTask


class TableAgreement:
    def __init__(
        self, options: Options, public: Sequence[str], sites: Sequence[Sequence[str]], blind: bool
    ) -> None:
        """`sites` has each simulated one's files. If `blind`, nothing is taken from any site."""
        given = {"model": "linear"} if blind else {}  # each further weight brings its own noise
        self._settings = TableSettings(**given | options[TaskSettings].only_for("table"))
        self._sample, self._sites = options[SampleSettings].sample, sites
        self._rounds = options[RoundSettings]
        self._public = [self._sample] if self._sample else list(public)
        self.asks_sites, files = not blind, [path for site in sites for path in site]
        if not self._public and blind:
            raise UsageError(
                "Scaling and categories from the sites' rows would not be private. Give --sample "
                "FILE: made-up or public rows with typical numbers, and every category and class."
            )
        if not self._public and not files:
            raise UsageError(
                "The server needs to know the table's columns. Give --sample FILE: the header, "
                "and a made-up row of each class."
            )
        if self._rounds.unit_tolerance and len(sites) == 1:
            raise UsageError("--unit-tolerance has no effect on a table in one file.")
        self.columns = creation.find_columns(self._settings, self._public or files)
        if files and (partition := options[SplitSettings].partition_by):
            self._leave_out(partition, files)

    def task(self, told: Sequence[Summary], tolerance: float) -> TableTask:
        """`told` has deployed sites' summaries, or only their sum, if they were asked."""
        own = {", ".join(s): creation.summarise_files(self.columns, s) for s in self._sites}
        summaries = told or list(own.values())
        if not self.asks_sites:
            # A public row hides nobody, so even one is enough to show a category.
            copies = FEWEST_ROWS if self._sample else 1
            summaries = [creation.summarise_sample(self.columns, self._public, copies)]
        elif not self._public and not self._settings.labels:
            _require_shared_classes(own, self.columns)
        liars = self._rounds.liars_among(len(summaries))
        statistics = agreed_statistics(summaries, self.columns, liars)
        task = creation.task_from_statistics(self._settings, self.columns, statistics)
        scales = {name: TableScales(one, self.columns) for name, one in own.items() if tolerance}
        agreed = table_norms(task.spec.scalings, self.columns)
        norms = norms_of(scales.values(), self._rounds) if self.asks_sites and scales else agreed
        for name, one in scales.items():
            one.require_like(norms, tolerance, name)
        creation.announce(task.spec, sorted(self.columns.kinds))
        return task

    def _leave_out(self, partition: str, files: Sequence[str]) -> None:
        """A real site has no column that says which site it is."""
        sheet = first_sheet(find_parts(files).sample[0], self._settings)
        asked = sheet.named([*(self._settings.categorical or ()), *(self._settings.numeric or ())])
        unused = {*sheet.named(partition)} - {*asked}
        kinds = {name: kind for name, kind in self.columns.kinds.items() if name not in unused}
        self.columns = self.columns.model_copy(update={"kinds": kinds})


def allow_outvoted_categories(task: FullTask, rounds: RoundSettings) -> None:
    """Or a liar could have a site refused, by vouching for the categories of the others."""
    if isinstance(task, TableTask):
        task.knows_every_owners_categories = rounds.aggregate == "mean"


def _require_shared_classes(own: dict[str, Summary], columns: TableColumns) -> None:
    """A site that writes its classes otherwise would seem to have new ones."""
    everyone = np.array(statistics_of(np.sum(list(own.values()), axis=0), columns).classes)
    for name, summary in own.items():
        counts = np.array(statistics_of(summary, columns).classes)
        has, others_have = counts > 0, everyone > counts
        if has.sum() > 1 and others_have.sum() > 1 and not (has & others_have).any():
            classes = in_brief([columns.classes[n] for n in np.flatnonzero(has)])
            raise UsageError(
                f"{name} has the classes {quoted(classes)}, which no other site has. Write them "
                "as the others do, or list all of the classes with --labels FILE."
            )
