"""A server with fewer descriptors than connections."""

import errno
import os
import resource
import socket
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from support.federation import TASK
from support.workers import context, free_port, wait_until

from looseknit.cli import main
from looseknit.errors import UsageError
from looseknit.federated import create_token
from looseknit.federated.serving import bounded_listener
from looseknit.federated.serving.tokens import Tokens


def serve_with_few_descriptors(run, port, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (40, 100))
    bounded_listener.GRACE_SECONDS = 0.5
    main(["fed", "serve", TASK, "--out", str(run), f"--port={port}", "--device=cpu", "--no-secure"])


def test_idle_connections_neither_end_the_server_nor_keep_a_client_out(tmp_path):
    run, port, log = tmp_path / "run", free_port(), tmp_path / "log"
    headers = {"Authorization": f"Bearer {create_token(run, 'a')}"}
    log.touch()
    server = context.Process(target=serve_with_few_descriptors, args=(run, port, log))

    def status():
        try:
            return client.get(f"http://127.0.0.1:{port}/status").json()
        except httpx.TransportError:
            return None

    with ExitStack() as stack:
        server.start()
        stack.callback(server.join)
        stack.callback(server.kill)
        client = stack.enter_context(httpx.Client(headers=headers, trust_env=False))
        wait_until(lambda: "Listening" in log.read_text())
        for _ in range(200):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        wait_until(lambda: (said := status()) and said["state"] == "waiting")
        assert server.is_alive()
    assert log.read_text().count("All 18 connections are in use") == 1
    assert "Traceback" not in log.read_text()


def test_more_clients_than_there_is_room_for_are_refused():
    with bounded_listener.BoundedListener(
        socket.AF_INET, socket.SOCK_STREAM, 0, room=18
    ) as listener:
        listener.require_room(9)
        with pytest.raises(UsageError, match="ulimit"):
            listener.require_room(10)


def test_a_lack_of_descriptors_revokes_no_token(tmp_path, monkeypatch):
    token, tokens = create_token(tmp_path, "a"), Tokens(tmp_path)
    assert tokens.clients() == ["a"]

    def run_out(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(Path, "read_bytes", run_out)
    assert tokens.clients() == ["a"]
    with pytest.raises(OSError, match="Too many"):
        tokens.holder(token)
