"""The loss, and the errors of forecasts beside those of constant velocity."""

from collections.abc import Iterable

import numpy as np
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import cross_entropy

from looseknit.tasks.tracks.models.forecaster import Forecasts, straight_on
from looseknit.tasks.tracks.points import Floats, Indices
from looseknit.tasks.tracks.scene import with_time
from looseknit.tasks.tracks.windows import Windows

_LAST_POINT_WEIGHT, _PROBABILITY_WEIGHT = 0.5, 0.05


def loss_of(outputs: Tensor, targets: Tensor, scale: float) -> Tensor:
    """Only the nearest alternative learns, so that they spread out."""
    paths, logits = Forecasts.of(outputs)
    distances = (((paths - targets[:, None, 1:]) / scale).square().sum(dim=3) + 1e-6).sqrt()
    loss = distances[:, 0].mean() + 0 * logits.sum()  # constant velocity has no other gradient
    if paths.shape[1] == 1:
        return loss
    nearest, winners = distances[:, 1:].mean(dim=2).min(dim=1)
    loss = loss + nearest.mean() + _LAST_POINT_WEIGHT * distances[:, 1:, -1].amin(dim=1).mean()
    return loss + _PROBABILITY_WEIGHT * cross_entropy(logits[:, 1:], winners)


def errors_of(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The best of the alternatives is taken for each agent, and for ADE and FDE apart."""
    distances = (Forecasts.of(outputs).paths - targets[:, None, 1:]).norm(dim=3)
    offered = distances[:, 1:] if distances.shape[1] > 1 else distances
    plain = (_constant_velocity(targets) - targets[:, 1:]).norm(dim=2)
    return {
        "ade": distances[:, 0].mean(dim=1),
        "fde": distances[:, 0, -1],
        "min_ade": offered.mean(dim=2).amin(dim=1),
        "min_fde": offered[:, :, -1].amin(dim=1),
        "cv_ade": plain.mean(dim=1),
        "cv_fde": plain[:, -1],
    }


def report(windows: Windows, outputs: Iterable[Tensor], near: Floats) -> dict[str, float]:
    """Means over all windows, then as scene/NAME/ade and class/NAME/ade.

    `near` is each scene's distance of a collision.
    """
    near = near[windows.scene_at, None]
    tree = KDTree(with_time(windows.xy / near, windows.moments, 2))
    parts, done = [], 0
    for batch in outputs:
        indices = range(done, done := done + len(batch))
        targets, rows = windows.batch(indices)[1], windows.rows[indices]
        scores = {name: x.numpy() for name, x in errors_of(batch, targets).items()}
        guesses = {"": Forecasts.of(batch).paths[:, 0], "cv_": _constant_velocity(targets)}
        for prefix, paths in guesses.items():
            scores[f"{prefix}collisions"] = _collide(windows, tree, rows, paths.numpy(), near)
        parts.append(scores)
    each = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    figures = _means(each, np.zeros_like(windows.rows), [""])
    figures |= _means(each, windows.scene_at[windows.rows], [f"scene/{n}/" for n in windows.scenes])
    if any(windows.class_names):
        prefixes = [f"class/{name or '(none)'}/" for name in windows.class_names]
        figures |= _means(each, windows.class_at[windows.rows], prefixes)
    return figures


def _constant_velocity(targets: Tensor) -> Tensor:
    return straight_on(-targets[:, 0], targets.shape[1] - 1)


def _collide(windows: Windows, tree: KDTree, rows: Indices, paths: Floats, near: Floats) -> Floats:
    """Whether each path comes near where any other agent truly was in the same frame."""
    own = windows.future_rows(rows).ravel()
    ahead = (windows.xy[rows, None] + paths).reshape(-1, 2)
    places = with_time(ahead / near[own], windows.moments[own], 2)
    distances, found = tree.query(np.nan_to_num(places), 2, distance_upper_bound=1)
    return (np.isfinite(distances) & (found != own[:, None])).reshape(len(rows), -1).any(axis=1)


def _means(each: dict[str, Floats], groups: Indices, prefixes: list[str]) -> dict[str, float]:
    counts = np.bincount(groups)
    sums = {name: np.bincount(groups, values) for name, values in each.items()}
    figures: dict[str, float] = {}
    for group in np.flatnonzero(counts):
        figures[f"{prefixes[group]}examples"] = count = int(counts[group])
        figures |= {prefixes[group] + name: float(x[group] / count) for name, x in sums.items()}
    return figures
