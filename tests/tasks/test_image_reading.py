import shutil

import numpy as np
import pytest
from support.pictures import colour_folders, write_idx

from looseknit import UsageError
from looseknit.job.data.batches import IndexedBatches
from looseknit.tasks.image.settings import ImageSettings
from looseknit.tasks.image.task import prepare


def prepared(*data, val=(), **settings):
    return prepare([str(d) for d in data], [str(v) for v in val], ImageSettings(**settings))


def test_stray_files_change_nothing(tmp_path):
    folder = colour_folders(tmp_path / "data")
    clean = prepared(folder)
    for stray in (".DS_Store", "README.txt", "red/Thumbs.db", "red/._0.jpg", "__MACOSX/red/0.jpg"):
        (folder / stray).parent.mkdir(exist_ok=True, parents=True)
        (folder / stray).write_text("litter")
    (folder / "empty").mkdir()
    assert prepared(folder).task == clean.task
    assert len(prepared(folder).train) == len(clean.train) == 24


@pytest.mark.parametrize(
    "names", [("train", "val"), ("Train", "Test"), ("training", "dev"), ("seg_train", "seg_test")]
)
def test_a_folder_with_splits_is_split_that_way(tmp_path, names):
    colour_folders(tmp_path / names[0], count=4)
    colour_folders(tmp_path / names[1], count=1, names=("red", "green"))
    data = prepared(tmp_path)
    assert (len(data.train), data.task.spec.classes) == (12, ["blue", "green", "red"])
    assert [data.scored[index][1] for index in range(len(data.scored))] == [1, 2]


def test_parts_may_be_many_and_be_named_one_by_one(tmp_path):
    for name in ("train1", "train2", "holdout"):
        colour_folders(tmp_path / name, count=1)
    for data in ([tmp_path], sorted(tmp_path.iterdir())):
        assert (len(prepared(*data).train), len(prepared(*data).scored)) == (6, 3)
    with pytest.raises(UsageError, match="holdout is named for testing"):
        prepared(tmp_path / "holdout")


@pytest.mark.parametrize(
    ("folder", "stray", "words"),
    [
        ("train", "extra/red/0.png", "extra is beside"),
        ("", "0.png", "0.png is in no class folder"),
        ("", "red/0.heic", "0.heic could be an image"),
        ("", "test/0.png", "0.png is named as held out"),
        ("", "red/val/0.png", "0.png is named as held out"),
        ("", "red/test_7.png", "7.png is named as held out"),
    ],
)
def test_an_image_is_not_left_out_nor_a_held_out_one_trained_on(tmp_path, folder, stray, words):
    picture = next(colour_folders(tmp_path / folder, count=1).rglob("*.jpg"))
    (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(picture, tmp_path / stray)
    with pytest.raises(UsageError, match=words):
        prepared(tmp_path)


@pytest.mark.parametrize("names", [["bus", "train"], ["negative_test", "positive_test"]])
def test_a_class_may_be_named_like_a_part(tmp_path, names):
    data = prepared(colour_folders(tmp_path, count=1, names=names))
    assert (data.task.spec.classes, data.held_out) == (names, False)


@pytest.mark.parametrize(
    ("size", "chosen"),
    [
        ((12, 20), ("cnn", 12, "none", False)),
        ((300, 240), ("resnet18", 224, "none", False)),
    ],
)
def test_defaults_follow_the_images(tmp_path, size, chosen):
    data = prepared(colour_folders(tmp_path, count=2, size=size))
    spec = data.task.spec
    assert (spec.model, spec.size, spec.augment, data.train.streamed) == chosen
    assert data.train[0][0].shape == data.scored[0][0].shape == (3, spec.size, spec.size)


@pytest.mark.parametrize("keep", [0, 20, -40])
def test_an_unreadable_image_is_named_from_a_loader_process(tmp_path, keep):
    data = prepared(colour_folders(tmp_path))
    broken = tmp_path / "green" / "3.png"
    broken.write_bytes(broken.read_bytes()[:keep])
    with pytest.raises(UsageError) as error:
        list(IndexedBatches(data.train, num_workers=1).read(0, [(0, range(len(data.train)))]))
    assert str(error.value).startswith(f"{broken} is not a readable image")


def test_mistakes_in_folders_are_named(tmp_path):
    folder = colour_folders(tmp_path / "outer" / "data")
    other = colour_folders(tmp_path / "other", names=("pink",))
    archive = shutil.make_archive(tmp_path / "data", "zip", folder)
    for data, val, words in [
        (tmp_path / "nowhere", [], "does not exist"),
        (folder / "red", [], "no class folders"),
        (folder.parent, [], "only the class"),
        (folder, [other], 'the class "pink"'),
        (archive, [], "Unpack it"),
    ]:
        with pytest.raises(UsageError, match=words):
            prepared(data, val=val)
    (folder / "red" / "loop").symlink_to(folder / "red")
    with pytest.raises(UsageError, match="links to a folder above"):
        prepared(folder)


@pytest.mark.parametrize("form", ["{}-{}-idx{}-ubyte", "{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte"])
def test_idx_files_give_their_pixels_and_labels(tmp_path, form):
    images = np.random.default_rng(0).integers(0, 256, (12, 6, 6))
    for split, count in (("train", 12), ("t10k", 3)):
        write_idx(tmp_path / form.format(split, "images", 3), images[:count])
        write_idx(tmp_path / form.format(split, "labels", 1), np.arange(count))
    data = prepared(tmp_path)
    spec, (pixels, target) = data.task.spec, data.train[10]
    assert (len(data.train), len(data.scored), spec.classes[target], target) == (12, 3, "10", 10)
    np.testing.assert_allclose(
        (pixels[0] * spec.std[0] + spec.mean[0]) * 255, images[10], atol=1e-3
    )


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_a_damaged_idx_file_is_named(tmp_path, ending):
    path = write_idx(tmp_path / f"a-images-idx3-ubyte{ending}", np.ones((4, 5, 5)))
    with pytest.raises(UsageError, match="no labels beside"):
        prepared(path)
    write_idx(tmp_path / "a-labels-idx1-ubyte", np.arange(3))
    with pytest.raises(UsageError, match="4 images, but"):
        prepared(path)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 1, 3):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match=path.name):
            prepared(path)
