"""Scripts in the manner of other communities move over in five lines, and then outlive a kill."""

import difflib
import json
import re
import signal

import psutil
import pytest
from support import forked
from support.commands import ROOT
from support.workers import wait_until

PORTED = ROOT / "examples/ported"

# Runs a script unchanged, and notes the rate and the first input of each step. From a given step
# on, it waits for a whole checkpoint and kills the launcher.
WATCHER = """
import json, os, runpy, signal, sys, time
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

script, folder, fatal_step = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
notes = (folder / str(os.getpid())).open("w", buffering=1)
launcher, inputs, steps = os.getppid(), [], 0


def before_forward(module, arguments):
    if module.training and isinstance(module, torch.nn.Embedding | torch.nn.Linear):
        inputs.append(arguments[0])


def before_step(optimizer, *_):
    global steps
    batch = hash(tuple(inputs[0].flatten().tolist()))
    print(json.dumps([optimizer.param_groups[0]["lr"], batch]), file=notes)
    inputs.clear()
    steps += 1
    if steps >= fatal_step:
        saved = [file.parent for file in Path("run/checkpoints").glob("*/worker*.safetensors")]
        if len(saved) > len(set(saved)) and os.getppid() == launcher:
            os.kill(launcher, signal.SIGKILL)
        time.sleep(0.2)


register_module_forward_pre_hook(before_forward)
register_optimizer_step_pre_hook(before_step)
runpy.run_path(script, run_name="__main__")
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Launch:
    """What a script printed, and each worker's rates and batches."""

    def __init__(self, script, folder, workers, fatal_step=None):
        folder.mkdir()
        watcher = folder.with_suffix(".py")
        watcher.write_text(WATCHER)
        result = forked.looseknit(
            *("launch", f"--workers={workers}", watcher, script, folder, fatal_step or "inf"),
            code=-signal.SIGKILL if fatal_step else 0,
            cwd=folder.parent,
        )
        files = list(folder.iterdir())
        wait_until(lambda: all(has_ended(int(file.name)) for file in files))
        notes = [list(map(json.loads, file.read_text().splitlines())) for file in files]
        self.rates = [[rate for rate, _ in steps] for steps in notes]
        self.batches = [[batch for _, batch in steps] for steps in notes]
        self.steps = sum(map(len, notes))
        self.losses = list(map(float, re.findall(r"val loss (\d+\.\d{4})", result.stdout)))
        self.stderr = result.stderr


@pytest.mark.parametrize("name", ["nanogpt", "accelerate", "peft"])
def test_a_script_moves_over_in_five_lines(name):
    before, after = (
        [line.strip() for line in file.read_text().splitlines() if line.strip()]
        for file in (PORTED / f"{name}_before.py", PORTED / f"{name}_after.py")
    )
    # A changed import is one line, wherever the linter then sorts it to.
    before, after = (
        sorted(lines, key=lambda line: "import Accelerator" in line) for lines in (before, after)
    )
    edits = difflib.SequenceMatcher(a=before, b=after, autojunk=False).get_opcodes()
    changed = sum(max(j - i, n - m) for kind, i, j, m, n in edits if kind != "equal")
    assert 0 < changed <= 5


# Shared epochs give each worker half the steps. The short fine-tune ends higher for that, at 0.36
# against 0.26, as it does under `allreduce`, and at 0.45 on a busy machine. One epoch gives 0.67.
@pytest.mark.parametrize(
    ("name", "steps", "margin"),
    [("nanogpt", 161, 0.08), ("accelerate", 200, 0.06), ("peft", 60, 0.27)],
)
def test_a_ported_script_resumes_after_a_kill_and_learns_as_before(name, steps, margin, tmp_path):
    before = Launch(PORTED / f"{name}_before.py", tmp_path / "before", workers=1)
    script = PORTED / f"{name}_after.py"
    killed = Launch(script, tmp_path / "killed", workers=2, fatal_step=steps // 2 + 1)
    assert not (tmp_path / "run/model.safetensors").exists()
    resumed = Launch(script, tmp_path / "resumed", workers=2)

    assert "Resuming from" in resumed.stderr
    assert 0 < resumed.steps < 2 * steps
    (schedule,) = before.rates
    for rates in resumed.rates:
        assert rates[0] > schedule[0], "the warm-up began again"
    assert min(rates[-1] for rates in resumed.rates) < schedule[-1] + 0.1 * max(schedule)

    # Not the very first: nanoGPT fetches that one before the block, from the seed that all share.
    for launch in (killed, resumed):
        assert set.isdisjoint(*(set(batches[1:]) for batches in launch.batches))
    opening = {batches[1] for batches in killed.batches}
    assert all(opening.isdisjoint(batches) for batches in resumed.batches)

    assert resumed.losses[-1] < before.losses[-1] + margin
