"""A small task and its data, and the command in processes that start at once."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from looseknit.cli import main
from looseknit.tasks.own import own_task
from support.commands import ROOT
from support.workers import context

TASK = f"{ROOT / 'examples' / 'own_task.py'}:Rows"
HOOKED = f"{__file__}:Hooked"
Rows = type(own_task(TASK).task)


class Hooked(Rows):
    """In its step number PAUSE_AT it makes the file PAUSE, and waits until that is gone."""

    steps = 0

    def loss(self, outputs, targets):
        self.steps += outputs.requires_grad
        if outputs.requires_grad and self.steps == int(os.environ.get("PAUSE_AT", 0)):
            (flag := Path(os.environ["PAUSE"])).touch()
            while flag.exists():
                time.sleep(0.02)
        return super().loss(outputs, targets) * float(os.environ.get("LOSS_TIMES", 1))


def write_rows(path, count, seed):
    random = np.random.default_rng(seed)
    classes = random.integers(3, size=count)
    np.savetxt(path, np.c_[np.eye(4)[classes] * 2 + random.normal(size=(count, 4)), classes])
    return path


def write_sites(folder, sizes=(40, 64, 50)):
    """Each takes two steps a round, at the default batch size."""
    return [write_rows(folder / f"{chr(97 + n)}.txt", size, n) for n, size in enumerate(sizes)]


def weights(run):
    return safetensors.torch.load_file(run / "model.safetensors")


def assert_same_weights(one, other, tolerance=1e-6):
    torch.testing.assert_close(weights(one), weights(other), atol=tolerance, rtol=0)


class Started:
    def __init__(self, log, *arguments, **environment):
        self._log = log
        log.touch()
        self._process = context.Process(target=_run, args=(log, arguments, environment))
        self._process.start()

    @property
    def said(self):
        return self._log.read_text()

    def ends(self, code=0):
        self._process.join(90)
        assert self._process.exitcode == code, self.said
        assert "Traceback" not in self.said
        return self.said

    def kill(self):
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGKILL)
        self._process.join()


def _run(log, arguments, environment):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in environment.items()})
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.exit(main(list(map(str, arguments))))
