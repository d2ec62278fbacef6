"""Trajectory forecasting as a `Task`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from looseknit.errors import UsageError, unknown_name
from looseknit.files.paths import locate, require_apart
from looseknit.files.splits import files_to_score, find_parts
from looseknit.tasks.defaults import FOR_TASK
from looseknit.tasks.task import FullTask
from looseknit.tasks.tracks import models, scores
from looseknit.tasks.tracks.cache import read_scene
from looseknit.tasks.tracks.kept import last_cells
from looseknit.tasks.tracks.models.forecaster import Forecasts
from looseknit.tasks.tracks.npz import Weights, write_npz
from looseknit.tasks.tracks.pace import choose_step
from looseknit.tasks.tracks.points import points_of
from looseknit.tasks.tracks.scene import Scene, scene_of
from looseknit.tasks.tracks.settings import TrackOutput, TrackReading, TrackSpec
from looseknit.tasks.tracks.sources import scene_names
from looseknit.tasks.tracks.windows import Windows

_EPOCHS = {"attention": 20, "pooling": 5, "naive": 5, "constant-velocity": 1}


class TracksTask(FullTask):
    exports_to = ("npz",)

    def __init__(self, spec: TrackSpec, first_weights: Weights | None = None) -> None:
        self.spec, self._first_weights = spec, first_weights
        self._reading, self._output = spec.reading, TrackOutput()

    def use_options(self, given: dict[str, Any]) -> None:
        reading = {n: given[n] for n in given.keys() & TrackReading.model_fields}
        output = {n: given[n] for n in given.keys() & TrackOutput.model_fields}
        super().use_options({n: given[n] for n in given.keys() - reading - output.keys()})
        self._reading, self._output = (
            self._reading.model_copy(update=reading),
            TrackOutput(**output),
        )

    def describe(self) -> dict[str, Any]:
        unknown = {"frame_step", "pace_range"} - self.spec.model_fields_set  # to the first release
        return self.spec.model_dump(mode="json", exclude=unknown)

    def defaults(self) -> dict[str, Any]:
        return FOR_TASK["tracks"] | dict(epochs=_EPOCHS[self.spec.model])

    def build_model(self) -> nn.Module:
        return models.build(self.spec)

    def first_model(self) -> nn.Module:
        model = self.build_model()
        try:
            if self._first_weights is not None:
                model.load_state_dict(self._first_weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise UsageError(f"The arrays of --init-from do not fit together: {cause}") from None
        return model

    def read(self, data: Sequence[str], *, labelled: bool) -> Windows:
        return self._windows(files_to_score(data, labelled), labelled)

    def read_training(self, data: Sequence[str], *, at_server: bool = False) -> Windows:
        return self._windows(find_parts(data).to_train())

    def read_held_out(self, data: Sequence[str]) -> Windows | None:
        return self._windows(files) if (files := find_parts(data).held_out) else None

    def examples_of(self, inputs: Any) -> Windows:
        points = points_of(list(inputs), lambda row: f"Point {row + 1}")
        scene = scene_of(points, self._reading.frame_step, "The scene", labelled=False)
        return Windows({"": scene}, [self._step_for(scene)], self.spec, "The scene", None)

    def owners(self, data: Sequence[str]) -> list[str]:
        return list(map(str, find_parts(data).to_train()))

    def read_by_column(self, data: Sequence[str], name: str) -> tuple[Windows, list[str]]:
        windows, columns = self.read_training(data), ("scene", "id", "class")
        if name.lower() not in columns:
            raise unknown_name("column", name, columns)
        if name.lower() == "id":  # ids start again in each scene
            return windows, [windows.name(index) for index in range(len(windows))]
        return windows, [windows.about(index)[name.lower()] for index in range(len(windows))]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return scores.loss_of(outputs, targets, self.spec.scale)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return scores.errors_of(outputs, targets)

    def report(self, examples: Any, outputs: Iterable[Tensor]) -> dict[str, float]:
        if self._output.alternatives is not None:
            raise UsageError("--alternatives is for predict.")
        given, usual = self._output.collision_distance, self.spec.scale * examples.stretches
        near = np.full_like(usual, given) if given else usual / 2
        return scores.report(examples, self._drawn(examples, outputs), near)

    def rows(self, examples: Any, outputs: Iterable[Tensor]) -> Iterator[dict[str, Any]]:
        """A row for each point. Alternative 0 is the best guess, and 1 the likeliest other."""
        if self._output.collision_distance:
            raise UsageError("--collision-distance is for evaluate.")
        digits = 4 - math.floor(math.log10(self.spec.scale * examples.stretches.min()))
        batches = map(Forecasts.of, self._drawn(examples, outputs))
        each = (forecast for batch in batches for forecast in zip(*batch, strict=True))
        for index, (paths, logits) in enumerate(each):
            about, row = examples.about(index), examples.rows[index]
            frame, step = int(examples.frames[row]), int(examples.steps[examples.scene_at[row]])
            places = (paths.numpy() + examples.xy[row]).round(digits)
            chances, order = logits[1:].softmax(dim=0).sort(descending=True, stable=True)
            others = list(zip((order + 1).tolist(), chances.tolist(), strict=True))
            guesses = [(0, None), *others[: self._output.alternatives]]
            for rank, (guess, chance) in enumerate(guesses):
                which = {"alternative": rank, "probability": chance and round(chance, 6)}
                for ahead, (x, y) in enumerate(places[guess].tolist(), start=1):
                    yield about | {"frame": frame + ahead * step, "x": x, "y": y} | which

    def kept(
        self, data: Sequence[str], names: Sequence[str]
    ) -> Callable[[int, dict[str, Any]], dict[str, str]]:
        files = files_to_score(data, False)
        cells = (last_cells(file, self._reading, names) for file in files)
        by_scene = dict(zip(scene_names(files), cells, strict=True))
        return lambda _, row: by_scene[row["scene"]][row["id"]]

    def export(self, model: nn.Module, to: str, out: Path) -> None:
        write_npz(out, self.spec, model.state_dict())

    def _windows(self, files: Sequence[Path], labelled: bool = True) -> Windows:
        if self._output.plot:
            require_apart(locate(self._output.plot), files)
        scenes, steps = zip(*(self._scene(file, labelled) for file in files), strict=True)
        named = dict(zip(scene_names(files), scenes, strict=True))
        source = str(files[0]) if len(files) == 1 else f"{len(files)} scenes"
        least = (self._reading.min_agents or 1) if labelled else None
        windows = Windows(named, steps, self.spec, source, least)
        windows.files = files
        return windows

    def _scene(self, file: Path, labelled: bool) -> tuple[Scene, int]:
        """With the step to read it at. A truth to learn or to score by is never interpolated."""
        scene = read_scene(file, self._reading, labelled)
        if not labelled:
            return scene, self._step_for(scene)
        has_windows = scene.has_run_of(self.spec.observe + self.spec.horizon)
        if not has_windows or (step := self._step_for(scene)) == scene.step:
            return scene, scene.step
        try:
            return read_scene(file, self._reading.model_copy(update={"frame_step": step})), step
        except UsageError as error:
            raise UsageError(f"The model's frame step is {step}. {error}") from None

    def _step_for(self, scene: Scene) -> int:
        return self._reading.frame_step or choose_step(scene, self.spec)

    def _drawn(self, windows: Windows, outputs: Iterable[Tensor]) -> Iterable[Tensor]:
        if not self._output.plot:
            return outputs
        from looseknit.tasks.tracks.plot import drawing

        return drawing(locate(self._output.plot), windows, outputs)
