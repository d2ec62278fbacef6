"""The 1,797 handwritten digits of 8x8 pixels that scikit-learn bundles (Alpaydin and Kaynak)."""

import numpy as np

from looseknit.tasks.image.sources import Pictures


def read_digits() -> tuple[Pictures, Pictures]:
    """For training, and every fifth held out."""
    from sklearn.datasets import load_digits  # slow to import, and needed only here

    digits = load_digits()
    pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
    labels = digits.target.astype(str)
    held = np.arange(len(pixels)) % 5 == 0
    return (
        Pictures("digits/train", pixels[~held], labels[~held].tolist()),
        Pictures("digits/test", pixels[held], labels[held].tolist()),
    )
