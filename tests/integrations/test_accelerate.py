import torch
import torch.distributed as dist
from support.workers import run_workers

from looseknit.integrations.accelerate import Accelerator


def train(rank):
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    with accelerator.distribute(prepared, optimizer):
        accelerator.backward(prepared(torch.tensor([-1.0 - rank])).sum())
        optimizer.step()
    return (
        model.weight.item(),
        prepared is model,
        accelerator.is_main_process,
        dist.is_initialized(),
    )


def test_it_opens_no_group_wraps_nothing_and_has_one_main_process():
    assert run_workers(2, train) == [(1.5, True, True, False), (1.5, True, False, False)]
