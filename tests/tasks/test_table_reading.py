import datetime
import random
import re

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from support.tables import patients, write_rows

from looseknit.errors import UsageError
from looseknit.tasks.table.creation import (
    create_table_task,
    find_columns,
    summarise_files,
    task_from_statistics,
)
from looseknit.tasks.table.rows import columns_in, read_rows, sheet_in_memory, sheet_of
from looseknit.tasks.table.settings import TableSettings
from looseknit.tasks.table.summary import statistics_of, summarise, summary_size

ROWS = patients(60)


def task_of(path, **options):
    return create_table_task(TableSettings(**options), [str(path)])


def vectors(task, path, labelled=True):
    examples = task.read([str(path)], labelled=labelled)
    return examples.batch(range(len(examples)))[0].numpy()


def changed(rows, **columns):
    return [
        row | {name: change(row[name], n) for name, change in columns.items()}
        for n, row in enumerate(rows)
    ]


def column_of(cells):
    return columns_in(sheet_in_memory([{"x": cell} for cell in cells]), ["x"])("x")


def dated(form):
    return lambda cell, _: datetime.date.fromisoformat(cell).strftime(form)


def with_comma(cell, _):
    return cell and f"{cell:_}".replace(".", ",").replace("_", ".")


@pytest.mark.parametrize(
    ("separator", "changes"),
    [
        (";", dict(glucose=with_comma, cost=with_comma, admitted=dated("%d.%m.%Y"))),
        (",", dict(glucose=lambda x, n: with_comma(x, n) if n % 2 else x)),
        (",", dict(cost=lambda x, n: f"${x:,}" if x else ["NA", " ", "n/a", "-", "."][n % 5])),
        ("\t", dict(ward=lambda x, n: [x.upper(), f" {x} ", x.replace(" ", "\xa0")][n % 3])),
        (",", dict(outcome=lambda x, n: x.title() if n else x, admitted=dated("%m/%d/%Y 08:30"))),
        (",", dict(admitted=dated("%d/%m/%Y"))),
        (",", dict(admitted=dated("%b %d, %Y"))),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, separator, changes):
    clean = write_rows(tmp_path / "a.csv", ROWS)
    rows = [dict(reversed(row.items())) for row in changed(ROWS, **changes)]
    saved = write_rows(tmp_path / "b.csv", rows, separator)
    np.testing.assert_array_equal(vectors(task_of(saved), saved), vectors(task_of(clean), clean))


def test_parquet_and_a_table_with_no_header_read_as_csv(tmp_path):
    task = task_of(clean := write_rows(tmp_path / "a.csv", ROWS))
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(clean), parquet := tmp_path / "a.parquet")
    assert task_of(parquet).spec == task.spec
    assert task.spec.columns.kinds == dict(
        admitted="date", glucose="number", cost="number", ward="category"
    )
    lines = clean.read_text().splitlines()[1:]
    (bare := tmp_path / "b.csv").write_text("\n".join(lines))
    (unlabelled := tmp_path / "c.csv").write_text("\n".join(x.rpartition(",")[0] for x in lines))
    ours = vectors(task_of(bare, label="6"), unlabelled, labelled=False)
    np.testing.assert_array_equal(np.sort(ours), np.sort(vectors(task, clean)))


@pytest.mark.parametrize("seed", range(5))
def test_numbers_come_back_from_any_convention(seed):
    chance = random.Random(seed)
    values = [round(chance.uniform(-1, 1) * 10 ** chance.randint(0, 7), 2) for _ in range(30)]
    for thousands, mark in [",.", ".,", " ,", "'.", ("", ",")]:
        cells = (f"{x:_.2f}".replace(".", mark).replace("_", thousands) for x in values)
        assert column_of(cells).numbers().tolist() == values


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(glucose=lambda x, n: "<0.1" if n == 3 else x), 'line 5: "<0.1" in column "glucose"'),
        (dict(glucose=lambda x, n: f"{x} mM"), "is not a number"),
        (dict(cost=lambda _, n: f"1,{200 + n}"), "decimal mark or thousands"),
        (dict(cost=lambda _, n: f"1.{200 + n}" if n else "0,5"), "decimal point or thousands"),
        (dict(admitted=lambda _, n: f"{n % 9 + 1}/2/2024"), "its day or its month first"),
        (dict(admitted=dated("%d/%m/%y")), "its whole year"),
        (dict(outcome=lambda x, n: x if n else "NA"), 'line 2: the label "NA"'),
        (dict(outcome=lambda *_: "ill"), "1 different values"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, changes, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        task_of(write_rows(tmp_path / "a.csv", changed(ROWS, **changes)))


def test_ids_are_left_out_unless_asked_for(tmp_path):
    more = ({"n": n, "ward_id": n % 2, "lipid": n * n, "mrn": n * 7} for n in range(60))
    path = write_rows(tmp_path / "a.csv", [a | b for a, b in zip(ROWS, more, strict=True)])
    kinds = task_of(path, ignore=["admitted,glucose", "cost", "5"]).spec.columns.kinds
    assert kinds == {"ward_id": "category", "lipid": "number"}
    assert task_of(path, numeric=["n"]).spec.columns.kinds["n"] == "number"


@pytest.mark.parametrize(
    ("common", "rare", "positive"),
    [("1", "0", "1"), ("+1", "-1", "+1"), ("Yes", "No", "Yes"), ("cancer", "benign", "cancer"),
     ("alive", "died", "died"), ("well", "ill", "ill")],
)  # fmt: skip
def test_the_positive_class_goes_by_its_name_or_else_is_the_rarer(tmp_path, common, rare, positive):
    rows = changed(ROWS, outcome=lambda _, n: common if n % 4 else rare)
    assert task_of(path := write_rows(tmp_path / "a.csv", rows)).spec.positive == positive
    assert task_of(path, positive=rare.upper()).spec.positive == rare


def test_other_categories_and_columns_at_prediction(tmp_path):
    task = task_of(clean := write_rows(tmp_path / "a.csv", ROWS))
    unseen = write_rows(tmp_path / "b.csv", changed(ROWS, ward=lambda *_: "Maternity"))
    expected = vectors(task, clean)
    expected[:, -4:] = 0
    np.testing.assert_array_equal(vectors(task, unseen), expected)
    with pytest.raises(UsageError, match='none of the categories in column "ward"'):
        vectors(task, write_rows(tmp_path / "c.csv", changed(ROWS, ward=lambda x, _: x[0])))
    lacking = [{name: row[name] for name in row if name != "ward"} for row in ROWS]
    with pytest.raises(UsageError, match='no column "ward"'):
        vectors(task, path := write_rows(tmp_path / "d.csv", lacking))
    task.use_options({"ignore": ["Ward"]})
    np.testing.assert_array_equal(vectors(task, path), expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_sum_of_sites_summaries_gives_the_pooled_scaling(tmp_path, seed):
    chance, settings = random.Random(seed), TableSettings()
    unit, offset = 10.0 ** chance.randint(-9, 9), chance.choice([0, -1e6])
    rows = changed(patients(200, seed), glucose=lambda x, _: (x + offset) * unit)
    parts = [rows[:40], rows[40:90], rows[90:]]
    sites = [str(write_rows(tmp_path / f"{n}.csv", part)) for n, part in enumerate(parts)]
    columns = find_columns(settings, sites[:1])
    summaries = [summarise_files(columns, [site]) for site in sites]
    assert np.shape(summaries) == (3, summary_size(columns)) and np.abs(summaries).max() < 2**16
    spec = task_from_statistics(settings, columns, statistics_of(sum(summaries), columns)).spec
    values, scaling = [row["glucose"] for row in rows], spec.scalings["glucose"]
    assert (scaling.mean - np.mean(values)) / np.std(values) == pytest.approx(0, abs=1e-4)
    assert scaling.scale / np.std(values) == pytest.approx(1, rel=1e-5)
    pooled = task_of(write_rows(tmp_path / "all.csv", rows)).spec
    assert (spec.buckets, spec.shares, spec.rows) == (pooled.buckets, pooled.shares, 200)


def test_a_summary_shows_no_rare_category_and_no_one_rows_value(tmp_path):
    columns = find_columns(TableSettings(), [str(write_rows(tmp_path / "a.csv", ROWS))])

    def summary_with(disease, value):
        rows = changed(
            ROWS,
            ward=lambda x, n: disease if n < 4 else x,
            cost=lambda _, n: value + n if n < 4 else "",
            glucose=lambda x, n: x if n else value,
        )
        sheet = sheet_of(write_rows(tmp_path / "b.csv", rows), columns, labelled=True)
        return summarise(read_rows([sheet], columns, labelled=True), columns)

    np.testing.assert_array_equal(one := summary_with("Kuru", 999), summary_with("Rabies", 99999))
    assert statistics_of(one, columns).scalings["glucose"].scale < 5
