"""What reaches the model is what was in the file."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from looseknit import UsageError
from looseknit.tasks.image import folders, tones, transforms
from looseknit.tasks.image.decoding import open_picture
from looseknit.tasks.image.settings import ImageSettings
from looseknit.tasks.image.task import create_image_task, prepare

NOISE = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3))


def save(path, pixels):
    """Pillow writes no 16-bit colour."""
    if pixels.ndim == 2 or pixels.dtype == np.uint8:
        return Image.fromarray(pixels).save(path)
    height, width, channels = pixels.shape
    samples = pixels.astype(">u2").tobytes()
    if path.suffix == ".ppm":
        return path.write_bytes(b"P6 %d %d 65535\n" % (width, height) + samples)
    if path.suffix == ".tif":
        packed = zlib.compress(samples)
        tags = {256: width, 257: height, 258: 16, 259: 8, 262: 2, 273: 110, 277: 3}
        entries = [struct.pack(">HHIHxx", t, 3, 1, v) for t, v in tags.items()]
        entries.append(struct.pack(">HHII", 279, 4, 1, len(packed)))
        return path.write_bytes(b"MM\0*\0\0\0\x08\0\x08" + b"".join(entries) + bytes(4) + packed)
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def prepared(folder, images, ending="png", begun=None, **settings):
    for number, pixels in enumerate(images):
        (folder / str(number)).mkdir(parents=True)
        save(folder / str(number) / f"a.{ending}", pixels)
    return prepare([str(folder)], [], ImageSettings(**settings), begun)


def inputs(examples):
    return np.stack([examples[index][0] for index in range(len(examples))])


@pytest.mark.parametrize(
    ("name", "mode", "colour", "seen"),
    [
        ("a.png", "L", 90, (90, 90, 90)),
        ("a.png", "1", 1, (255, 255, 255)),
        ("a.png", "I;16", 90 * 257, (90, 90, 90)),
        ("a.png", "LA", (0, 0), (255, 255, 255)),
        ("a.png", "RGBA", (200, 0, 0, 255), (200, 0, 0)),
        ("a.png", "RGBA", (0, 0, 0, 128), (127, 127, 127)),
        ("a.png", "P", (0, 200, 0), (0, 200, 0)),
        ("a.ppm", "RGB", (200, 0, 0), (200, 0, 0)),
        ("a.pgm", "I;16", 90 * 257, (90, 90, 90)),
        ("a.jp2", "RGB", (200, 0, 0), (200, 0, 0)),
        ("a.JPG", "CMYK", (255, 0, 0, 0), (0, 255, 255)),
    ],
)
@pytest.mark.parametrize("levels", [None, {}])
def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path, name, mode, colour, seen, levels):
    Image.new(mode, (5, 9), colour).save(tmp_path / name)
    assert folders.picture_files(tmp_path) == [str(tmp_path / name)]
    pixel = np.dstack(tones.bands_of(open_picture(tmp_path / name), 3, levels))[2, 2]
    assert pixel == pytest.approx(seen, abs=2)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_whatever_else_its_exif_holds(tmp_path, orientation):
    def photo(name, *tags):
        block = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        Image.fromarray(NOISE[0, :4].astype(np.uint8)).save(tmp_path / name, exif=block)
        return tmp_path / name

    turn = struct.pack("<HHII", 0x0112, 3, 1, orientation)
    text_for_a_fraction = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    expected = np.asarray(ImageOps.exif_transpose(Image.open(photo("a.jpg", turn))))
    assert np.array_equal(open_picture(photo("b.jpg", turn, text_for_a_fraction)), expected)


def test_an_exif_block_of_junk_is_passed_over(tmp_path):
    Image.new("RGB", (8, 4)).save(tmp_path / "a.png", exif=b"Exif\0\0no TIFF header")
    assert open_picture(tmp_path / "a.png").size == (8, 4)


@pytest.mark.parametrize(
    ("ending", "dtype", "times", "plus", "channels"),
    [
        ("png", np.uint16, 1, 0, 0),
        ("png", np.uint16, 16, 0, 0),
        ("png", np.uint16, 1, 30_000, 0),
        ("png", np.uint16, 3, 0, ...),
        ("tif", np.uint16, 3, 0, ...),
        ("tif", np.int32, 1000, -90_000, 0),
        ("tif", np.float32, 1 / 255, 0, 0),
        ("tif", np.float32, 1e-9, 0, 0),
        ("tif", np.float32, 7, -1000, 0),
    ],
)
def test_any_depth_and_range_gives_the_inputs_of_8_bits(
    tmp_path, ending, dtype, times, plus, channels
):
    images = NOISE[..., 0] if channels == 0 else NOISE
    plain = inputs(prepared(tmp_path / "a", images.astype(np.uint8)).train)
    deep = prepared(tmp_path / "b", pixels := (images * times + plus).astype(dtype), ending)
    np.testing.assert_allclose(inputs(deep.train), plain, atol=2e-3)
    np.testing.assert_allclose(
        inputs(deep.task.examples_of(map(picture, pixels))), plain, atol=2e-3
    )


def picture(pixels):
    return Image.fromarray(pixels) if pixels.ndim == 2 else pixels


@pytest.mark.parametrize(
    ("name", "written", "read"),
    [
        ("a.ppm", [0, 1, 2], [0, 1, 2]),
        ("a.png", [0, 1], [0, 0, 0, 1]),
        ("a.png", *[[0, 1, 2, 1]] * 2),
    ],
)
def test_16_bit_colour_keeps_both_bytes(tmp_path, name, written, read):
    pixels = (NOISE[0] * 256 + NOISE[1]).astype(np.uint16)
    save(tmp_path / name, pixels[..., written])
    assert np.array_equal(open_picture(tmp_path / name), pixels[..., read])


@pytest.mark.parametrize(("dtype", "full"), [(np.uint8, 255), (np.uint16, 65535)])
def test_no_drawing_vanishes_into_what_is_behind_it(tmp_path, dtype, full):
    drawn = NOISE[0, ..., :1] > 128
    images = [(np.dstack([np.full((8, 8, 3), ink), drawn]) * full).astype(dtype) for ink in (0, 1)]
    black, white = inputs(prepared(tmp_path, images).train)[:, 0]
    assert np.array_equal(black < 0, drawn[..., 0])
    assert np.array_equal(white > 0, drawn[..., 0])


def test_a_range_that_the_run_does_not_know_is_refused(tmp_path):
    grey = NOISE[0, ..., 0]
    of_8_bits = prepared(tmp_path / "a", NOISE.astype(np.uint8)).task
    of_12_bits = prepared(tmp_path / "b", (NOISE[..., 0] * 16).astype(np.uint16)).task
    for task, pixels, words in [
        (of_8_bits, (grey * 16).astype(np.uint16), "--white-level"),
        (of_8_bits, grey.astype(np.float32), "--white-level"),
        (of_12_bits, (grey * 257).astype(np.uint16), "--white-level"),
        (of_12_bits, np.full((8, 8), np.nan, np.float32), "NaN"),
    ]:
        with pytest.raises(UsageError, match=words):
            inputs(task.examples_of([pixels]))
    (labels := tmp_path / "labels.txt").write_text("a\nb\n")
    told = create_image_task(ImageSettings(image_size=8, white_level=4080), str(labels), [], [], {})
    for task, times in [(of_8_bits, 257), (told, 16)]:
        both = inputs(task.examples_of([grey.astype(np.uint8), (grey * times).astype(np.uint16)]))
        np.testing.assert_allclose(*both, atol=1e-4)


@pytest.mark.parametrize("side", [8, 72])
def test_by_default_every_pixel_stays_where_it_is(tmp_path, side):
    images = np.random.default_rng(0).integers(0, 256, (2, side, side, 3), np.uint8)
    data = prepared(tmp_path, images)
    for examples in (data.train, data.scored):
        seen = inputs(examples).transpose(0, 2, 3, 1) * data.task.spec.std + data.task.spec.mean
        np.testing.assert_allclose(seen * 255, images, atol=1e-2)


def test_a_run_of_the_first_release_resumes_with_its_defaults(tmp_path):
    images = (NOISE[..., 0] * 16).astype(np.uint16)
    high = (images >> 8) / 255
    begun = dict(name="image", model="cnn", classes=["0", "1"], size=8, augment="shift-flip")
    begun |= dict(mean=[round(high.mean(), 4)], std=[round(high.std(), 4)])
    data = prepared(tmp_path, images, begun=begun)
    assert data.task.describe() == begun
    expected = (high - begun["mean"]) / begun["std"]
    np.testing.assert_allclose(inputs(data.scored)[:, 0], expected, atol=1e-5)


def test_augmentation_moves_pixels_within_its_bounds():
    random.seed(0)
    pixels = np.zeros((16, 16, 1), np.uint8)
    pixels[8, 4] = 1
    places = {tuple(np.argwhere(transforms.shift(pixels))[0][:2]) for _ in range(300)}
    assert places == {(row, column) for row in range(6, 11) for column in range(2, 7)}
    assert {np.argwhere(transforms.flip(pixels))[0][1] for _ in range(30)} == {4, 11}
    for size in [(1, 1), (500, 3), (40, 60)]:
        box = transforms.random_crop(*size)
        assert transforms.square([Image.new("RGB", size)], box, 8).shape == (8, 8, 3)
