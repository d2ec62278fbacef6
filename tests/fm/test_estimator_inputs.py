"""The estimators on tables, weights and streams, and their way into a run folder."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import scipy.sparse
from sklearn import datasets
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.sparse import clicks, command, predictions, summary, train, write_libsvm

import looseknit
from looseknit import UsageError
from looseknit.fm import FMClassifier, FMRegressor


def ratings(size=3000, seed=0):
    tastes, random = np.random.default_rng(9).normal(size=(2, 50)), np.random.default_rng(seed)
    ids = random.integers(50, size=(size, 2))
    return ids, 3 + tastes[0, ids[:, 0]] + tastes[1, ids[:, 1]] + random.normal(0, 0.3, size)


def shop(size=600, seed=0):
    random = np.random.default_rng(seed)
    user, price = random.integers(40, size=size), random.uniform(1, 50, size).round(2)
    city = np.array(["Oslo", "Köln", None], object)[random.integers(3, size=size)]
    y = user % 3 - price / 25 + (city == "Oslo") + random.logistic(size=size) > 0
    return {"user_id": user, "City": city, "price": price, "member": user % 2 == 0}, y.astype(int)


def write_csv(path, columns, y):
    pyarrow.csv.write_csv(pa.table(columns | {"click": y}), path)
    return path


def pandas_frame(columns):
    frame = pytest.importorskip("pandas").DataFrame(columns)
    return frame.set_axis(np.arange(len(frame))[::-1] * 2)


def with_categories(columns):
    return pandas_frame(columns).astype({"user_id": "category", "City": "category"})


@pytest.mark.parametrize("frame", [pa.table, pa.record_batch, pandas_frame, with_categories])
def test_a_frame_gives_the_model_of_its_file(tmp_path, frame):
    columns, y = shop()
    pyarrow.parquet.write_table(pa.table(columns | {"click": y}), data := tmp_path / "a.parquet")
    expected = predictions(train(tmp_path / "run", data), data)
    model = FMClassifier().fit(frame(columns), y)
    other_order = frame(dict(reversed(columns.items())) | {"note": y})
    for X in (frame(columns), other_order):
        np.testing.assert_allclose(model.predict_proba(X)[:, 1], expected, atol=1e-6)
    assert (model.n_features_in_, hasattr(model, "coef_")) == (4, False)


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: ids,
        lambda ids: ids.tolist(),
        lambda ids: ids.astype(np.float32),
        lambda ids: ids.astype(np.uint64) + np.uint64(2**63),
        lambda ids: np.char.add("id", ids.astype(str)),
        lambda ids: np.column_stack([ids, np.linspace(0, 1, len(ids))]),
        lambda ids: pa.table({"a": ids[:, 0] + 1e10, "b": ids[:, 1]}),
        pandas_frame,
    ],
)
def test_ids_are_not_taken_for_magnitudes(form):
    (ids, y), (later, truth), hot = ratings(), ratings(500, seed=1), OneHotEncoder()
    peer = Ridge().fit(hot.fit_transform(ids), y).predict(hot.transform(later))
    ours = FMRegressor().fit(form(ids), y).predict(form(later))
    assert root_mean_squared_error(truth, ours) < 1.2 * root_mean_squared_error(truth, peer)


def small_tables():
    X, y = datasets.load_diabetes(scaled=False, return_X_y=True)
    wine, iris = datasets.load_wine().data, datasets.load_iris().data
    yield pytest.param(X, y, id="some whole numbers")
    yield pytest.param(pa.table(dict(zip("abcdefghij", X.T, strict=True))), y, id="a frame")
    yield pytest.param(datasets.load_diabetes().data, y, id="small values")
    yield pytest.param(wine[:, 1:], wine[:, 0], id="wine")
    yield pytest.param(np.round(10 * iris[:, :3]).astype(int), iris[:, 3], id="only whole numbers")


@pytest.mark.parametrize(("X", "y"), list(small_tables()))
def test_a_small_table_of_amounts_is_learnt_as_well_as_by_ridge(X, y):
    folds = KFold(3, shuffle=True, random_state=0)
    ridge = cross_val_score(make_pipeline(StandardScaler(), Ridge()), np.asarray(X), y, cv=folds)
    ours = cross_val_score(FMRegressor(), X, y, cv=folds)
    assert ours.mean() > ridge.mean() - 0.03


def test_whole_amounts_classify_as_well_as_by_logistic_regression():
    X, y = datasets.load_digits(return_X_y=True)
    peer, ours = make_pipeline(StandardScaler(), LogisticRegression()), FMClassifier()
    theirs, own = (
        m.fit(X[:900:3], y[:900:3] % 2).score(X[1::3], y[1::3] % 2) for m in (peer, ours)
    )
    assert own > theirs - 0.02
    assert ours.coef_.shape == (64,)


def test_ids_that_act_only_in_pairs_are_encoded():
    ids = np.random.default_rng(0).integers(20, size=(3000, 2))
    y = ids.sum(axis=1) % 2
    assert FMClassifier().fit(ids[:2500], y[:2500]).score(ids[2500:], y[2500:]) > 0.95


def test_a_column_that_counts_the_rows_is_an_amount():
    X = np.arange(200).reshape(-1, 1)
    assert FMRegressor().fit(X, 3 * X[:, 0]).coef_ == pytest.approx([3], rel=0.1)


def test_a_frame_of_amounts_may_have_gaps():
    x = np.random.default_rng(0).normal(2008, 10, 1000)
    gaps = np.arange(1000) % 10 == 0
    X, y = pa.table({"x": np.where(gaps, np.nan, x)}), np.where(gaps, 2008, x)
    assert FMRegressor().fit(X, y).score(X, y) > 0.9


def test_an_id_is_the_same_among_floats_and_missing_values():
    ids, y = ratings(500)
    model = FMRegressor().fit(pa.table({"user_id": ids[:, 0] + 10**12}), y)
    whole = model.predict(pa.table({"user_id": [10**12 + 3, 10**12 + 4, 7]}))
    floats = model.predict(pa.table({"user_id": [1e12 + 3, 1e12 + 4, np.nan]}))
    assert whole.tolist() == floats.tolist()
    assert len(set(whole)) == 3


def test_counts_and_amounts_stay_magnitudes():
    random = np.random.default_rng(0)
    counts, amounts = random.poisson(0.2, (900, 9)), random.integers(9, size=(900, 2))
    exact = dict(dim=0, solver="lbfgs", l2=0, val_share=0)
    for X, encode in ((counts, None), (amounts / 7, None), (amounts, False)):
        slopes = np.arange(X.shape[1]) + 1
        model = FMRegressor(encode=encode, **exact).fit(X, X @ slopes)
        np.testing.assert_allclose(model.coef_, slopes, atol=0.01)


def test_columns_take_the_roles_that_they_are_given():
    X, y = np.repeat([[0.5], [1.5], [2.5]], 50, axis=0), np.repeat([1, 5, 2], 50)
    as_codes, as_amounts = (FMRegressor(**{r: [0]}).fit(X, y) for r in ("categorical", "numeric"))
    assert as_codes.predict([[1.6]]) == pytest.approx(as_codes.intercept_)
    assert as_amounts.predict([[1.6]]) == as_amounts.predict([[1.5]]) > 4


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m, X, y: m.predict(X.drop(["price"])), 'no column "price"'),
        (lambda m, X, y: m.predict(X.set_column(2, "price", X["City"])), "is not a number"),
        (lambda m, X, y: m.predict(np.ones((2, 3))), "X has 3 features"),
        (lambda m, X, y: m.predict(scipy.sparse.eye(4)), "X is sparse"),
        (lambda m, X, y: m.partial_fit(X.append_column("age", [y]), y), 'column "age"'),
        (lambda m, X, y: m.partial_fit(X, y[1:]), "600 rows, and y has 599"),
        (lambda m, X, y: FMRegressor(categorical=["town"]).fit(X, y), "town"),
        (lambda m, X, y: FMRegressor(numeric=[2], encode=False).fit(X, y), "no effect"),
        (lambda m, X, y: FMRegressor().fit(X.append_column("price", [y]), y), "two columns"),
    ],
)
def test_a_mistake_in_a_table_is_named_and_the_model_stays(call, words):
    columns, y = shop()
    model = FMClassifier(epochs=1).fit(X := pa.table(columns), y)
    before = model.predict_proba(X)
    with pytest.raises(UsageError, match=words):
        call(model, X, y)
    np.testing.assert_array_equal(model.predict_proba(X), before)


@pytest.mark.parametrize("solver", ["sgd", "lbfgs", "bcd"])
@pytest.mark.parametrize("factor", [1e-60, 1 / 900, 0.2, 37, 1e60])
def test_only_the_ratios_of_weights_count(solver, factor):
    (X, y), weights = clicks(600), np.random.default_rng(0).uniform(0, 3, 600)
    a, b = (FMClassifier(solver=solver, epochs=5).fit(X, y, weights * f) for f in (1, factor))
    np.testing.assert_allclose(a.predict_proba(X), b.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("rescale", [lambda w, n: w / w.sum(), lambda w, n: w * 1e4 ** (n % 3)])
def test_each_part_of_a_stream_may_have_weights_on_its_own_scale(rescale):
    (X, y), weights = clicks(), np.random.default_rng(0).uniform(0.5, 1.5, 2000)
    plain, scaled = FMClassifier(), FMClassifier()
    for n, part in enumerate(np.split(np.arange(2000), [1000, 1050, 1100, 1900])):
        plain.partial_fit(X[part], y[part], sample_weight=weights[part])
        scaled.partial_fit(X[part], y[part], sample_weight=rescale(weights[part], n))
    np.testing.assert_allclose(plain.predict_proba(X), scaled.predict_proba(X), atol=0.01)


def test_weights_count_between_the_single_rows_of_a_stream():
    model = FMClassifier(dim=0, lr=0.3)
    for n in range(300):
        model.partial_fit([[1.0]], [n % 2], classes=[0, 1], sample_weight=[1 + 3 * (n % 2)])
    assert model.predict_proba([[1.0]])[0, 1] == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_a_wider_matrix_is_as_if_the_first_had_empty_columns(form):
    X, y = clicks()
    X[:1000, 48:] = 0
    growing, wide = (
        FMClassifier().partial_fit(form(X[:1000, :n]), y[:1000]).partial_fit(form(X), y)
        for n in (48, 60)
    )
    np.testing.assert_array_equal(growing.coef_, wide.coef_)
    assert growing.coef_[48:].any()
    np.testing.assert_array_equal(growing.predict(form(X[:9, :48])), wide.predict(form(X[:9])))


def test_a_stream_of_frames_learns_new_ids_though_none_repeats_at_first():
    model = FMRegressor().partial_fit(pa.table({"shop": np.arange(50) * 7}), np.arange(50) % 2)
    model.partial_fit(pa.table({"shop": [900, 901] * 200}), [0, 1] * 200)
    low, high = model.predict(pa.table({"shop": [900, 901]}))
    assert low + 0.5 < high


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_saved_frame_model_is_a_run(tmp_path, capsys, method):
    (columns, y), run = shop(), tmp_path / "run"
    X, data = pandas_frame(columns), write_csv(tmp_path / "a.csv", columns, y)
    if method == "fit":
        (model := FMClassifier().fit(X, X.assign(click=y)["click"])).save(run)
    else:
        (model := FMClassifier().partial_fit(X, y)).save(run, label="Click")
    expected = model.predict_proba(X)[:, 1]
    np.testing.assert_allclose(predictions(run, data), expected, atol=1e-6)
    row = {name: column.tolist()[0] for name, column in columns.items()}
    assert looseknit.load(run).score(row) == pytest.approx(expected[0], abs=1e-6)
    command("evaluate", run, data, "--json")
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(model.score(X, y))
    command("export", run, "--to=text", "--out", tmp_path / "model.txt")
    assert f"intercept\t{np.float32(model.intercept_)!s}" in (tmp_path / "model.txt").read_text()
    day = write_csv(tmp_path / "b.csv", *shop(350, seed=1))
    new = train(tmp_path / "new", day, "--init-from", run)
    assert summary(new)["train_examples"] == 350
    assert 0 < np.abs(predictions(new, data) - expected).max() < 0.2


@pytest.mark.parametrize("solver", ["sgd", "lbfgs", "bcd"])
def test_a_saved_matrix_model_goes_on_as_the_commands_would(tmp_path, solver):
    X, y = clicks(600)
    data = write_libsvm(tmp_path / "a.svm", X * 20, y * 40 + 7)
    day = write_libsvm(tmp_path / "b.svm", X[::3] * 20, y[::3] * 30 + 9)
    model = FMRegressor(solver=solver, epochs=4).fit(X * 20, y * 40 + 7)
    model.save(saved := tmp_path / "saved")
    np.testing.assert_allclose(predictions(saved, data), model.predict(X * 20), atol=1e-3)
    trained = train(tmp_path / "trained", data, "--solver", solver, "--epochs=4")
    a, b = (train(run.with_suffix(".2"), day, "--init-from", run) for run in (saved, trained))
    np.testing.assert_allclose(predictions(a, data), predictions(b, data), atol=1e-3)


def test_a_saved_array_model_reads_files_with_no_header(tmp_path):
    ids, y = ratings(400)
    (model := FMRegressor().fit(ids, y)).save(run := tmp_path / "run")
    for table in (ids, np.column_stack([ids, y])):
        np.savetxt(data := tmp_path / "a.csv", table, "%g", ",")
        np.testing.assert_allclose(predictions(run, data), model.predict(ids), atol=1e-5)


def test_saving_replaces_nothing_unasked_and_refuses_classes_that_a_run_would_confuse(tmp_path):
    (X, y), run = clicks(200), tmp_path / "run"
    FMClassifier().fit(X, y).save(run)
    with pytest.raises(UsageError, match="overwrite=True"):
        (other := FMClassifier().fit(X, 1 - y)).save(run)
    other.save(run, overwrite=True)
    data = write_libsvm(tmp_path / "a.svm", X, y)
    np.testing.assert_allclose(predictions(run, data), other.predict_proba(X)[:, 1], atol=1e-6)
    with pytest.raises(UsageError, match="Fit on y == 2"):
        FMClassifier().fit(X, y + 1).save(tmp_path / "other")


def test_a_stream_keeps_text_ids_that_do_not_repeat_in_its_first_part():
    first = pa.table({"shop": [f"s{n}" for n in range(200)]})
    model = FMRegressor().partial_fit(first, np.arange(200) % 2)
    model.partial_fit(pa.table({"shop": ["a", "b"] * 200}), [0, 1] * 200)
    low, high = model.predict(pa.table({"shop": ["a", "b"]}))
    assert low + 0.5 < high


def test_a_fit_that_fails_leaves_no_model_under_its_classes():
    X, y = clicks(100)
    model = FMClassifier().fit(X, y)
    with pytest.raises(UsageError, match="lr is -1"):
        model.set_params(lr=-1).fit(X, np.array(["b", "a"])[y])
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_pandas_gap_is_an_empty_cell_among_cells_of_several_types():
    gap, y = pytest.importorskip("pandas").NA, [1, 5, 3] * 20
    frames = [pandas_frame({"shop": [7, "b", cell] * 20}) for cell in (gap, None)]
    a, b = (FMRegressor().fit(X, y).predict(X) for X in frames)
    np.testing.assert_array_equal(a, b)


def test_a_frames_lists_are_several_values():
    tags = [["a", "b"], ["b"], ["c", "a"], ["c"]] * 100
    model = FMRegressor().fit(pa.table({"tags": tags}), [3, 1, 3, 1] * 100)
    low, high = model.predict(pa.table({"tags": [["b", "c"], ["a"]]}))
    assert low + 1 < high
