"""Examples: an agent's last points, its neighbours' at the same frames, and where it then went."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.files.spelling import folded
from looseknit.job.data.batches import WholeBatches
from looseknit.tasks.classes import in_brief
from looseknit.tasks.tracks.history import TrackHistory
from looseknit.tasks.tracks.pace import stretch_of
from looseknit.tasks.tracks.points import Floats, Indices
from looseknit.tasks.tracks.scene import Scene
from looseknit.tasks.tracks.settings import TrackSpec

log = logging.getLogger(__name__)


class Windows(WholeBatches):
    """An input is [1 + neighbours, observe, 4]: x and y, which are NaN before a track begins; the
    class; and the scene's stretch, its units to one of the model's.

    A target is [1 + horizon, 2]: the point before the last one seen, which is for scoring constant
    velocity, and then the future. Both are relative to the last point seen, which is subtracted in
    double precision, so that map coordinates lose nothing.
    """

    streamed = False
    files: Sequence[Path] = ()

    def __init__(
        self,
        scenes: Mapping[str, Scene],
        steps: Sequence[int],
        spec: TrackSpec,
        source: str,
        min_agents: int | None,
    ) -> None:
        """With no `min_agents`, there is one window at the end of each track, with no future.

        Then a scene's `steps`, the frames between a window's points, need not be its own.
        """
        self.source, self.scenes, self.has_future = source, dict(scenes), min_agents is not None
        self._spec, each = spec, list(scenes.values())
        firsts = np.cumsum([0] + [len(scene.frames) for scene in each])
        self._history, self.steps = TrackHistory(each, steps), np.array(steps)
        self.stretches = np.array([stretch_of(*s, spec) for s in zip(each, steps, strict=True)])
        self.xy = self._history.xy
        self.scene_at = np.repeat(np.arange(len(each)), np.diff(firsts))
        self.frames = np.concatenate([scene.frames for scene in each])
        self.moments = np.concatenate(
            [
                np.unique(s.frames, return_inverse=True)[1] + n
                for s, n in zip(each, firsts, strict=False)
            ]
        )
        """For each point, a number that it shares with those of the same scene and frame."""
        self._neighbours = np.concatenate(
            [
                np.where(s.neighbours < 0, -1, s.neighbours + n)
                for s, n in zip(each, firsts, strict=False)
            ]
        )
        self._before, after = np.concatenate([scene.runs() for scene in each], axis=1)
        self._agents = np.concatenate([scene.agents for scene in each])
        self._names = list(scenes)
        self._read_classes(each)
        self.rows = self._ends() if min_agents is None else self._whole(after, min_agents)
        """Each window's last observed point."""
        self.targets = self._classes[self.rows]
        """What a Dirichlet split goes by."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.batch([index])
        return inputs[0], targets[0]

    def batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = self.rows[indices]
        members, origins = np.column_stack([rows, self._neighbours[rows]]), self.xy[rows, None]
        inputs = np.empty((*members.shape, self._spec.observe, 4), np.float32)
        inputs[..., :2] = self.past(members) - origins[:, None]
        inputs[..., 2] = self._classes[members][..., None]
        inputs[..., 3] = self.stretches[self.scene_at[rows], None, None]
        steps = np.array([-1, *range(1, self._spec.horizon + 1)]) * self.has_future
        targets = self.xy[rows[:, None] + steps] - origins
        return torch.from_numpy(inputs), torch.from_numpy(targets).float()

    def past(self, rows: Indices) -> Floats:
        """A row of -1 is nobody."""
        past = np.full((*rows.shape, self._spec.observe, 2), np.nan)
        known = rows[rows >= 0]
        steps, back = self.steps[self.scene_at[known]], np.arange(self._spec.observe)[::-1]
        places = self._history.at(known[:, None], steps[:, None] * back)
        places[:, -2] = self._history.a_step_before(known, steps)
        past[rows >= 0] = places
        return past

    def future_rows(self, rows: Indices) -> Indices:
        return rows[:, None] + np.arange(1, self._spec.horizon + 1)

    def about(self, index: int) -> dict[str, str]:
        row = self.rows[index]
        scene = self._names[self.scene_at[row]]
        agent = self.scenes[scene].agent_names[self._agents[row]]
        return {"scene": scene, "id": agent, "class": self.class_names[self.class_at[row]]}

    def name(self, index: int) -> str:
        return "{scene} {id}".format_map(self.about(index))

    def checksum(self) -> int:
        return zlib.crc32(self.xy.tobytes() + self.rows.tobytes() + self.targets.tobytes())

    def _read_classes(self, scenes: list[Scene]) -> None:
        """`class_at` is among the data's `class_names`, which begin with the model's."""
        known = {folded(name): (n, name) for n, name in enumerate(self._spec.classes)}
        codes = [
            np.array([known.setdefault(folded(x), (len(known), x))[0] for x in s.class_names], int)
            for s in scenes
        ]
        self.class_at = np.concatenate([c[s.classes] for c, s in zip(codes, scenes, strict=True)])
        self.class_names = [name for _, name in known.values()]
        self._classes = np.where(self.class_at < len(self._spec.classes), self.class_at, -1)
        new = [name for name in self.class_names[len(self._spec.classes) :] if name]
        if new and self._spec.classes:
            log.warning("The model has not learned these classes: %s.", in_brief(new))

    def _ends(self) -> Indices:
        if not len(self.xy):
            raise UsageError(f"{self.source} has no points.")
        return np.flatnonzero(np.diff(self._agents, append=-1) | np.diff(self.scene_at, append=-1))

    def _whole(self, after: Indices, min_agents: int) -> Indices:
        observe, horizon = self._spec.observe, self._spec.horizon
        rows = np.flatnonzero((self._before >= observe - 1) & (after >= horizon))
        if not len(rows):
            steps = ", ".join(sorted({str(scene.step) for scene in self.scenes.values()}))
            raise UsageError(
                f"{self.source} has no track of {observe} + {horizon} points, {steps} frames "
                f"apart: the longest has {after.max(initial=-1) + 1}. "
                "Check --columns and --frame-step, or train with a lower --observe or --horizon."
            )
        rows = rows[np.bincount(self.moments[rows])[self.moments[rows]] >= min_agents]
        if not len(rows):
            raise UsageError(f"{self.source} never has {min_agents} at once. Lower --min-agents.")
        return rows
