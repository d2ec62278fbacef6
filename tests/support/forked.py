"""The command and its workers as real processes, forked from the server that has torch loaded.

A new interpreter takes seconds to import torch. `commands` starts those, where that is the point.
"""

import contextlib
import logging
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import psutil

from looseknit.cli import main
from support.workers import context, wait_until

_Popen = subprocess.Popen


class Command:
    """Runs in the background until the block ends."""

    def __init__(self, *arguments, cwd=".", env=os.environ):
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for file in self._files:
            file.touch()
        place = dict(env), Path(cwd).resolve(), self._files
        self.process = context.Process(target=_command, args=(list(map(str, arguments)), *place))
        self.process.start()

    @property
    def stdout(self):
        return self._files[0].read_text()

    @property
    def stderr(self):
        return self._files[1].read_text()

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def worker(self, rank):
        """The process id, from the lock that it holds in the run folder."""
        children = psutil.Process(self.process.pid).children()
        locks = ((child.pid, file.path) for child in children for file in child.open_files())
        return next(pid for pid, path in locks if re.search(rf"/\.lock\.\w+\.{rank}\.", path))

    def ending(self, code=0):
        self.process.join(240)
        assert self.process.exitcode == code, self.stderr
        return subprocess.CompletedProcess([], code, self.stdout, self.stderr)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()
        self._folder.cleanup()


def looseknit(*arguments, code=0, cwd="."):
    with Command(*arguments, cwd=cwd) as command:
        return command.ending(code)


def _command(arguments, environment, cwd, files):
    os.chdir(cwd)
    _become(
        environment, {1 + i: os.open(f, os.O_WRONLY | os.O_APPEND) for i, f in enumerate(files)}
    )
    with mock.patch("subprocess.Popen", _start):
        sys.exit(main(arguments))


def _become(environment, descriptors):
    os.environ.clear()
    os.environ.update(environment)
    for standard, descriptor in descriptors.items():
        os.dup2(descriptor, standard)
    # New objects, as another thread may have held the old ones' locks at the fork.
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)


def _start(command, **options):
    is_worker = "pass_fds" in options
    return _Script(command[1:], **options) if is_worker else _Popen(command, **options)


class _Script:
    """As much of `Popen` as the launcher uses."""

    def __init__(self, argv, env, stdin, stderr, pass_fds, process_group):
        assert stdin == subprocess.DEVNULL
        logs, theirs = os.pipe()
        self.pid, self.returncode = os.fork(), None
        with contextlib.suppress(ProcessLookupError):  # on both sides, so that neither is early
            os.setpgid(self.pid, process_group)
        if not self.pid:
            os._exit(_run_script(argv, env, theirs if stderr else 2, *pass_fds))
        os.close(theirs)
        self.stderr = os.fdopen(logs, "rb")

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout):
        wait_until(lambda: self.poll() is not None, timeout)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run_script(argv, environment, logs, kept):
    """Returns its exit code."""
    try:
        subprocess.Popen, sys.argv = _Popen, argv
        _become(environment, {2: logs})
        os.closerange(3, kept), os.closerange(kept + 1, 1024)
        logging.getLogger("looseknit").handlers.clear()  # the launcher's
        if argv[0] == "-m":
            sys.argv = argv[1:]
            runpy.run_module(argv[1], run_name="__main__")
        else:
            sys.path.insert(0, str(Path(argv[0]).resolve().parent))  # as Python does
            runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0
