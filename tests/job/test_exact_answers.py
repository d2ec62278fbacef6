"""Real workers against plain PyTorch and against matrices."""

import pytest
import torch
from support.workers import STRATEGIES, run_workers
from torch import nn
from torch.utils.data import TensorDataset

import looseknit
from looseknit.strategies import DPSGD, OSGP, SGP, AllReduce, DiLoCo, Local
from looseknit.strategies.topologies import TOPOLOGIES

RATE, STEPS, LENGTH = 0.1, 9, 6


def target(rank):
    return torch.randn(LENGTH, generator=torch.Generator().manual_seed(rank))


def descend(rank, strategy, steps_by_rank=None, device="cpu"):
    """Each worker minimises its own sum(cosh(z - target)), in three epochs of three steps."""
    model = nn.ParameterList([torch.zeros(LENGTH)]).to(device)
    optimizer, path = torch.optim.SGD(model.parameters(), RATE), []
    with looseknit.distribute(model, optimizer, strategy) as job:
        for _ in job.epochs(3):
            for _ in range(3):
                if job.step < (steps_by_rank[rank] if steps_by_rank else STEPS):
                    optimizer.zero_grad()
                    (model[0] - target(rank).to(device)).cosh().sum().backward()
                    optimizer.step()
                    path.append(model[0].detach().cpu().clone())
            if not steps_by_rank:
                with job.averaged():  # which must change nothing
                    pass
    return path, model[0].detach().cpu()


def by_matrices(size, matrix_at, tau=0, steps_by_rank=None):
    """Every worker's z after each step, and the mean at the end."""
    targets = torch.stack([target(rank) for rank in range(size)])
    state = torch.cat([torch.zeros(size, LENGTH), torch.ones(size, 1)], dim=1)  # x beside w
    in_flight, path = [], []
    for step in range(STEPS):
        active = step < torch.tensor(steps_by_rank or [STEPS] * size)[:, None]
        state[:, :-1] -= RATE * active * (state[:, :-1] / state[:, -1:] - targets).sinh()
        kept = matrix_at(step).diag().diag()
        in_flight.append((matrix_at(step) - kept) @ state)
        state = kept @ state + (in_flight.pop(0) if len(in_flight) > tau else 0)
        path.append(state[:, :-1] / state[:, -1:])
    return torch.stack(path, dim=1), sum(in_flight, state)[:, :-1].mean(0)


def column_stochastic(graph):
    matrix = torch.eye(len(graph))
    for sender, receivers in enumerate(graph):
        matrix[list(receivers), sender] = 1
    return matrix / matrix.sum(0)


def assert_follows(results, paths, mean):
    for (path, final), expected in zip(results, paths, strict=True):
        torch.testing.assert_close(path, list(expected[: len(path)]))
        torch.testing.assert_close(final, mean)


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize("tau", [0, 2])
def test_sgp_and_osgp_equal_their_matrices_step_for_step(name, tau, device):
    options = {"topology": name, "peers": "0:1,2:2"}
    strategy = OSGP(tau=tau, **options) if tau else SGP(**options)

    def matrix_at(step):
        return column_stochastic(TOPOLOGIES[name].graph(5, step, peers=1 if step < 6 else 2))

    assert_follows(run_workers(5, descend, strategy, None, device), *by_matrices(5, matrix_at, tau))


def test_dpsgd_equals_its_matrix_step_for_step(device):
    ring = sum(torch.eye(4).roll(shift, 0) for shift in (-1, 0, 1)) / 3
    assert_follows(run_workers(4, descend, DPSGD(), None, device), *by_matrices(4, lambda _: ring))


@pytest.mark.parametrize("tau", [0, 1])
def test_a_worker_out_of_batches_mixes_on_with_no_gradient(tau):
    def matrix_at(step):
        return (torch.eye(4) + torch.eye(4).roll(2 ** (step % 2), 0)) / 2

    steps = [4, 9, 0, 7]
    results = run_workers(4, descend, OSGP(tau=tau), steps)
    assert_follows(results, *by_matrices(4, matrix_at, tau, steps))


def test_local_sgd_equals_its_matrices(device):
    def matrix_at(step):
        return torch.full((3, 3), 1 / 3) if step % 4 == 3 else torch.eye(3)

    results = run_workers(3, descend, Local(sync_every=4), None, device)
    assert_follows(results, *by_matrices(3, matrix_at))


@pytest.mark.parametrize("size", [1, 3])
def test_diloco_equals_an_outer_torch_optimizer(size, device):
    shared, targets = torch.zeros(LENGTH), torch.stack([target(rank) for rank in range(size)])
    outer = torch.optim.SGD([shared], lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(3):
        inner = shared.repeat(size, 1)
        for _ in range(3):
            inner -= RATE * (inner - targets).sinh()
        shared.grad = shared - inner.mean(0)
        outer.step()
    for _, final in run_workers(size, descend, DiLoCo(sync_every=3), None, device):
        torch.testing.assert_close(final, shared)


def regress(rank, strategy, batch_size, device="cpu"):
    torch.manual_seed(0)
    x = torch.randn(96, 24)
    data = TensorDataset(x.to(device), x[:, :2].sin().to(device))
    model = nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def train(network, batches):
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.mse_loss(network(inputs), targets).backward()
            optimizer.step()

    if strategy is None:
        train(model, list(torch.utils.data.DataLoader(data, batch_size)) * 3)
    else:
        with looseknit.distribute(model, optimizer, strategy) as job:
            for _ in job.epochs(3):
                train(job.model, job.loader(data, batch_size, shuffle=False))
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


@pytest.mark.parametrize(
    ("strategy", "tolerance"),
    [
        (AllReduce(), 1e-6),
        (AllReduce(compression="fp16"), 1e-3),
        (AllReduce(compression="powersgd", powersgd_rank=4), 2e-2),
    ],
)
def test_allreduce_equals_one_process_on_the_whole_batch(strategy, tolerance, device):
    alone = regress(0, None, 24)
    for weights in run_workers(3, regress, strategy, 8, device):
        assert tolerance / 1000 <= (weights - alone).abs().max() + 1e-9 < tolerance


@pytest.mark.parametrize("strategy", sorted(set(STRATEGIES) - {"diloco"}))
def test_one_worker_is_plain_pytorch(strategy):
    assert torch.equal(regress(0, strategy, 8), regress(0, None, 8))


def climb(rank, strategy):
    model = nn.ParameterList([torch.zeros(200_000)])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with looseknit.distribute(model, optimizer, strategy):
        for _ in range(20 + 10 * rank):
            model[0].grad = torch.linspace(-1, 1, 200_000) * (rank + 1)
            optimizer.step()
    return model[0].detach()


@pytest.mark.parametrize("strategy", ["gossip", "adpsgd", "sgp", "osgp", "dpsgd", "local"])
def test_the_final_model_holds_every_workers_every_step(strategy):
    total = sum((20 + 10 * rank) * (rank + 1) for rank in range(4))
    for weights in run_workers(4, climb, strategy):
        expected = torch.linspace(1, -1, 200_000) * total / 4
        torch.testing.assert_close(weights, expected, atol=1e-3, rtol=0)


def average(rank, device):
    value = torch.arange(6.0, device=device).view(2, 3) * rank
    full = looseknit.push_sum(value)
    return full.cpu(), looseknit.push_sum(torch.tensor(rank), rounds=1, topology="ring")


@pytest.mark.parametrize("size", [1, 3, 4])
def test_push_sum_averages_plain_tensors(size, device):
    for rank, (full, one_round) in enumerate(run_workers(size, average, device)):
        torch.testing.assert_close(full, torch.arange(6.0).view(2, 3) * (size - 1) / 2)
        assert one_round == (rank + (rank - 1) % size) / 2
