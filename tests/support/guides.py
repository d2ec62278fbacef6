"""Follows a page of the manual as its reader does, in an empty folder.

- A block whose first comment is a file's name, as in `# train.py`, is saved under that name.
- Each line of an `sh` block is run as it is written, but with free ports. Installing is left out.
- Each line of a `text` block must have been printed by the end, though with any numbers.
"""

import contextlib
import io
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

from support.commands import ROOT
from support.forked import Command
from support.sparse import command
from support.workers import free_port, wait_until

_INSTALLS = ("pip install", "sudo apt install", "python3 -m venv", "source .venv")
_PORTS = re.compile(r"\b(29500|4443|8470)\b")
_FILE_NAME = re.compile(r"(?:#!.*\n)?# (\w+\.\w+)\n")
_NUMBER = re.compile(r"\d+([.,]\d+)*(e[+-]\d+)?%?|(?<= )-(?= )")  # or a dash for one to come


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def files_of(name):
    named = ((_FILE_NAME.match(code), code) for _, code in blocks(ROOT / "docs" / name))
    return {found[1]: code for found, code in named if found}


def _without_numbers(text):
    return " ".join(_NUMBER.sub("0", text).split())


class Reader(contextlib.ExitStack):
    """The test does what the page says between its blocks, such as to wait or to press Ctrl-C."""

    def __init__(self, name, folder, shell=None):
        """`shell` runs every line elsewhere than in this process, and returns what it printed."""
        super().__init__()
        self._folder, self._shell, self._port = folder, shell, str(free_port())
        self._printed, self._terminals, self._shown = [], [], []
        self._lines = self._read(blocks(ROOT / "docs" / name))

    def __enter__(self):
        direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self.enter_context(mock.patch.dict(os.environ, direct, clear=True))
        self.enter_context(mock.patch("sys.path", [str(self._folder), *sys.path]))
        self.enter_context(contextlib.chdir(self._folder))
        self.callback(lambda: print(self.printed))  # which pytest shows if the test fails
        return self

    @property
    def printed(self):
        return "".join([*self._printed, *(each.stdout + each.stderr for each in self._terminals)])

    def follow(self, until):
        """Runs the lines before the next that has those words, and returns that one."""
        for line in self._lines:
            if until in line:
                return line
            self._run(line)
        raise AssertionError(f"the page has no further line with {until!r}")

    def run(self, words):
        """Runs the lines up to and with the next that has those words. Returns what it printed."""
        self._run(self.follow(words))
        return self._printed[-1]

    def repeat(self, words, until):
        """As `run`, but the last is run again until what it prints meets that condition."""
        line = self.follow(words)
        wait_until(lambda: self._run(line) or until(self._printed[-1]))

    def start(self, words, saying=""):
        """As `run`, but the last goes on in a terminal of its own."""
        program, *arguments = shlex.split(self.follow(words).removesuffix("&"), comments=True)
        assert program == "looseknit"
        self._terminals.append(terminal := self.enter_context(Command(*arguments)))
        self.callback(self._keep, terminal)
        wait_until(lambda: saying in terminal.stderr or not terminal.process.is_alive())
        return terminal

    def finish(self):
        for line in self._lines:
            self._run(line)
        printed = _without_numbers(self.printed)
        unseen = [line for line in self._shown if _without_numbers(line) not in printed]
        assert not unseen, f"the page shows lines that were not printed: {unseen}"

    def _keep(self, terminal):
        self._terminals.remove(terminal)
        self._printed.append(terminal.stdout + terminal.stderr)

    def _read(self, blocks):
        for language, code in blocks:
            if named := _FILE_NAME.match(code):
                (self._folder / named[1]).write_text(code)
            elif language == "text":
                self._shown += code.splitlines()
            else:
                assert language == "sh", f"a reader cannot run this:\n{code}"
                lines = _PORTS.sub(self._port, code).replace("\\\n", "").splitlines()
                yield from (x for x in lines if x and not x.startswith(("#", *_INSTALLS)))

    def _run(self, line):
        program, *arguments = shlex.split(line, comments=True)
        if self._shell:
            printed = self._shell(line)
        elif line == "kill -9 $!":
            printed = self._terminals[-1].send_signal(signal.SIGKILL) or ""
        elif line == "wait":
            printed = self._terminals[-1].ending() and ""
        elif program == "looseknit" and {"launch", "--workers"} & set(arguments):
            with Command(*arguments) as launcher:
                printed = (ending := launcher.ending()).stderr + ending.stdout
        elif program in ("looseknit", "python"):
            printed = _in_this_process(program, arguments)
        else:
            shell = dict(shell=True, text=True, stderr=subprocess.STDOUT, timeout=60)
            printed = subprocess.check_output(line, **shell)
        self._printed.append(printed)


def _in_this_process(program, arguments):
    """A new interpreter would take seconds to import torch."""
    with contextlib.ExitStack() as stack:
        output = printed = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if arguments[-2:-1] == [">"]:
            *arguments, _, file = arguments
            output = stack.enter_context(Path(file).open("w"))
        stack.enter_context(contextlib.redirect_stdout(output))
        stack.push(lambda failed, *_: failed and print(printed.getvalue(), file=sys.__stderr__))
        if program == "looseknit":
            command(*arguments)
        else:
            stack.enter_context(mock.patch("sys.argv", arguments))
            runpy.run_path(arguments[0], run_name="__main__")
    return printed.getvalue()
