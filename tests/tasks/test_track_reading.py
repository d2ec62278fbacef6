import gzip
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from support.commands import ROOT
from support.sparse import command
from support.tracks import walkers, write_tracks

from looseknit.errors import UsageError
from looseknit.tasks.tracks import cache
from looseknit.tasks.tracks.cache import read_scene
from looseknit.tasks.tracks.settings import TrackReading, TrackSpec
from looseknit.tasks.tracks.task import TracksTask

SHARED = ROOT.parent / "shared" / "data" / "tracks"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"needs the data in {SHARED}")
ROWS = walkers(agents=3, points=4, step=12)


def lines(form, header=""):
    return header + "".join(form.format(*row) + "\n" for row in ROWS)


def read(path, **options):
    scene = read_scene(path, TrackReading(**options))
    points = zip(scene.frames, scene.agents, scene.xy.round(6).tolist(), strict=True)
    return sorted((int(frame), int(scene.agent_names[n]), *xy) for frame, n, xy in points)


def boxes(rows, lost=0):
    form = '{1} {2} {3} {4} {5} {0} {6} 0 1 "{7}"\n'
    return "".join(form.format(f, n, x - 1, y - 2, x + 1, y + 2, lost, c) for f, n, x, y, c in rows)


FILES = {
    "eth": (lines("{0}.0\t{1}.0\t{2}\t{3}"), {}),
    "trajnet": (lines("{0} {1} {2} {3}") + "48 1 ? ?", {}),
    "aligned": (lines("  {0:4}  {1:3} \t{2:9} {3:9} "), {}),
    "numpy": (lines("{1:.18e} {0:.18e} {2:.18e} {3:.18e}", "# id frame x y\n"), {}),
    "csv": (lines("{3},{4},{1},{0},{2}", "Y,Type,track_id,Frame ID,pos x\n"), {}),
    "excel": (
        "\ufeffMonday;;;\r\n\r\n"
        + lines("{0};{1};{2};{3}\r\n;;;\r", "frame;id;x;y\r\n").replace(".", ","),
        {},
    ),
    "pandas": (lines("7,{0},{1},{2},{3}", ",frame,id,x,y\n"), {}),
    "named": (lines("{0},{1},{2},{3}", "when,who,e,n\n"), {"columns": ["when", "WHO", "e", "n"]}),
    "placed": (lines("{0} {1} {2} 0 {3} 0"), {"columns": ["1,2,3,5"]}),
    "ignored": (lines("{0} {1} {2} 0 {3}"), {"ignore": ["4"]}),
    "repeated": (2 * lines("{0} {1} {2} {3}"), {}),
    "joined": (2 * lines("{0},{1},{2},{3}", "frame,id,x,y\n"), {}),
    "joined numpy": (2 * lines("{0} {1} {2} {3}", "# frame id x y\n"), {}),
    "numbered": (lines("{0},{1},{2:.7f},{3:.7f}", "0,1,2,3\n"), {}),
    "drone": (boxes(ROWS) + boxes([(48, 1, 0, 0, "Walker")], lost=1), {}),
    "ndjson": (
        '{"scene": {"id": 0}}\n\n'
        + lines('{{"track": {{"f": {0}, "p": {1}, "x": {2}, "y": {3}}}}}')
        + '{"track": {"f": 0, "p": 1, "x": 9, "y": 9, "prediction_number": 0}}',
        {},
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_points(tmp_path, name):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(FILES[name][0].encode()))
    assert read(path, **FILES[name][1]) == sorted(row[:4] for row in ROWS)


def test_parquet(tmp_path):
    table = pa.table(dict(zip(["frame", "id", "x", "y"], zip(*ROWS, strict=True), strict=False)))
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert read(path) == sorted(row[:4] for row in ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0 1 2 3\n1 1 2 x\n", 'line 2: y is "x"'),
        ("0\t1\t2,5\t3\n1\t1\t2\t3\n", "line 1: x .* point for decimals"),
        ("0 1 2 3\n1 1 2 3\n2 1 2\n", "line 3: it has 3 cells"),
        ("0.4 1 2 3\n", "whole numbers"),
        ("0 1 2 1e300\n", "too large"),
        ("0 1 2 3\n0 1 2 4\n", 'agent "1" is in two places in frame 0'),
        ("0 1 2 3 4 5\n", "Give --columns"),
        ("frame,id,east,north\n0,1,2,3\n", "known to be x, y"),
        ("frame,ped,track,x,y\n0,1,1,2,3\n", "could each be the id"),
        ("frame,id,x,y\n0,,2,3\n", "line 2: id"),
        ('{"track": {"f": 1}}\n', "line 1: .* is not TrajNet"),
        ("".join(f"{n} {f} {9 * n + f} 0\n" for n in range(4) for f in range(9)), "swapped"),
        ("".join(",".join(map(str, range(n, n + 30))) + "\n" for n in range(4)), "transposed"),
        ("", "has no rows"),
        ("frame,id,x,y\n", "has no track of 8 . 12 points"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (path := tmp_path / "a.txt").write_text(content)
    with pytest.raises(UsageError, match=f"a.txt.*{message}"):
        TracksTask(TrackSpec()).read([str(path)], labelled=True)


def test_frames_are_resampled(tmp_path):
    rows = walkers(agents=1, points=40, step=1)
    (drone := tmp_path / "annotations.txt").write_text(boxes(rows))
    assert [row[0] for row in read(drone)] == [0, 12, 24, 36]
    assert [row[0] for row in read(drone, frame_step=15)] == [0, 15, 30]
    table = write_tracks(tmp_path / "a.csv", agents=1, points=5)
    assert [row[0] for row in read(table, frame_step=20)] == [0, 20, 40]
    with pytest.raises(UsageError, match="a multiple of 10"):
        read(table, frame_step=15)


@pytest.mark.parametrize("seed", range(6))
def test_windows_equal_those_of_plain_loops(tmp_path, seed):
    random, least = np.random.default_rng(seed), 1 + seed % 3
    rows = [row for row in walkers(agents=20, points=12, seed=seed) if random.random() > 0.1]
    at = {(frame, agent): np.array([x, y]) for frame, agent, x, y, _ in rows}
    whole = [(f, a) for f, a in at if all((f + 10 * n, a) in at for n in range(-2, 3))]
    whole = [(f, a) for f, a in whole if sum(f == other for other, _ in whole) >= least]
    path = write_tracks(tmp_path / "a.csv", [rows[n] for n in random.permutation(len(rows))])
    spec = TrackSpec(observe=3, horizon=2, reading=TrackReading(min_agents=least))
    windows = TracksTask(spec).read([str(path)], labelled=True)
    found = [(windows.frames[r], int(windows.about(n)["id"])) for n, r in enumerate(windows.rows)]
    assert sorted(found) == sorted(whole)
    for (inputs, targets), (f, a) in zip(windows, found, strict=True):
        track = [at[f + 10 * n, a] - at[f, a] for n in range(-2, 3)]
        np.testing.assert_allclose([*inputs[0, :, :2], *targets[1:]], track, atol=1e-5)
        others = [xy - at[f, a] for (g, b), xy in at.items() if g == f and b != a]
        nearest = sorted(others, key=np.linalg.norm)[:16]
        np.testing.assert_allclose(inputs[1 : 1 + len(nearest), -1, :2], nearest, atol=1e-5)
        assert inputs[1 + len(nearest) :, :, :2].isnan().all()


def test_each_file_is_a_scene_and_a_folder_may_be_split(tmp_path):
    for name in ("train/x/video0/annotations.txt", "train/y/video0/annotations.txt", "val/c.csv"):
        write_tracks(tmp_path / name, agents=1)
    (tmp_path / "train/x/video0/reference.jpg").write_bytes(b"\xff\xd8")
    windows = (task := TracksTask(TrackSpec())).read_training([str(tmp_path)])
    assert list(windows.scenes) == ["x-video0", "y-video0"]
    assert windows.batch(range(len(windows)))[0][:, 1:, :, :2].isnan().all()
    assert list(task.read_held_out([str(tmp_path)]).scenes) == ["c"]


def test_a_scene_is_cached_until_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOSEKNIT_CACHE", str(tmp_path / "cache"))
    first = read(path := write_tracks(tmp_path / "a.csv"))
    with monkeypatch.context() as patched:
        patched.setattr(cache, "read_points", None)
        assert read(path) == first
    next((tmp_path / "cache").rglob("*.safetensors")).write_bytes(b"damaged")
    assert read(path) == first
    os.utime(write_tracks(path, seed=1), (1, 1))
    assert read(path) != first


@pytest.fixture(scope="module")
def constant_velocity(tmp_path_factory):
    data = write_tracks((folder := tmp_path_factory.mktemp("plain")) / "a.csv")
    command("train", "tracks", data, "--model=constant-velocity", "--out", folder / "run")
    return folder / "run"


@needs_shared
@pytest.mark.parametrize(
    ("files", "least", "ade", "fde"),
    [
        ("biwi_eth*", 1, 1.075, 2.282),
        ("biwi_eth*", 2, 0.995, 2.234),
        ("biwi_hotel*", 1, 0.319, 0.614),
        ("biwi_hotel*", 2, 0.323, 0.617),
        ("students*", 1, 0.524, 1.165),
        ("students*", 2, 0.524, 1.165),
        ("*zara01*", 1, 0.427, 0.952),
        ("*zara01*", 2, 0.431, 0.960),
        ("*zara02*", 1, 0.324, 0.724),
        ("*zara02*", 2, 0.326, 0.728),
    ],
)
def test_constant_velocity_on_eth_ucy(constant_velocity, capsys, files, least, ade, fde):
    data = SHARED / "eth_ucy" / files
    command("evaluate", constant_velocity, data, "--min-agents", least, "--json")
    scores = json.loads(capsys.readouterr().out)
    assert [round(scores[name], 3) for name in ("ade", "fde", "cv_ade", "cv_fde")] == [ade, fde] * 2


@needs_shared
@pytest.mark.parametrize(
    ("folder", "expected"), [("sdd", [23.8, 50.2, 14_559]), ("sdd/deathCircle", [57.9, 124.8, 636])]
)
def test_constant_velocity_on_drone_videos(constant_velocity, capsys, folder, expected):
    command("evaluate", constant_velocity, SHARED / folder, "--json")
    scores = json.loads(capsys.readouterr().out)
    assert [round(scores[name], 1) for name in ("ade", "fde", "examples")] == expected
