"""This machine's worker processes: started, watched, and never left behind."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from looseknit.cluster.reports import LAUNCHER_VARIABLE, Briefing
from looseknit.launching.guard import Guard

_LONGEST_LINE = 1 << 16
_ENDING_SECONDS = 5.0


@dataclass
class Process:
    rank: int
    life: int
    popen: "subprocess.Popen[bytes]"
    reports: IO[bytes]
    said: dict[str, Any] = field(default_factory=dict)
    """Its reports so far, the later over the earlier."""
    address: str = ""
    """In its last job."""
    frozen_at: float | None = None
    _unread: bytes = b""

    @property
    def code(self) -> int | None:
        return self.popen.returncode

    @property
    def cause(self) -> str:
        assert self.code is not None
        if self.code < 0:
            return f"ended on a signal ({signal.strsignal(-self.code)})"
        return f"exited with code {self.code}"

    def frozen_for(self) -> float:
        return 0.0 if self.frozen_at is None else time.monotonic() - self.frozen_at

    def send(self, number: int) -> None:
        """Each worker leads a process group, which holds its loader processes too."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, number)

    def look(self) -> list[dict[str, Any]]:
        """Returns its new reports."""
        if self.popen.poll() is None:
            with contextlib.suppress(ChildProcessError):
                flags = os.WSTOPPED | os.WCONTINUED | os.WNOHANG
                if change := os.waitid(os.P_PID, self.popen.pid, flags):
                    self.frozen_at = time.monotonic() if change.si_code == os.CLD_STOPPED else None
        *lines, self._unread = (self._unread + (self.reports.read() or b"")).split(b"\n")
        reports = [json.loads(line) for line in lines]
        for report in reports:
            self.address = report.get("address", self.address)
            self.said = report if "began" in report else self.said | report
        return reports


class Crew:
    def __init__(self, command: Sequence[str], prefix_logs: bool) -> None:
        self.running: list[Process] = []
        self._command, self._prefix_logs = command, prefix_logs
        self._pumps: list[threading.Thread] = []
        self._guard = Guard()
        self._closing = contextlib.ExitStack()

    @functools.cached_property
    def folder(self) -> str:
        """Where the workers of each replica meet."""
        return self._closing.enter_context(tempfile.TemporaryDirectory(prefix="looseknit-"))

    def start(self, rank: int, environment: Mapping[str, str], briefing: Briefing) -> None:
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        briefed = {LAUNCHER_VARIABLE: json.dumps(briefing._replace(pipe=theirs))}
        popen = subprocess.Popen(
            self._command,
            env={**environment, **briefed},
            stdin=subprocess.DEVNULL,  # in a group of its own, reading the terminal would stop it
            stderr=subprocess.PIPE if self._prefix_logs else None,
            pass_fds=[theirs],
            process_group=0,
        )
        self._guard.watch(popen.pid)
        os.close(theirs)
        self.running.append(Process(rank, briefing.life, popen, os.fdopen(ours, "rb", 0)))
        if popen.stderr:
            pump = threading.Thread(target=_prefix, args=(popen.stderr, rank), daemon=True)
            self._pumps = [*filter(threading.Thread.is_alive, self._pumps), pump]
            pump.start()

    def bury(self, process: Process) -> None:
        process.send(signal.SIGKILL)
        self._guard.forget(process.popen.pid)
        process.reports.close()
        self.running.remove(process)

    def kill(self, processes: Sequence[Process]) -> None:
        for process in processes:
            process.send(signal.SIGKILL)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(_ENDING_SECONDS)
            self.bury(process)

    def close(self) -> None:
        self.kill(list(self.running))
        self._closing.close()
        deadline = time.monotonic() + _ENDING_SECONDS
        for pump in self._pumps:
            pump.join(max(deadline - time.monotonic(), 0))
        self._guard.close()


def _prefix(logs: IO[bytes], rank: int) -> None:
    """Whole lines only, so that workers' do not mingle. A progress bar's end in a return."""
    pending = b""
    with logs:
        while True:
            chunk = os.read(logs.fileno(), _LONGEST_LINE)
            lines = (pending + chunk).splitlines(keepends=True)
            unfinished = lines and not lines[-1].endswith((b"\n", b"\r"))
            pending = lines.pop() if unfinished else b""
            if pending and (not chunk or len(pending) > _LONGEST_LINE):
                lines, pending = [*lines, pending + b"\n"], b""
            with contextlib.suppress(OSError):  # a closed terminal must not block the worker
                sys.stderr.buffer.write(b"".join(b"[%d] %s" % (rank, line) for line in lines))
                sys.stderr.buffer.flush()
            if not chunk:
                return
