"""Workers in network namespaces, with no interface named."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from namespaces import slow_network

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("tc"), reason="needs root and iproute2"
)

LORA = """
import json, time, torch, looseknit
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
    print(json.dumps(model[1].weight.mean().item()))
"""


def test_hosts_under_slurm_mix_and_send_no_frozen_weights():
    with slow_network(2, mbit=100) as network, contextlib.ExitStack() as stack:
        workers = []
        for rank in range(2):
            environment = os.environ | {
                "SLURM_PROCID": str(rank),
                "SLURM_NTASKS": "2",
                "SLURM_JOB_NODELIST": "10.77.0.[1-2]",
            }
            command = network.command(rank, [sys.executable, "-c", LORA])
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        means = [json.loads(worker.communicate(timeout=120)[0]) for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0]
        assert means == pytest.approx([0.5, 0.5], abs=0.01)
        assert network.bytes_sent() < 3000 * 3000 * 4 / 10
