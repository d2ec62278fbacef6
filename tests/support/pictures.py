import gzip
import struct

import numpy as np
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def colour_folders(folder, count=8, size=(12, 12), names=tuple(COLOURS)):
    """Class folders of noisy, one-coloured pictures."""
    noise = np.random.default_rng(count)
    for name, colour in zip(names, COLOURS.values(), strict=False):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = (colour + noise.integers(-30, 30, (*size, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.{'png' if index % 2 else 'jpg'}")
    return folder


def write_idx(path, array):
    data = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
    data += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path
