"""A run, to predict with from Python."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from looseknit.errors import UsageError
from looseknit.fm.command import is_fm
from looseknit.runs.folder import RunFolder
from looseknit.settings import complaint

if TYPE_CHECKING:
    from looseknit.tasks.task import Task


class Predictor:
    """A trained model with its own reading of inputs. `load` makes it.

    Each prediction is a dict, with the columns that `looseknit predict` writes.
    """

    def __init__(self, trained: Any) -> None:
        self._trained = trained

    def predict(self, inputs: Iterable[Any]) -> list[dict[str, Any]]:
        """The predictions for inputs in memory. Any number of threads may call it at once.

        Args:
            inputs: for images, paths, Pillow images or uint8 arrays. For text, strings. For a
                table, dicts of cells by column. For tracks, one scene's points as (frame, id, x, y)
                or (frame, id, x, y, class). For fm, rows as `score` takes them. For your own task,
                tensors.
        """
        if isinstance(inputs, str | bytes | Mapping) or hasattr(inputs, "columns"):
            raise UsageError(f"predict takes a list of inputs, not one {type(inputs).__name__}.")
        return list(self._trained.predict_in_memory(given)) if (given := list(inputs)) else []

    def predict_files(self, *data: str | os.PathLike[str]) -> list[dict[str, Any]]:
        """The predictions for files or folders, read as `looseknit predict` reads them."""
        if not data:
            raise UsageError("predict_files takes one or more paths.")
        return list(self._trained.predict([os.fspath(name) for name in data]))

    def generate(self, prompt: str, **sampling: Any) -> str:
        """The text with which a language model goes on from the prompt.

        Args:
            prompt: the text to go on from, which is not part of the result.
            sampling: the options of `looseknit generate`, such as `max_tokens=50`.
        """
        from looseknit.tasks.lm.settings import Sampling

        if not hasattr(self._trained, "generate") or not isinstance(prompt, str):
            raise UsageError("generate is for language models, and takes one string.")
        try:
            settings = Sampling(**sampling)
        except ValidationError as error:
            raise UsageError(complaint(error)) from None
        return "".join(self._trained.generate(prompt, settings))

    def score(self, row: Any, candidates: Any = None) -> Any:
        """A factorization machine's prediction, from any thread: a float for one row, and a NumPy
        array for a data frame or for candidates.

        Args:
            row: for a table, a dict of cells by column, a list in the training's order, or a data
                frame. For other formats a line, with its label or without, or a dict of values by
                id.
            candidates: the parts that differ, each to be scored with `row`. For a table, a dict of
                columns, a data frame or a list of dicts. Otherwise a list of lines or dicts.
        """
        if not hasattr(self._trained, "score_row"):
            raise UsageError("score is for factorization machines. Call predict([input]).")
        is_frame = hasattr(type(row), "columns")
        if candidates is None:
            return self._trained.score_frame(row) if is_frame else self._trained.score_row(row)
        if is_frame:
            raise UsageError("With candidates, score takes one row, such as a dict of cells.")
        return self._trained.score_candidates(row, candidates)


def load(
    run: str | os.PathLike[str], *, task: "str | Task | None" = None, device: str = "cpu"
) -> Predictor:
    """The model in a run folder. If the run has not finished, that of its last checkpoint.

        looseknit.load("run").predict(["cat.jpg"])

    Args:
        run: the path or URL of the folder that training wrote.
        task: for a run of your own task: that task, or "file.py:object".
        device: cpu, cuda, cuda:N or auto.
    """
    folder = RunFolder.at(run)
    if is_fm(folder.read_config()):
        from looseknit.fm.serving import Server

        if task or device not in ("cpu", "auto"):
            raise UsageError("A factorization machine takes no task, and runs on the CPU.")
        return Predictor(Server(folder))
    from looseknit.training.settings import MachineSettings
    from looseknit.training.trained import Trained

    return Predictor(Trained(folder, MachineSettings(device=device, loader_workers=0), task))
