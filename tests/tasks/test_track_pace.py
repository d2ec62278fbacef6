"""Tracks at another frame rate, in other units or with gaps forecast as the plain ones do."""

import numpy as np
import pytest
import torch
from support.tracks import write_tracks

from looseknit.errors import UsageError
from looseknit.tasks.tracks.creation import create_tracks_task
from looseknit.tasks.tracks.settings import TrackSettings

PLAIN = range(0, 101, 10)


def straight(frames, units=1.0, frames_each=1):
    """Three walkers, who cover about 1 in 10 frames."""
    return [
        (f // frames_each, n, units * (n + f * np.cos(n) / 10), units * f * np.sin(n) / 10, "")
        for n in range(3)
        for f in frames
    ]


def create(folder, *scenes, begun=None, **options):
    data = [str(write_tracks(folder / f"{n}.csv", rows)) for n, rows in enumerate(scenes)]
    return create_tracks_task(TrackSettings(**options), data, [], begun), data


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return create(tmp_path_factory.mktemp("pace"), straight(range(0, 300, 10)))[0]


@pytest.fixture(scope="module")
def forecast(task):
    """Frame, x and y for each agent and step, by random weights, to which every input matters."""
    torch.manual_seed(0)
    model = task.build_model().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.03 * torch.randn_like(parameter)

    def forecast(points):
        windows = task.examples_of(points)
        rows = task.rows(windows, [model(windows.batch(range(len(windows)))[0])])
        return np.array([[r["frame"], r["x"], r["y"]] for r in rows if not r["alternative"]])

    return forecast


@pytest.mark.parametrize(
    "frames",
    [
        *([f for f in PLAIN if f != missed] for missed in (30, 60, 80, 90)),
        [0, 10, 20, 100],
        [0, 20, 40, 60, 80, 90, 100],
        range(101),
        range(1, 101, 3),
        range(0, 101, 25),
        [98, 99, 100],
        [0, 10, 20, 31, 40, 49, 60, 70, 80, 90, 100],
    ],
    ids=str,
)
def test_gaps_and_other_rates_change_no_forecast(forecast, frames):
    np.testing.assert_allclose(forecast(straight(frames)), forecast(straight(PLAIN)), atol=1e-3)


@pytest.mark.parametrize(
    ("units", "frames_each"), [(1e-5, 1), (0.2, 1), (40, 1), (1, 10), (40, 10)]
)
def test_forecasts_are_in_the_files_own_units_and_frames(forecast, units, frames_each):
    said, plain = forecast(straight(PLAIN, units, frames_each)), forecast(straight(PLAIN))
    np.testing.assert_allclose(said * [frames_each, 1 / units, 1 / units], plain, atol=1e-3)


def test_after_a_long_gap_a_track_begins_anew(forecast):
    earlier = [(-900, n, 50.0, 50.0, "") for n in range(3)]
    np.testing.assert_equal(forecast(earlier + straight([90, 100])), forecast(straight([90, 100])))


def test_jitter_is_not_taken_for_movement_in_other_units(task):
    jitter = np.random.default_rng(0).normal(0, 0.01, (40, 2))
    assert task.examples_of([(10 * n, 1, *xy) for n, xy in enumerate(jitter)]).stretches == [1]


def test_no_track_is_lost_between_the_steps(tmp_path):
    task, _ = create(tmp_path, straight(range(300)), frame_step=10)
    windows = task.examples_of([*straight(range(25)), (3, 7, 0, 0), (4, 7, 0.1, 0)])
    assert windows.frames[windows.rows].tolist() == [20, 20, 20, 4]
    np.testing.assert_allclose(windows.batch([3])[0][0, 0, -2:, :2], [[-1, 0], [0, 0]])


def test_files_of_several_rates_are_trained_and_scored_at_one(tmp_path):
    dense = [(f, n, x + np.sin(f / 30), y, c) for f, n, x, y, c in straight(range(240))]
    task, data = create(tmp_path, dense, [row for row in dense if row[0] % 10 == 0])
    thinned, plain = (task.read([name], labelled=True) for name in data)
    assert (task.spec.frame_step, thinned.checksum()) == (10, plain.checksum())
    sparse = [str(write_tracks(tmp_path / "sparse.csv", straight(range(0, 999, 30))))]
    with pytest.raises(UsageError, match=r"frame step is 10. .*sparse.csv .* --frame-step"):
        task.read(sparse, labelled=True)
    task.use_options({"frame_step": 30})
    assert task.read(sparse, labelled=True).steps == [30]


def test_a_run_of_the_first_release_resumes_with_its_defaults(tmp_path, task):
    begun = {k: v for k, v in task.describe().items() if k not in ("frame_step", "pace_range")}
    resumed, _ = create(tmp_path, straight(range(0, 300, 10)), begun=begun)
    assert resumed.describe() == begun
    windows = resumed.examples_of(straight(range(0, 101, 2)))
    assert (windows.steps, windows.stretches) == ([2], [1])
