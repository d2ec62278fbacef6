"""A site that errs or lies, and what tells it from one that is only different."""

import numpy as np
import pytest
import scipy.stats
import torch
from support.federation import TASK, assert_same_weights
from torch import nn
from torch.utils.data import TensorDataset

import looseknit
from looseknit.federated import simulate
from looseknit.federated.aggregation import Total, create_total
from looseknit.federated.layout import Layout, state_of
from looseknit.federated.serving.claims import Claims
from looseknit.federated.settings import RoundSettings
from looseknit.federated.task_digest import differences, digest_of
from looseknit.federated.units import Scales, medians, norms_of
from looseknit.tasks.own import OwnExamples, own_task


def rows(seed, count=60):
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randint(3, (count,), generator=generator)
    return torch.eye(4)[classes] * 3 + torch.randn(count, 4, generator=generator), classes


def complaints(sites):
    scales = [Scales(OwnExamples(TensorDataset(*site), "rows")) for site in sites]
    return [own.complaint(norms_of(scales, RoundSettings()), tolerance=5) for own in scales]


@pytest.mark.parametrize("count", range(3, 9))
def test_robust_aggregates_are_numpys_median_and_scipys_trimmed_mean(count):
    layout, random = Layout(nn.Linear(9, 1), private=False), np.random.default_rng(count)
    updates = random.standard_cauchy((count, 10)).astype(np.float32)
    for settings, expected in [
        (RoundSettings(aggregate="median"), np.median(updates, axis=0)),
        (
            RoundSettings(aggregate="trimmed-mean"),
            scipy.stats.trim_mean(updates, (1 + (count > 5)) / count + 1e-9),
        ),
    ]:
        total = create_total(layout, settings)
        for update in updates:
            total.add(layout.parts(torch.from_numpy(update)), weight=random.integers(1, 1 << 20))
        np.testing.assert_allclose(total.mean(total.weight), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_adding_changes_in_one_pass_gives_the_sum_of_the_messages(dtype):
    models = [nn.Conv2d(20, 30, 2).to(dtype) for _ in range(3)]
    layout, (*afters, before) = Layout(models[0], private=False), map(state_of, models)
    for after, change in zip(afters, changes := torch.empty(2, layout.size), strict=True):
        layout.subtract(after, before, out=change)
    (direct := Total(layout)).take_changes(afters, before, [7, 3])
    assert direct.sum.equal(7 * changes[0].double() + 3 * changes[1].double())
    assert (direct.weight, direct.clients) == (10, 2)
    torch.testing.assert_close(afters, [before, before], atol=0, rtol=0)


@pytest.mark.parametrize("aggregate", ["median", "trimmed-mean"])
def test_a_site_that_lies_does_not_sway_a_robust_aggregate(tmp_path, aggregate):
    sites = {str(seed): TensorDataset(*rows(seed)) for seed in range(4)}
    inputs, classes = rows(9, count=400)
    sites["liar"] = TensorDataset(inputs, (classes + 1) % 3)
    options = dict(val=TensorDataset(*rows(8, 200)), rounds=4, lr=0.2)
    robust = simulate(TASK, sites, out=tmp_path / "a", aggregate=aggregate, **options)
    assert robust["accuracy"] > 0.9
    assert simulate(TASK, sites, out=tmp_path / "b", **options)["accuracy"] < 0.5


@pytest.mark.parametrize(
    ("convert", "words"),
    [
        (lambda x, y: (x * 100, y), "inputs are about"),
        (lambda x, y: (x * 10, y), "inputs are about"),
        (lambda x, y: (x / 100, y), "smaller"),
        (lambda x, y: (x + 273, y), "larger"),
        (lambda x, y: (x * torch.tensor([1, 1, 30, 1]), y), "column 3"),
        (lambda x, y: (x, y * 10), "targets"),
        (lambda x, y: (x[:1] * 1000, y[:1]), "larger"),
    ],
)
@pytest.mark.parametrize("count", [3, 4, 7])
def test_only_the_site_in_other_units_is_caught(convert, words, count):
    sites = [(x, x.sum(dim=1)) for x, _ in map(rows, range(count))]
    odd, *others = complaints([convert(*sites[0]), *sites[1:]])
    assert words in odd
    assert not any(others)


def test_a_liar_has_one_vote_on_units_and_none_where_it_would_decide():
    sites = [TensorDataset(x[:, :3], y) for x, y in map(rows, range(2))]
    honest = [Scales(OwnExamples(site, "rows")).votes() for site in sites]
    (stuffed := torch.zeros(256, 256))[:, :2] = torch.tensor([1e30, 5])
    assert medians([*honest, stuffed.ravel()], liars=1) == medians(honest, liars=0)


@pytest.mark.parametrize("seed", range(10))
def test_sites_that_are_tiny_or_have_one_class_are_not_taken_for_other_units(seed):
    from sklearn.datasets import load_digits

    pixels, classes = map(torch.tensor, load_digits(return_X_y=True))
    if seed % 2:
        pixels = (pixels - pixels.mean(dim=0)) / pixels.std(dim=0).clamp(min=1e-3)
    random = np.random.default_rng(seed)
    shares = [np.flatnonzero(classes == n)[: random.choice([1, 2, 9, 50, 200])] for n in range(10)]
    assert not any(complaints([(pixels[share], classes[share]) for share in shares]))


def test_a_simulation_leaves_out_the_site_in_other_units(tmp_path, logged):
    sites, (inputs, classes) = {n: TensorDataset(*rows(ord(n))) for n in "abc"}, rows(0)
    odd = {"pune": TensorDataset(inputs * 100, classes)}
    assert simulate(TASK, sites | odd, out=tmp_path / "with", rounds=2)["clients_left_out"] == 1
    assert '"pune" is left out' in logged.text
    simulate(TASK, sites, out=tmp_path / "without", rounds=2)
    assert_same_weights(tmp_path / "with", tmp_path / "without", tolerance=0)
    with pytest.raises(looseknit.UsageError, match="units differ"):
        simulate(TASK, {"a": sites["a"]} | odd, out=tmp_path / "two")


SOURCE = '''
import enum, looseknit, numpy as np, torch

CLASSES, MEAN, UNUSED = ["well", "ill"], np.array([1.0, 2.0]), 1
Sex = enum.Enum("Sex", "F M")

def centred(x, scale=2):
    return (x - MEAN) / scale

class Base(looseknit.Task):
    columns = ("age", "weight")

class Patients(Base):
    def __init__(self, unit):
        self.unit = unit

    def build_model(self):
        """Small."""
        return torch.nn.Linear(2, 2)  # so far

    def read(self, data, *, labelled):
        return [(centred(row), Sex[row], CLASSES.index(row)) for row in data]

task = Patients("kg")
'''


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ('"well", "ill"', '"ill", "well"', ["CLASSES"]),
        ("2.0]", "2.5]", ["MEAN"]),
        ('"F M"', '"M F"', ["Sex"]),
        ("x - MEAN", "x + MEAN", ["centred"]),
        ('"age", "weight"', '"weight", "age"', ["columns"]),
        ('"kg"', '"lb"', ["unit"]),
        ("]), 1", "]), 2", []),
        ("Small.", "Linear.", []),
        ("2)  # so far", "2,\n)", []),
        ("\n", "\r\n", []),
    ],
)
def test_copies_of_a_task_differ_only_in_what_it_uses(tmp_path, old, new, names):
    def digest(name, source):
        (tmp_path / name).write_text(source)
        return digest_of(own_task(f"{tmp_path / name}:task"))

    assert old in SOURCE
    assert differences(digest("a.py", SOURCE), digest("b.py", SOURCE.replace(old, new))) == names


def test_a_second_user_of_a_token_is_refused_and_a_restarted_site_is_not(logged):
    now = 0.0
    claims = Claims(silence=10, clock=lambda: now)
    verdicts = [claims.claim("a", process) for process in ("first", "second", "first", "second")]
    assert verdicts == ["granted", "wait", "granted", "taken"]
    assert claims.was_contested("a")
    assert "Two sites use the token of a" in logged.text
    assert not claims.release("a", "second")
    assert claims.claim("a", "restarted") == "wait"
    now = 11.0
    assert claims.claim("a", "restarted") == "granted"
    assert not claims.was_contested("a")
