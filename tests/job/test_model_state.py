"""What a model holds beside its trained weights: averaged where that has a meaning, and kept."""

import io

import pytest
import torch
from safetensors.torch import load_file
from support.virtual import run_virtual, sleep
from support.workers import run_workers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset

import looseknit
from looseknit import UsageError
from looseknit.job.buffer_means import is_direction
from looseknit.replica.packing import unpack

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant", "ignore:`torch.jit")


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.notes = nn.Parameter(torch.zeros(2)), []
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.base = nn.Parameter(torch.ones(2), requires_grad=False)
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("phase", torch.zeros(2, dtype=torch.complex64))
        self.register_buffer("direction", torch.tensor([0.6, 0.8]))
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("late", None)
        self.register_buffer("edges", torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6)))

    def forward(self, x):
        return x

    def get_extra_state(self):
        return bytes(self.notes), torch.half

    def set_extra_state(self, state):
        self.notes = list(state[0]) if state[1] is torch.half else None

    def change(self, rank):
        self.teacher.data += rank + 1
        self.mean += rank + 1
        self.phase += 1j * (rank + 1)
        self.direction *= (-1) ** rank
        self.seen = torch.cat([self.seen, torch.full([rank + 1], 7.0 + rank)])
        self.late = torch.tensor([rank + 3.0])
        self.edges = self.edges + torch.sparse_coo_tensor([[5], [rank]], [2.0], self.edges.shape)
        self.notes = [*self.notes, rank]

    def plain(self):
        tensors = {n: t for n, t in self.state_dict().items() if torch.is_tensor(t)}
        return {
            n: (t.coalesce().indices() if t.is_sparse else t).tolist() for n, t in tensors.items()
        }


def change(rank, run=None, epochs=1):
    model = Holder()
    optimizer = torch.optim.SGD([model.weight], 0.1)
    with looseknit.distribute(model, optimizer, run=run) as job:
        for _ in job.epochs(epochs):
            model.change(rank)
            optimizer.step()
            own = model.plain()
            with job.averaged():
                lent = model.plain()
            assert model.plain() == own
    assert model.plain() == lent
    return lent, model.notes


def test_each_kind_ends_as_the_mean_or_as_the_leaders():
    (one, notes), (other, other_notes) = run_virtual(2, change)
    means = dict(teacher=[1.5, 1.5], mean=[1.5, 1.5], phase=[1.5j, 1.5j], late=[3.5])
    leaders = dict(direction=pytest.approx([0.6, 0.8]), seen=[7], edges=[[0, 5], [0, 0]])
    assert one == other == means | leaders | dict(weight=[0, 0], base=[1, 1])
    assert (notes, other_notes) == ([0], [1])


def test_a_resume_has_them_all_and_each_worker_its_own_extra_state(tmp_path):
    run_virtual(2, change, tmp_path)
    (state, notes), (_, other_notes) = run_virtual(2, change, tmp_path, 2)
    assert (state["teacher"], state["seen"], state["phase"]) == ([3, 3], [7, 7], [3j, 3j])
    assert (notes, other_notes) == ([0, 0], [1, 1])
    saved = load_file(tmp_path / "model.safetensors")
    assert saved["edges.values"].tolist() == [1, 4]
    (shard, *_) = sorted(tmp_path.glob("checkpoints/*/worker0*"))
    saved = unpack(io.BytesIO(shard.read_bytes()))
    assert {"teacher", "base"} & {*saved["buffers"], *saved["parameters"]} == {"teacher"}
    assert (saved["names"]["teacher"], saved["names"]["base"]) == ("teacher", None)


def update_from_the_mean(rank):
    model = Holder()
    model.norm = torch.jit.script(nn.BatchNorm1d(2))
    with looseknit.distribute(model, torch.optim.SGD([model.weight], 0.1)) as job:
        for _ in range(5):
            with job.averaged([torch.ones(3, 2)] if not model.teacher[0] % 2 else None):
                model.teacher.data += 1
        model.norm.running_mean.fill_(rank)
    return model.teacher.tolist(), model.norm.running_mean.tolist()


def test_a_frozen_copy_keeps_what_it_took_from_the_mean_and_scripted_buffers_are_averaged():
    assert run_virtual(2, update_from_the_mean) == [([5, 5], [0.5, 0.5])] * 2


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (torch.tensor([0.6, -0.8]), True),
        (nn.functional.normalize(torch.arange(60.0).view(5, 12), dim=0), True),
        (nn.functional.normalize(torch.arange(60.0).view(2, 5, 6), dim=2).bfloat16(), True),
        (torch.ones(4, 1), False),
        (torch.ones(()), False),
    ],
)
def test_directions_are_told_from_statistics(tensor, expected):
    assert is_direction(tensor) == expected


def test_a_compiled_models_file_has_the_plain_models_names(tmp_path):
    plain = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model = torch.compile(nn.Sequential(plain[0], torch.compile(plain[1])))
    with looseknit.distribute(model, torch.optim.SGD(model.parameters()), run=tmp_path):
        pass
    assert load_file(tmp_path / "model.safetensors").keys() == plain.state_dict().keys()


class Reader:
    def __init__(self, start):
        self.row = start

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


def draw(rank, run, steps):
    torch.manual_seed(rank)
    model, reader, drawn = nn.Linear(1, 1), Reader(1000 * rank), []
    optimizer = torch.optim.SGD(model.parameters())
    with looseknit.distribute(model, optimizer, run=run, state={"reader": reader}) as job:
        split = torch.rand(()).item()
        for _ in range(job.step, steps):
            reader.row += 1
            drawn.append((reader.row, torch.rand(()).item()))
            optimizer.step()
    return split, drawn


def test_each_worker_resumes_its_own_reader_and_draws_as_if_unbroken(tmp_path):
    first, second = (run_workers(2, draw, tmp_path / "broken", steps) for steps in (4, 9))
    whole = run_workers(2, draw, tmp_path / "whole", 9)
    assert [(a[0], a[1] + b[1]) for a, b in zip(first, second, strict=True)] == whole
    assert [split for split, _ in second] == [split for split, _ in first]
    *_, (_, newcomers) = run_workers(3, draw, tmp_path / "broken", 12)
    *_, (_, from_its_seed) = run_workers(3, draw, None, 3)
    assert not {x for _, x in newcomers} & {x for _, x in from_its_seed}


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(torch.tensor(self.values, dtype=torch.float32))


def stream(rank, shares_itself):
    model = nn.Linear(1, 1)
    values = range(rank, 80, 2) if shares_itself else range(80)
    with looseknit.distribute(model, torch.optim.SGD(model.parameters())) as job:
        sleep(rank)
        sample = job.loader(Stream([[-1, -1]]), 1)
        if job.is_leader and not shares_itself:
            next(iter(sample))
        try:
            return torch.cat(list(job.loader(Stream([[x, x % 2] for x in values]), 4))).tolist()
        except UsageError as error:
            return str(error)


def test_a_stream_that_shares_itself_out_is_refused():
    assert all("streams begin with different" in said for said in run_virtual(2, stream, True))
    assert sum(map(len, run_virtual(2, stream, False))) == 80


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.block = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4)

    def forward(self, ids):
        return checkpoint(self.block, self.table(ids), use_reentrant=True).square().mean()


def recompute(rank):
    torch.manual_seed(0)
    model, batches = Recomputed(), torch.randint(9, (4, 2, 6))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, "allreduce") as job:
        for ids in batches:
            optimizer.zero_grad()
            job.model(ids[rank]).backward()
            optimizer.step()
    return model.state_dict()


def test_allreduce_with_reentrant_checkpoints_and_sparse_gradients_is_one_process():
    torch.manual_seed(0)
    model, batches = Recomputed(), torch.randint(9, (4, 2, 6))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for ids in batches:
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()
    for found in run_workers(2, recompute):
        torch.testing.assert_close(found, model.state_dict())
