"""Workers in network namespaces, with no interface named."""

import contextlib
import ctypes
import io
import json
import math
import os
import shutil
import time
from pathlib import Path

import network_faults
import psutil
import pytest
import torch
from namespaces import slow_network
from support.sparse import command
from support.workers import run_workers

import looseknit

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("tc"), reason="needs root and iproute2"
)


def as_slurm_task(rank, hosts, function):
    with Path("/run/netns", hosts[rank]).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    os.environ["SLURM_PROCID"], os.environ["SLURM_NTASKS"] = str(rank), str(len(hosts))
    os.environ["SLURM_JOB_NODELIST"] = f"10.77.0.[1-{len(hosts)}]"
    return function()


def mix_an_adapter():
    torch.manual_seed(0)
    base = torch.nn.Linear(3000, 3000).requires_grad_(False)
    model = torch.nn.ModuleList([base, torch.nn.Linear(3000, 4, bias=False)])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with looseknit.distribute(model, optimizer) as job:
        model[1].weight.data.fill_(job.rank)
        deadline = time.monotonic() + 30
        while abs(model[1].weight.mean() - 0.5) > 0.01 and time.monotonic() < deadline:
            optimizer.step()
            time.sleep(0.05)
        sockets = [x for x in psutil.Process().net_connections() if x.status == "LISTEN"]
        assert {x.laddr.ip for x in sockets} == {f"10.77.0.{job.rank + 1}"}
        return model[1].weight.mean().item()


def test_hosts_under_slurm_mix_and_send_no_frozen_weights():
    with slow_network(2, mbit=100) as network:
        means = run_workers(2, as_slurm_task, network.hosts, mix_an_adapter)
        assert means == pytest.approx([0.5, 0.5], abs=0.01)
        assert network.bytes_sent() < 3000 * 3000 * 4 / 10


def examine():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command("doctor", "--json")
    return json.loads(printed.getvalue())


def test_doctor_finds_the_rate_of_a_slow_link():
    with slow_network(2, mbit=20) as network:
        findings = run_workers(2, as_slurm_task, network.hosts, examine)[1]
    assert [5 < link["mbit_s"] < 30 for link in findings["links"]] == [True, True]


def average_once():
    model = torch.nn.ParameterList([torch.zeros(100_000)])
    with looseknit.distribute(model, torch.optim.SGD(model.parameters()), "local") as job:
        model[0].data.fill_(job.rank)
    return model[0].unique().item()


def test_a_mean_that_takes_longer_than_the_timeout_loses_nobody():
    with slow_network(4, mbit=0.25) as network:  # 600 kB from each, so 15 seconds
        assert run_workers(4, as_slurm_task, network.hosts, average_once) == [1.5] * 4


def test_a_reset_a_cut_pair_and_a_cut_off_coordinator_leave_one_model():
    """One after another, with real sockets. `benchmarks/network_faults.py` times each."""

    @contextlib.contextmanager
    def all_three(network, workers):
        with contextlib.suppress(NotImplementedError), network_faults.reset(network, workers):
            time.sleep(1)
        with network_faults.cut_pair(network, workers):
            time.sleep(2)
        with network_faults.cut_first_host(network, workers):
            yield

    outcome = network_faults.play(all_three, seconds=5, timeout=3, tail=10)
    assert (outcome.finishers, outcome.models) == (4, 1), outcome.logs
    assert outcome.mixing_after < math.inf
    assert "Worker 0 has joined." in outcome.logs
