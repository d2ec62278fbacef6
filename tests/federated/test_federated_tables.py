"""Tables in a federation. A server and its sites are threads here."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.federation import assert_same_weights, weights
from support.sparse import command, summary
from support.tables import patients, write_patients, write_rows
from support.workers import free_port

import looseknit
from looseknit.federated import create_token, join, serve, simulate
from looseknit.federated.tallies import as_update, from_sum
from looseknit.tasks.table import creation
from looseknit.tasks.table.robust_summary import agreed_statistics
from looseknit.tasks.table.settings import TableSettings
from looseknit.tasks.table.summary import buckets_of

ROWS = {"a": patients(60, 1), "b": patients(90, 2), "c": patients(150, 3)}
IN_MG = [row | {"glucose": 18 * row["glucose"]} for row in ROWS["c"]]


@pytest.fixture
def sites(tmp_path):
    return {name: write_rows(tmp_path / f"{name}.csv", rows) for name, rows in ROWS.items()}


def task_of(run):
    return json.loads((run / "config.json").read_text())["task"]


def test_tallies_add_up_exactly():
    numbers = np.random.default_rng(0).integers(-(2**56), 2**56, (9, 50))
    assert (from_sum(sum(as_update(one).double() for one in numbers)) == numbers.sum(0)).all()


@pytest.mark.parametrize("aggregate", ["mean", "median"])
def test_a_server_with_no_rows_agrees_on_a_table_and_sums_its_scores(tmp_path, sites, aggregate):
    run, port = tmp_path / "run", free_port()
    tokens = {name: create_token(run, name) for name in sites}
    sample = write_rows(
        tmp_path / "sample.csv", [ROWS["a"][1] | {"outcome": x} for x in ("ill", "well")]
    )
    held = {name: write_patients(tmp_path / f"{name}-val.csv", 30, ord(name)) for name in sites}
    options = dict(rounds=2, sample=str(sample), aggregate=aggregate, device="cpu")

    def site(name, data):
        place = dict(token=tokens[name], out=tmp_path / name, val=held[name], device="cpu")
        return pool.submit(join, f"http://127.0.0.1:{port}", data, patience=20, **place)

    with ThreadPoolExecutor(4) as pool:
        waits = dict(port=port, patience=30, deadline=30)
        parties = [pool.submit(serve, "table", out=run, sum_scores=True, **waits | options)]
        parties += [site(name, sites[name]) for name in "ab"]
        for rows, words in [
            ([row | {"outcome": "sick"} for row in ROWS["c"]], '"sick" is not one of the classes'),
            ([{"outcome": "ill", "glucose": 5}], 'has no column "admitted"'),
            (IN_MG, r'column "glucose" are about \d+ times larger'),
        ]:
            with pytest.raises(looseknit.UsageError, match=words):
                site("c", write_rows(tmp_path / "wrong.csv", rows)).result(60)
        for party in [site("c", sites["c"]), *parties]:
            party.result(60)

    each = [np.array([row["glucose"] for row in rows]) for rows in ROWS.values()]
    size, mean, scale = 300, np.concatenate(each).mean(), np.concatenate(each).std()
    if aggregate == "median":
        size, mean = 3 * 90, np.median([own.mean() for own in each])
        scale = np.median([np.mean((own - mean) ** 2) for own in each]) ** 0.5
    scaling = task_of(run)["scalings"]["glucose"]
    assert task_of(run)["rows"] == size
    assert (scaling["mean"], scaling["scale"]) == pytest.approx((mean, scale), rel=1e-5)
    # Threads share torch's generator, so only a model without dropout could be compared exactly.
    simulate("table", list(sites.values()), out=tmp_path / "simulated", **options)
    assert task_of(run) == task_of(tmp_path / "simulated") == task_of(tmp_path / "c")
    assert_same_weights(run, tmp_path / "c", tolerance=0)
    from sklearn.metrics import roc_auc_score

    rows = [row for name in sites for row in patients(30, ord(name))]
    said = looseknit.load(run).predict(rows)
    positive = task_of(run)["positive"]
    truth = [row["outcome"] == positive for row in rows]
    auc = roc_auc_score(truth, [one[f"probability_{positive}"] for one in said])
    right = np.mean(
        [one["prediction"] == row["outcome"] for one, row in zip(said, rows, strict=True)]
    )
    assert summary(run)["sites_accuracy"] == pytest.approx(right)
    assert summary(run)["sites_auc"] == pytest.approx(auc, abs=0.005)
    assert summary(tmp_path / "a")["examples"] == 30


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (IN_MG, 'c.csv seems to be in other units: its inputs in column "glucose"'),
        ([row | {"outcome": row["outcome"][0]} for row in ROWS["c"]], "c.csv has the classes"),
        ([row | {"pulse": 1} for row in ROWS["c"]], 'c.csv has a column "pulse"'),
    ],
)
def test_a_simulation_refuses_an_odd_table_by_name(tmp_path, sites, rows, words):
    write_rows(sites["c"], rows)
    with pytest.raises(looseknit.UsageError, match=words):
        simulate("table", list(sites.values()), out=tmp_path / "run")


def test_a_column_that_names_the_sites_is_not_learned_from(tmp_path, sites):
    rows = [row | {"hospital": name} for name, own in ROWS.items() for row in own]
    options = ["--rounds=2", "--device=cpu", "--out"]
    whole = write_rows(tmp_path / "all.csv", rows)
    command(
        "fed", "simulate", "table", whole, "--partition-by=hospital", *options, tmp_path / "one"
    )
    command("fed", "simulate", "table", *sites.values(), *options, tmp_path / "three")
    assert task_of(tmp_path / "one")["columns"] == task_of(tmp_path / "three")["columns"]
    assert summary(tmp_path / "one")["clients"] == 3


@pytest.mark.parametrize("unit", ["client", "example"])
def test_under_privacy_a_table_is_scaled_by_public_rows_alone(tmp_path, sites, unit):
    options = dict(out=tmp_path / "run", dp_epsilon=50, dp_unit=unit, rounds=1, device="cpu")
    with pytest.raises(looseknit.UsageError, match="Give --sample"):
        simulate("table", list(sites.values()), **options)
    made_up = [
        {"glucose": 4, "ward": "Surgery", "outcome": "well"},
        {"glucose": 8, "ward": "Intensive care", "outcome": "ill"},
    ]
    sample = str(write_rows(tmp_path / "sample.csv", made_up))
    result = simulate("table", list(sites.values()), sample=sample, **options)
    task = task_of(tmp_path / "run")
    assert task["scalings"] == {"glucose": {"mean": 6, "scale": 2, "has_gaps": False}}
    assert (task["shares"], len(task["buckets"]["ward"])) == ([0.5, 0.5], 4)
    assert not {"train_loss", "accuracy", "train_examples"} & result.keys()


def test_no_summary_takes_the_agreed_table_beyond_the_honest_sites(sites):
    columns = creation.find_columns(TableSettings(), [str(sites["a"])])
    honest = [creation.summarise_files(columns, [str(sites[name])]) for name in "ab"]
    each = [np.array([row["glucose"] for row in ROWS[name]]) for name in "ab"]
    ill = sorted(np.mean([row["outcome"] == "ill" for row in ROWS[name]]) for name in "ab")
    low, high = sorted(own.mean() for own in each)
    random, size = np.random.default_rng(0), len(honest[0])
    lies = [factor * honest[0] for factor in (0, -1, 10**9)] + [-sum(honest)]
    lies += [random.integers(-(2**n) * (n % 2), 2**n, size) for n in range(1, 63, 3)]
    for lie in lies:
        agreed = agreed_statistics([*honest, lie], columns, liars=1)
        glucose = agreed.scalings["glucose"]
        spreads = [np.mean((own - glucose.mean) ** 2) ** 0.5 for own in each]
        assert low - 1e-6 <= glucose.mean <= high + 1e-6
        assert min(spreads) - 1e-4 <= glucose.scale <= max(spreads) + 1e-4
        gaps = {name: one.has_gaps for name, one in agreed.scalings.items()}
        assert gaps == {"admitted": False, "cost": True, "glucose": False}
        assert agreed.buckets == {
            "ward": sorted(buckets_of("surgery") + buckets_of("intensive care"))
        }
        assert 3 * 60 <= agreed.rows <= 3 * 90
        assert ill[0] - 0.05 <= agreed.classes[0] / agreed.rows <= ill[1] + 0.05


@pytest.mark.parametrize("aggregate", ["median", "trimmed-mean"])
def test_a_site_with_wild_rows_is_outvoted(tmp_path, sites, aggregate):
    wild = [row | {"glucose": 1e9 + n**2, "ward": f"w{n % 9}"} for n, row in enumerate(ROWS["c"])]
    write_rows(sites["c"], wild)
    options = dict(aggregate=aggregate, unit_tolerance=0, rounds=1, device="cpu")
    simulate("table", list(sites.values()), out=tmp_path / "run", **options)
    task = task_of(tmp_path / "run")
    highest = max(np.mean([row["glucose"] for row in ROWS[name]]) for name in "ab")
    assert task["scalings"]["glucose"]["mean"] == pytest.approx(highest)
    assert 1 < task["scalings"]["glucose"]["scale"] < 2
    assert len(task["buckets"]["ward"]) == 4


@pytest.mark.parametrize(("count", "shows"), [(4, False), (5, True)])
def test_an_update_does_not_show_which_rare_category_a_site_has(tmp_path, sites, count, shows):
    def with_ward(rows, ward, count):
        return [row | {"ward": ward} for row in rows[:count]] + rows[count:]

    write_rows(sites["b"], with_ward(ROWS["b"], "Oncology", 9))
    write_rows(sites["c"], with_ward(ROWS["c"], "Psychiatry", 9))
    for ward in ("Oncology", "Psychiatry"):
        write_rows(sites["a"], with_ward(ROWS["a"], ward, count))
        simulate("table", list(sites.values()), out=tmp_path / ward, rounds=1, device="cpu")
    one, other = (weights(tmp_path / ward)["linear.weight"] for ward in ("Oncology", "Psychiatry"))
    assert one.equal(other) != shows
