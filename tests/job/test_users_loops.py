"""Everything that real loops do, under every strategy."""

import time

import pytest
import torch
from support.cases import usually
from support.workers import STRATEGIES, outcomes, run_workers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import looseknit
from looseknit import UsageError
from looseknit.strategies import AllReduce, DiLoCo

each_strategy = pytest.mark.parametrize(
    "strategy", [DiLoCo(sync_every=10) if name == "diloco" else name for name in STRATEGIES]
)


class Awkward(nn.Module):
    """Frozen, tied and unused parameters, two dtypes, batch norm and an integer buffer."""

    def __init__(self, rank):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(8, 16).requires_grad_(False)
        torch.manual_seed(rank)
        self.first, self.tied, self.unused = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(2, 2)
        self.tied.weight = self.first.weight
        self.norm, self.head = nn.BatchNorm1d(16), nn.Linear(16, 2)
        self.gain = nn.Parameter(torch.ones(16, dtype=torch.bfloat16))
        self.register_buffer("seen", torch.tensor(2**60 + 1 + rank))

    def forward(self, x):
        return self.head(self.tied(self.norm(self.first(self.frozen(x))).relu()) * self.gain)


def batch(device, size=32):
    x = torch.randn(size, 8, device=device)
    return x, (x[:, 0] > 0).long()


def train(rank, strategy, device, steps_by_rank=(40, 40, 40), backend=None):
    model = Awkward(rank).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 45)
    scaler = torch.GradScaler(device, init_scale=4.0)
    with looseknit.distribute(model, optimizer, strategy) as job:
        network = torch.compile(job.model, backend=backend) if backend else job.model
        for step in range(steps_by_rank[rank]):
            optimizer.zero_grad()
            for _ in range(2):
                x, y = batch(device)
                with torch.autocast(device, torch.bfloat16):
                    loss = nn.functional.cross_entropy(network(x), y) / 2
                scaler.scale(loss * (torch.inf if (rank, step) == (1, 5) else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            if step % 15 == 14:
                with job.averaged():
                    job.mean(loss)
    assert model.tied.weight is model.first.weight
    x, y = batch(device, 1000)
    accuracy = (model.eval()(x).argmax(1) == y).float().mean().item()
    return {name: t.cpu() for name, t in model.state_dict().items()}, accuracy, job.step


def assert_one_good_model(results):
    for state, accuracy, _ in results:
        torch.testing.assert_close(state, results[0][0], atol=0, rtol=0)
        assert accuracy > 0.85
        assert state["gain"].dtype == torch.bfloat16
        assert state["seen"] == 2**60 + 1


@each_strategy
def test_an_awkward_model_in_an_awkward_loop(strategy, device):
    results = run_workers(3, train, strategy, device)
    assert_one_good_model(results)
    # DDP spreads the overflow, so there all skip the step.
    expected = [39, 39, 39] if strategy == "allreduce" else [40, 39, 40]
    assert [steps for *_, steps in results] == expected


@pytest.mark.parametrize("compression", ["fp16", "powersgd"])
def test_compressed_allreduce_recovers_from_an_overflow(compression, device):
    strategy = AllReduce(
        compression=compression, powersgd_rank=2 if compression != "fp16" else None
    )
    results = run_workers(3, train, strategy, device)
    assert_one_good_model(results)
    assert [steps for *_, steps in results] == [39] * 3


@pytest.mark.parametrize("strategy", usually(["gossip", "sgp", "allreduce"], "gossip", "allreduce"))
def test_a_compiled_model(strategy, device):
    assert_one_good_model(run_workers(2, train, strategy, device, (40, 40), "aot_eager"))


@each_strategy
def test_workers_with_different_numbers_of_batches(strategy):
    results = outcomes(3, train, strategy, "cpu", (44, 20, 35))
    if strategy == "allreduce":
        assert "as many batches on every worker" in str(results[1])
        assert all(isinstance(result, looseknit.LooseknitError) for result in results)
    else:
        assert_one_good_model(results)


def simple_steps(rank, counts, strategy="allreduce", wrapped=True, late=None):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, strategy) as job:
        if late == "add":
            optimizer.add_param_group({"params": nn.Linear(1, 1).parameters()})
        for _ in range(counts[rank]):
            (job.model if wrapped else model)(torch.ones(2) * rank).sum().backward()
            optimizer.step()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([(0, 3)], "as many batches"),
        ([(1, 3)], "as many batches"),
        ([(2, 2), "allreduce", False], "Call job.model"),
        ([(2, 2), "gossip", True, "add"], "newer than the job"),
        ([(2, 2), looseknit.strategies.SGP(peers="0:1,1:2")], "job.epochs"),
    ],
)
def test_what_cannot_work_is_said_and_does_not_hang(arguments, words):
    results = outcomes(2, simple_steps, *arguments, seconds=60)
    # Whichever worker sees the mistake first leaves, and the other may hear of that instead.
    assert any(isinstance(result, UsageError) and words in str(result) for result in results)
    assert all(isinstance(result, looseknit.LooseknitError) for result in results)


def with_a_temperature(rank):
    model, temperature = nn.Linear(1, 1), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], 1.0)
    with looseknit.distribute(model, optimizer):
        (-temperature * rank).backward()
        optimizer.step()
    return temperature.item()


def test_parameters_that_only_the_optimizer_has_are_mixed():
    assert run_workers(3, with_a_temperature) == pytest.approx([1, 1, 1])


def log_before_backward(rank, strategy):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, strategy, timeout=2) as job:
        time.sleep(3 * rank * (strategy == "sgp"))  # as for a compile, longer than the timeout
        for step in range(10):
            loss = job.model(torch.randn(2, 4)).square().mean()
            if step:
                job.mean(loss)
            loss.backward()
            optimizer.step()
    return job.step


@pytest.mark.parametrize("strategy", ["gossip", "adpsgd", "sgp"])
def test_a_late_start_and_a_mean_before_backward(strategy):
    assert run_workers(2, log_before_backward, strategy) == [10, 10]


def with_a_wrapper(rank):
    norm = nn.BatchNorm1d(1)
    model = nn.Sequential(checkpoint_wrapper(norm))
    with looseknit.distribute(model, torch.optim.SGD(model.parameters(), 0.1)):
        norm.running_mean.fill_(rank)
    return norm.running_mean.item()


def test_buffers_are_averaged_under_a_wrapper_that_renames_them():
    assert run_workers(2, with_a_wrapper) == [0.5, 0.5]
