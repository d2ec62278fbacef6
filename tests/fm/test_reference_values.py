"""The figures in DiFacto's own tests, on its 100 rows of RCV1."""

import numpy as np
import pytest
from support.sparse import SHARED, command, listed, metrics, needs_shared, read_rows, summary

from looseknit.fm.engine import Engine
from looseknit.fm.kernels.gradients import BatchWeights, Objective
from looseknit.fm.model import Model

pytestmark = needs_shared
RCV1 = SHARED / "rcv1" / "rcv1_100.libsvm.gz"

SGD = """69.314718 69.314718 67.151912 61.414778 56.244989 53.218700 51.248737 49.846688 48.650164
47.698351 46.924038 46.388223 45.970721 45.499307 45.102245 44.798413 44.565211 44.386417 44.240657
44.109764"""
BCD = """34.877064 33.885559 29.572740 27.458964 25.317689 23.917098 22.855843 22.099876 21.552682
21.137216"""
LBFGS = (
    "34.603421 12.655075 5.224232 2.713903 1.290586 0.645131 0.317889 0.156723 0.075331 0.032091"
)
FILTERED = """43.865008 21.728511 10.893458 5.038567 2.293318 1.064151 0.518891 0.257997 0.128646
0.064974"""
FACTORED = """35.224265 21.631514 18.394319 16.077692 12.389012 8.888516 8.446880 8.146090 8.023501
7.981967"""


def losses(run, keys, epochs, figure="objective"):
    command("difacto", f"data_in={RCV1} model_out={run} max_num_epochs={epochs} {keys}")
    return np.array(metrics(run, figure))


def numbers(text):
    return pytest.approx(list(map(float, text.split())), rel=2e-5, abs=2e-6)


@pytest.mark.parametrize(("dim", "loss", "norm"), [(0, 147.4672, 90.5817), (5, 330.628, 1237.8)])
def test_loss_and_gradient(dim, loss, norm):
    engine, rows = Engine(model := Model(dim), threads=1), read_rows(RCV1)
    ids = np.unique(rows.keys)
    piece = dict(ids=ids, w=ids / 5e4)
    piece |= dict(V_ids=ids, V=np.outer(ids, range(1, 6)) / 5e5) if dim else {}
    model.parameters = model.restored(iter([piece]))
    shapes = (1, 1 + len(ids), 0, (1 + len(ids), model.width))
    gradient = BatchWeights(*(np.zeros(shape, np.float32) for shape in shapes))
    objective = Objective(True, clip=20.0 if dim else np.inf)
    ours = engine.add_gradient(engine.with_keys(rows), objective, gradient)
    assert ours == pytest.approx(loss, rel=1e-5)
    assert (gradient.w**2).sum() + (gradient.V**2).sum() == pytest.approx(norm, rel=1e-4)


def test_sgd(tmp_path):
    keys = "V_dim=0 l1=1 l2=1 lr=1 batch_size=100 num_jobs_per_epoch=1 stop_rel_objv=0"
    assert losses(tmp_path, keys, 20) == numbers(SGD)


def test_sgd_does_not_stop_while_l1_holds_every_weight_at_zero(tmp_path):
    assert losses(tmp_path, "V_dim=0 l1=1 l2=1 lr=1 batch_size=100", 20) == numbers(SGD)


def test_bcd(tmp_path):
    keys = "learner=bcd l1=.1 l2=0 lr=.05 block_ratio=.001 tail_feature_filter=0"
    assert 100 * losses(tmp_path, keys, 10, "train_loss") == numbers(BCD)


def test_the_optimum_of_bcd(tmp_path):
    objectives = losses(tmp_path, "learner=bcd l1=.1 l2=0 block_ratio=1 tail_feature_filter=0", 200)
    assert objectives[-1] == pytest.approx(36.519931, rel=1e-5)
    assert 100 * summary(tmp_path)["train_loss"] == pytest.approx(15.884923, rel=1e-4)
    assert summary(tmp_path)["weights"] == 47


@pytest.mark.parametrize(("tail", "expected"), [(0, LBFGS), (2, FILTERED)])
def test_lbfgs(tmp_path, tail, expected):
    keys = f"learner=lbfgs m=5 V_dim=0 l2=0 init_alpha=1 tail_feature_filter={tail}"
    assert losses(tmp_path, keys, 10) == numbers(expected)


def test_lbfgs_with_factors(tmp_path, monkeypatch):
    give_factors = Model.give_factors

    def give_fixed_factors(model, *arguments, **options):
        give_factors(model, *arguments, **options)
        model.parameters.factors[1:, :5] = (np.arange(1, 6) - 2.5) / 100

    monkeypatch.setattr(Model, "give_factors", give_fixed_factors)
    keys = "learner=lbfgs m=5 V_dim=5 l2=.1 V_l2=.01 init_alpha=1 tail_feature_filter=0"
    assert losses(tmp_path, keys, 10) == numbers(FACTORED)


def test_a_rec_file_from_difacto_holds_the_rows_of_its_source():
    ours, theirs = read_rows(RCV1), read_rows(RCV1.with_name("rcv1_100.rec"))
    for (label, _, entries), (same, _, rounded) in zip(listed(ours), listed(theirs), strict=True):
        assert (label, entries) == (same, pytest.approx(rounded, rel=1e-6))
