import contextlib
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from namespaces import slow_network
from support.forked import looseknit
from support.sparse import command
from support.workers import free_port, run_workers

from looseknit.doctor import examination

between_hosts = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("tc"), reason="needs root and iproute2"
)


def examine(rank, older=None):
    if rank == older:
        examination.torch.__version__ = "2.1.0+cpu"
    return examination.examine(timeout=10, patience=60)


def on_hosts(network, *options, prefixes=((), ()), hosts=(0, 1)):
    """Each host's exit code, output and errors."""
    doctor = [sys.executable, "-m", "looseknit", "doctor", "--coordinator=10.77.0.1:29500"]
    with contextlib.ExitStack() as stack:
        launchers = []
        for host in hosts:
            line = network.command(host, [*prefixes[host], *doctor, "--hosts=2", *options])
            pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            launchers.append(stack.enter_context(subprocess.Popen(line, **pipes)))
            stack.callback(launchers[-1].kill)
        said = [launcher.communicate(timeout=120) for launcher in launchers]
        return [(one.returncode, *texts) for one, texts in zip(launchers, said, strict=True)]


def test_every_link_is_measured_and_versions_are_compared():
    findings, *others = run_workers(3, examine, 2)
    assert others == [findings] * 2
    pairs = [(link["from"], link["to"]) for link in findings["links"]]
    assert pairs == [(a, b) for a in range(3) for b in range(3) if a != b]
    (problem,) = findings["problems"]
    assert "on worker 0, 1; 2.1.0 on worker 2" in problem


@pytest.mark.parametrize("size", [7, 16, 33])
def test_a_large_job_tests_each_worker_with_one_other_at_a_time(size):
    rounds = [[w for pair in pairs for w in pair] for pairs in examination._rounds([*range(size)])]
    assert all(len(workers) == len(set(workers)) for workers in rounds)
    assert set().union(*rounds) == set(range(size))


def test_an_interface_that_is_not_there(monkeypatch, capsys):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth77")
    command("doctor", "--workers=2", code=2)
    assert "names the interface eth77" in capsys.readouterr().err


def test_a_port_that_another_program_has(capsys):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        command("doctor", f"--coordinator=127.0.0.1:{server.server_port}", "--hosts=2", code=2)
    assert "Another program listens" in capsys.readouterr().err


def test_a_program_that_has_the_port_and_says_nothing():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = [f"--coordinator=127.0.0.1:{silent.getsockname()[1]}", "--hosts=2"]
        assert "no other program" in looseknit("doctor", *options, "--patience=1", code=1).stderr


def test_a_host_that_never_comes():
    options = [f"--coordinator=localhost:{free_port()}", "--hosts=2", "--patience=1"]
    assert "Here localhost is loopback" in looseknit("doctor", *options, code=1).stderr


@between_hosts
def test_it_names_a_closed_port_and_a_wrong_interface():
    with slow_network(2) as network:
        ((code, _, errors),) = on_hosts(network, "--patience=1", hosts=[1])
        assert (code, "nothing listens on port 29500" in errors) == (1, True)
        wrong = [["env", "GLOO_SOCKET_IFNAME=lo"]] * 2
        for code, _, errors in on_hosts(network, "--timeout=3", prefixes=wrong):
            assert (code, "on the interface lo" in errors) == (1, True), errors
