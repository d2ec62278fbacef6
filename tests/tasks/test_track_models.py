import numpy as np
import pytest
import torch
from support.tracks import walkers, write_tracks

from looseknit.tasks.tracks.models.forecaster import Forecasts
from looseknit.tasks.tracks.models.gru import GRID_SIDE, social_grid
from looseknit.tasks.tracks.npz import write_npz
from looseknit.tasks.tracks.settings import TrackSpec
from looseknit.tasks.tracks.task import TracksTask

LAST_SEEN = 100
ROWS = walkers(agents=20)
KINDS = [(model, own) for model in ("attention", "pooling", "naive") for own in (False, True)]


def untrained(model, per_class=False):
    """With random weights throughout, so that every input matters."""
    spec = TrackSpec(model=model, per_class=per_class, classes=["Walker", "Biker"], scale=0.5)
    torch.manual_seed(0)
    built = (task := TracksTask(spec)).build_model().eval().requires_grad_(False)
    for parameter in built.parameters():
        parameter += 0.03 * torch.randn_like(parameter)
    return task, built


@pytest.fixture(params=[*KINDS, ("constant-velocity", False)], ids=str)
def forecast(request, tmp_path_factory):
    task, model = untrained(*request.param)

    def forecast(rows):
        """By agent, from the frame LAST_SEEN."""
        path = write_tracks(tmp_path_factory.mktemp("scene") / "a.csv", rows)
        windows = task.read([str(path)], labelled=True)
        chosen = np.flatnonzero(windows.frames[windows.rows] == LAST_SEEN)
        paths = Forecasts.of(model(windows.batch(chosen)[0])).paths.numpy()
        places = paths + windows.xy[windows.rows[chosen], None, None]
        assert len(places) == 20
        return {windows.about(n)["id"]: place for n, place in zip(chosen, places, strict=True)}

    forecast.is_social = request.param[0] in ("attention", "pooling")
    return forecast


def test_no_future_position_changes_a_forecast(forecast):
    random = np.random.default_rng(0)
    moved = [(f, n, *(random.normal(size=2) if f > LAST_SEEN else xy), c) for f, n, *xy, c in ROWS]
    newcomer = [(LAST_SEEN + 10, 99, 1.0, 1.0, "Walker")]
    np.testing.assert_equal(forecast(moved + newcomer), forecast(ROWS))


def test_names_and_order_change_no_forecast(forecast):
    renamed = [(f, f"p{50 - n}", *rest) for f, n, *rest in ROWS]
    after = forecast([renamed[n] for n in np.random.default_rng(0).permutation(len(ROWS))])
    for name, paths in forecast(ROWS).items():
        np.testing.assert_allclose(after[f"p{50 - int(name)}"], paths, atol=1e-4)


@pytest.mark.parametrize("turn", [1, 1j])
def test_shifting_and_turning_the_scene_does_so_to_the_forecast(forecast, turn):
    def move(x, y):
        place = (x + 1j * y) * turn + (500_000 + 5_000_000j)  # as on a map
        return place.real, place.imag

    after = forecast([(f, n, *move(x, y), c) for f, n, x, y, c in ROWS])
    for name, paths in forecast(ROWS).items():
        np.testing.assert_allclose(after[name].T, move(*paths.T), atol=2e-3, rtol=0)


def test_only_social_models_heed_neighbours(forecast):
    apart = forecast([(f, n, x + 100 * (n - 1), y, c) for f, n, x, y, c in ROWS])
    assert np.allclose(apart["1"], forecast(ROWS)["1"], atol=1e-5) != forecast.is_social


@pytest.mark.parametrize("cells", [1, 4, 5])
def test_the_grid_equals_a_double_loop(cells):
    torch.manual_seed(cells)
    offsets, states = torch.randn(5, 30, 2) * GRID_SIDE / 3, torch.randn(5, 30, 7)
    present, expected = torch.rand(5, 30) < 0.8, torch.zeros(5, cells, cells, 7)
    for agent in range(5):
        for other in range(30):
            x, y = ((v + GRID_SIDE / 2) // (GRID_SIDE / cells) for v in offsets[agent, other])
            if present[agent, other] and 0 <= x < cells and 0 <= y < cells:
                expected[agent, int(x), int(y)] += states[agent, other]
    torch.testing.assert_close(social_grid(offsets, present, states, cells), expected)


def test_the_exported_arrays_forecast_by_the_formulas(tmp_path):
    task, model = untrained("naive")
    write_npz(tmp_path / "a.npz", task.spec, model.state_dict())
    E, U, W, V, b, c = map(np.load(tmp_path / "a.npz").get, "EUWVbc")
    steps = np.random.default_rng(0).normal(size=(7, 2))
    steps[-1] = 1.3, 0  # heading along x already
    track = 0.5 * np.cumsum([[0, 0], *steps], axis=0)
    windows = task.examples_of([(n, 1, x, y, "Biker") for n, (x, y) in enumerate(track)])
    s, ahead = np.zeros(128), []
    for time in range(7 + 12):
        ahead.append(x := steps[time] if time < 7 else steps[-1] + V @ s + c)
        i = np.maximum(E @ [*x, 0, 1], 0)
        z, r = (1 / (1 + np.exp(-(U[n] @ i + W[n] @ s + b[n]))) for n in (0, 1))
        s = (1 - z) * np.maximum(U[2] @ i + W[2] @ (s * r) + b[2], 0) + z * s
    paths = Forecasts.of(model(windows.batch([0])[0])).paths
    np.testing.assert_allclose(paths[0, 0], 0.5 * np.cumsum(ahead[7:], axis=0), atol=1e-4)


def test_each_class_has_its_own_model():
    task, model = untrained("pooling", per_class=True)
    inputs = (windows := task.examples_of(ROWS)).batch(range(20))[0]
    before = model(inputs)
    model.networks[1].c += 1
    changed = (model(inputs) != before).flatten(1).any(dim=1).tolist()
    assert changed == [windows.about(n)["class"] == "Biker" for n in range(20)]


@pytest.mark.parametrize(("model", "per_class"), KINDS)
def test_training_is_finite_for_one_who_stands_alone(model, per_class, device):
    task, built = untrained(model, per_class)
    inputs, targets = task.examples_of([(0, 1, 2, 2), (1, 1, 2, 2)]).batch([0])
    built.to(device).train().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        loss = task.loss(built(inputs.to(device)), targets.to(device))
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in built.parameters())
