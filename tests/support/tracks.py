"""Made-up walkers."""

import numpy as np


def walkers(agents=6, points=24, seed=0, step=10):
    """Rows of (frame, id, x, y, class). Each keeps turning one way, so a straight line is wrong."""
    random, rows = np.random.default_rng(seed), []
    for agent in range(agents):
        kind, pace = [("Walker", 0.5), ("Biker", 1.0)][agent % 3 == 2]
        angles = random.uniform(0, 7) + random.uniform(-0.15, 0.15) * np.arange(points)
        places = random.uniform(0, 6, 2) @ [1, 1j] + np.cumsum(pace * np.exp(1j * angles))
        for time, place in enumerate(places.round(3).tolist(), start=agent % 3):
            rows.append((time * step, agent + 1, place.real, place.imag, kind))
    return rows


def write_tracks(path, rows=None, **options):
    lines = [("frame", "id", "x", "y", "class"), *(rows or walkers(**options))]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path
