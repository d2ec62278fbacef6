"""Replicas of several workers, against one plain process on the whole batch."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file
from support.replicas import run_replicas
from torch import nn

import looseknit
from looseknit.strategies import OSGP, DiLoCo, Local

WHOLE_BATCH, EPOCHS = 12, 2
LAYOUTS = ["sharded", "own DDP", "plain"]


def parts(layout=None, adam=False):
    """No layer divides evenly by two, and the last leaves one shard empty."""
    torch.manual_seed(0)
    module = model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 7), nn.Linear(7, 1))
    model[2].bias.requires_grad_(False)
    x = torch.randn(3 * WHOLE_BATCH, 4)
    if layout == "sharded":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[0], mesh=looseknit.replica_mesh())
        fully_shard(model, mesh=looseknit.replica_mesh())
    if layout == "own DDP":
        module = nn.parallel.DistributedDataParallel(model, device_mesh=looseknit.replica_mesh())
    kind = torch.optim.AdamW if adam else lambda p, rate: torch.optim.SGD(p, rate, momentum=0.5)
    return module, model, kind(model.parameters(), 0.05), x


def loss_of(module, x):
    return (module(x)[:, 0] - x[:, 0] + x[:, 1]).square().mean()


def step(module, optimizer, x, clip):
    optimizer.zero_grad()
    loss_of(module, x).backward()
    if clip:
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
    optimizer.step()


def whole(model):
    state = model.state_dict().items()
    return {name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in state}


def on_one_process(epochs=EPOCHS, adam=False):
    _, model, optimizer, x = parts(adam=adam)
    for batch in x.split(WHOLE_BATCH) * epochs:
        step(model, optimizer, batch, clip=adam)
    return whole(model), loss_of(model, x).item()


def train(layout, strategy, adam=False, epochs=EPOCHS, noise=0.0, balance=False, **options):
    module, model, optimizer, x = parts(layout, adam)
    torch.manual_seed(looseknit.worker().rank)
    with looseknit.distribute(module, optimizer, strategy, **options) as job:
        size, loss = WHOLE_BATCH // looseknit.worker().world_size, None
        loader = job.loader(x, size, shuffle=False, balance=balance)
        for _ in job.epochs(epochs):
            for batch in loader:
                step(job.model, optimizer, batch + noise * torch.randn(4), clip=adam)
            with torch.no_grad():
                model(x)  # FSDP2 now holds gathered weights, which are not the mean
                with job.averaged():
                    loss = job.mean(sum(loss_of(model, batch) for batch in loader) / len(loader))
    return whole(model), loss and float(loss)


def each_case(rank, folder):
    found = {}
    for layout in LAYOUTS:
        found[layout, "allreduce"] = train(layout, "allreduce", adam=True, run=folder / layout)
        found[layout, "sgp"] = train(layout, "sgp")
    found["plain", "local"] = train("plain", Local(sync_every=1))
    found["plain", "gossip"] = train("plain", "gossip", adam=True, epochs=10, balance=True)
    found["sharded", "adpsgd"] = train("sharded", "adpsgd", adam=True, epochs=10)
    for layout, strategy in {"plain": OSGP(), "sharded": DiLoCo(sync_every=2)}.items():
        options = {"adam": True, "noise": 0.1, "run": folder / strategy.name}
        train(layout, strategy, epochs=1, **options)
        found[layout, strategy.name] = train(layout, strategy, **options)
        found[layout, strategy.name, "unbroken"] = train(layout, strategy, adam=True, noise=0.1)
    return found


def test_two_replicas_of_two_uneven_shards_or_copies(tmp_path):
    results = run_replicas(2, 2, each_case, tmp_path)
    exact = {"allreduce": on_one_process(adam=True), "sgp": on_one_process()}
    exact["local"] = exact["sgp"]
    for case, (weights, loss) in results[0].items():
        for theirs, _ in (result[case] for result in results[1:]):
            torch.testing.assert_close(theirs, weights, rtol=0, atol=0, msg=f"{case} differs")
        if case[1] in exact:
            torch.testing.assert_close((weights, loss), exact[case[1]], rtol=1e-4, atol=1e-5)
        elif case[1] in ("gossip", "adpsgd"):
            assert loss < on_one_process(epochs=0)[1] / 5, case
        else:
            unbroken, _ = results[0][*case[:2], "unbroken"]
            torch.testing.assert_close(weights, unbroken, rtol=0, atol=0, msg=f"{case} differs")
    for layout in LAYOUTS:
        stored = load_file(tmp_path / layout / "model.safetensors")
        torch.testing.assert_close(stored, results[0][layout, "allreduce"][0], rtol=0, atol=0)


def go_on(rank, layout, epochs, folder):
    module, model, optimizer, x = parts(layout, adam=True)
    with (
        contextlib.suppress(InterruptedError),
        looseknit.distribute(module, optimizer, "allreduce", run=folder) as job,
    ):
        loader = job.loader(x, WHOLE_BATCH // job.world_size, shuffle=False)
        for epoch in job.epochs(5):
            if epoch == epochs:
                weights = whole(model)
                job.sum(0)
                raise InterruptedError
            for batch in loader:
                step(job.model, optimizer, batch, clip=True)
    return weights


def test_a_checkpoint_resumes_at_any_size_of_replica(tmp_path):
    stages = [(1, 2, "sharded"), (1, 3, "sharded"), (2, 1, "plain"), (1, 2, "sharded")]
    for epochs, (replicas, size, layout) in enumerate(stages, start=1):
        weights, *_ = run_replicas(replicas, size, go_on, layout, epochs, tmp_path)
        expected, _ = on_one_process(epochs, adam=True)
        torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-5)


def by_steps(rank):
    """With a leading replica that validates alone, a layer that is unfrozen, and odd data."""
    found = []
    for layout in ("sharded", "plain"):
        module, model, optimizer, x = parts(layout, adam=True)
        with looseknit.distribute(module, optimizer) as job:
            loader, seen, numbers = job.loader(x[:9], 1), [], []
            batches = (batch for _ in range(1000) for batch in loader)
            for number in job.steps(30):
                model[2].bias.requires_grad_(number >= 10)
                step(job.model, optimizer, next(batches), clip=False)
                numbers.append(number)
                if number % 20 == 0 and job.replica_leads:
                    with job.averaged(), torch.no_grad():
                        seen.append(job.sum(sum(len(model(x)) for x in job.loader(x[:8], 2))))
        found.append((numbers, seen, whole(model)))
    return found


def test_a_replica_takes_its_steps_as_one():
    for first, second, third, fourth in zip(*run_replicas(2, 2, by_steps), strict=True):
        assert (first[0], third[0]) == (second[0], fourth[0])
        assert [worker[1] for worker in (first, second, third, fourth)] == [[8, 8]] * 2 + [[]] * 2
        torch.testing.assert_close(first[2], fourth[2], rtol=0, atol=0)
        assert not first[2]["2.bias"].equal(parts()[1][2].bias)


def mistakes(rank):
    from torch.distributed.fsdp import fully_shard

    def refusal(module, body=lambda job, optimizer: None):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        with (
            pytest.raises(looseknit.UsageError) as error,
            looseknit.distribute(module, optimizer) as job,
        ):
            body(job, optimizer)
        return str(error.value)

    _, half, _, x = parts()
    fully_shard(half[0], mesh=looseknit.replica_mesh())
    plain = parts()[1]
    return [
        refusal(half),
        refusal(plain, lambda _, optimizer: step(plain, optimizer, x, clip=False)),
        refusal(plain, lambda job, _: job.replica_leads if rank else job.mean(1)),
    ]


def test_what_would_not_train_as_one_model_is_refused():
    for messages in run_replicas(1, 2, mistakes):
        words = ["fully_shard on the whole model", "Call job.model(x)", "must make the same calls"]
        assert all(word in message for word, message in zip(words, messages, strict=True))
