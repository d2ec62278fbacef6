"""Tells a worker that evaluates from one that is stuck, though neither takes a step."""

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from looseknit.cluster.group import Group

_OF_PATIENCE = 0.25


class EvaluationWatch:
    """Any module's forward pass counts as work.

    A hook on all modules slows them, so it is set only when the others have begun to wait for a
    worker that shows no other sign of work, and it goes at its first call.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._work, self._worked_at = group, -1, group.now()
        self._hook: RemovableHandle | None = None

    def __enter__(self) -> None:
        self._group.on_tick = self._look

    def __exit__(self, *_: object) -> None:
        self._group.on_tick = lambda: None
        self._remove_hook()

    def _look(self) -> None:
        group = self._group
        if group.own.work != self._work or group.own.waiting:
            self._work, self._worked_at = group.own.work, group.now()
            self._remove_hook()
        is_idle = group.now() - self._worked_at > _OF_PATIENCE * group.limits.patience
        if is_idle and not self._hook and any(status.waiting for status in group.others()):
            self._hook = register_module_forward_pre_hook(self._note_forward)

    @torch.compiler.disable
    def _note_forward(self, *_: object) -> None:
        self._group.own.work += 1
        self._remove_hook()

    def _remove_hook(self) -> None:
        if hook := self._hook:
            self._hook = None
            hook.remove()
