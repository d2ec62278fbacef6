"""Tasks by name: made for a new run, or again from what a run or a server says of one."""

from collections.abc import Callable, Sequence
from typing import Any

from looseknit.errors import UsageError, require_extra
from looseknit.files.splits import require_unseen
from looseknit.tasks.image.settings import ImageSettings, ImageSpec
from looseknit.tasks.lm.settings import LmSettings, LmSpec
from looseknit.tasks.own import own_task
from looseknit.tasks.settings import TaskSettings, kind_of
from looseknit.tasks.table.settings import TableSettings, TableSpec
from looseknit.tasks.task import Begun, FullTask, Prepared, Task
from looseknit.tasks.text.settings import TextSettings, TextSpec
from looseknit.tasks.tracks.settings import TrackSettings, TrackSpec


def prepare(
    task: str, settings: TaskSettings, data: Sequence[str], val: Sequence[str], begun: Begun = None
) -> Prepared:
    """For the one loop."""
    if task == "image":
        from looseknit.tasks.image.task import prepare

        return prepare(data, val, ImageSettings(**settings.only_for(task)), begun)
    full = create_task(task, settings, data, begun=begun)
    train = full.read_training(data)
    held_out = full.read(val, labelled=True) if val else full.read_held_out(data)
    require_unseen(getattr(train, "files", ()), getattr(held_out, "files", ()))
    checksum = train.checksum() if hasattr(train, "checksum") else len(train)
    scored = held_out or full.read_training_to_score(data)
    return Prepared(full, train, scored, bool(held_out), [checksum])


def create_task(
    task: str | Task,
    settings: TaskSettings,
    public: Sequence[str],
    private: Sequence[str] = (),
    begun: Begun = None,
) -> FullTask:
    """What is left open is chosen from `public` data, and only failing that from `private`."""
    kind = kind_of(task)
    given = settings.only_for(kind)
    if kind == "image":
        from looseknit.tasks.image.task import create_image_task

        labels = given.pop("labels", None)
        return create_image_task(ImageSettings(**given), labels, public, private, begun)
    if kind == "text":
        require_extra("text", "transformers", "tokenizers")
        from looseknit.tasks.text.creation import create_text_task

        at_server = given.pop("server_truncation", None)
        return create_text_task(TextSettings(**given), public, private, at_server, begun)
    if kind == "lm":
        require_extra("lm", "tokenizers")
        from looseknit.tasks.lm.creation import create_lm_task

        return create_lm_task(LmSettings(**given), public, private)
    if kind == "table":
        from looseknit.tasks.table.creation import create_table_task

        return create_table_task(TableSettings(**given), public, begun)
    if kind == "tracks":
        from looseknit.tasks.tracks.creation import create_tracks_task

        return create_tracks_task(TrackSettings(**given), public, private, begun)
    return own_task(task)


def restore_task(
    description: dict[str, Any],
    read: Callable[[str], str],
    own: str | Task | None = None,
    origin: str | None = None,
) -> FullTask:
    """`read` gives one of the task's files. Code runs only if the user names it, as `own`.

    `origin` is where `first_model` now finds the pretrained weights that the run began from.
    """
    if (kind := description.get("name")) == "own":
        if own is None or kind_of(own) != kind:
            raise UsageError(
                f"The task is a user's own, {str(description.get('class'))[:80]!r}. "
                "Give your copy of it, as --task file.py:object."
            )
        return own_task(own)
    if own not in (None, kind):
        raise UsageError(f"The task is {kind!r}, which comes with looseknit. Leave --task out.")
    if kind == "text":
        require_extra("text", "transformers", "tokenizers")
        from looseknit.tasks.text.task import TextTask

        return TextTask(
            TextSpec.model_validate(description | ({"model": origin} if origin else {})), read
        )
    if kind == "lm":
        require_extra("lm", "tokenizers")
        from looseknit.tasks.lm.task import LmTask

        return LmTask(LmSpec.model_validate(description), read, origin)
    if kind == "table":
        from looseknit.tasks.table.task import TableTask

        return TableTask(TableSpec.model_validate(description))
    if kind == "tracks":
        from looseknit.tasks.tracks.task import TracksTask

        return TracksTask(TrackSpec.model_validate(description))
    from looseknit.tasks.image.task import ImageTask

    return ImageTask(ImageSpec.model_validate(description))
