import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import ROOT, looseknit

REPORT = """
import json, os, sys
print(json.dumps([os.environ["RANK"], os.environ["WORLD_SIZE"], sys.argv[1:]]) + "\\n", end="")
"""
SLEEP = """
import os, sys, time
print(f"{os.getpid()}\\n", end="", flush=True)
if os.environ["RANK"] == sys.argv[1]:
    sys.exit(7)
time.sleep(200)
"""
LISTENING = """
import os, torch, looseknit
from pathlib import Path
model = torch.nn.Linear(2, 2)
with looseknit.distribute(model, torch.optim.SGD(model.parameters(), 1)) as job, job.averaged():
    files = [*Path("/proc/self/fd").iterdir(), *Path(f"/proc/{os.getppid()}/fd").iterdir()]
    ours = {os.path.realpath(file).split("[")[-1][:-1] for file in files}
    tables = Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()
    for row in map(str.split, tables.splitlines()):
        if row[3] == "0A" and row[9] in ours:
            print(row[1].split(":")[0] + "\\n", end="")
"""


def script(folder, text):
    (folder / "script.py").write_text(text)
    return folder / "script.py"


def assert_gone(pids):
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_what_follows_the_script_is_the_scripts(tmp_path):
    arguments = ["--workers", "9", "--help", "a b", "--", "-x"]
    output = looseknit("launch", "--workers", 2, script(tmp_path, REPORT), *arguments).stdout
    assert sorted(map(json.loads, output.splitlines())) == [[r, "2", arguments] for r in "01"]


def test_workers_given_too_late_is_pointed_out(tmp_path):
    assert "one worker" in looseknit("launch", script(tmp_path, REPORT), "--workers", 2).stderr


def test_one_failure_stops_all(tmp_path):
    result = looseknit("launch", "--workers", 3, script(tmp_path, SLEEP), 1, code=1)
    assert "Worker 1 exited with code 7" in result.stderr
    assert_gone(result.stdout.split())


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_launcher_leaves_no_worker(tmp_path, stop):
    command = [sys.executable, "-m", "looseknit", "launch", "--workers=2", script(tmp_path, SLEEP)]
    with subprocess.Popen(
        [*command, "none"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL),  # background jobs ignore SIGINT
    ) as launcher:
        pids = [launcher.stdout.readline() for _ in range(2)]
        launcher.send_signal(stop)
        assert launcher.wait(60) == 128 + stop
    assert_gone(pids)


@pytest.mark.skipif(not Path("/proc/net/tcp6").exists(), reason="needs Linux's /proc")
def test_every_socket_of_a_local_job_is_on_loopback(tmp_path):
    output = looseknit("launch", "--workers", 2, script(tmp_path, LISTENING)).stdout
    assert set(output.split()) == {"0100007F"}


def test_the_example_learns():
    output = looseknit("launch", "--workers", 3, ROOT / "examples" / "own_loop.py").stdout
    assert float(output.split()[-1]) > 0.85
