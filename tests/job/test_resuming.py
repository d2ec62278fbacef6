"""Real workers are killed or stopped, and others go on from what they saved."""

import io
import itertools
import logging
import os
import random
import resource
import shutil
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.cases import usually
from support.workers import STRATEGIES, Team, outcomes, run_workers
from torch import nn
from torch.utils.data import IterableDataset

import looseknit
from looseknit import UsageError
from looseknit.job.recovery.snapshot import FORMAT_VERSION
from looseknit.replica.packing import load, unpack
from looseknit.runs import session
from looseknit.runs.checkpoints import KEPT, Checkpoints
from looseknit.strategies import OSGP, SGP, AllReduce, DiLoCo, Local

EXAMPLES, EPOCHS = 192, 4


class Noisy:
    def __len__(self):
        return EXAMPLES

    def __getitem__(self, index):
        x = torch.randn(12, generator=torch.Generator().manual_seed(index))
        return index, x + torch.randn(12) / 10, x[:2].sin()


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(EXAMPLES))


@dataclass(frozen=True)
class Script:
    """Draws from every generator, accumulates, scales, schedules and validates."""

    run: Path
    strategy: object = "gossip"
    fault: tuple = ()
    """The batch, the signal, and the ranks that get it."""
    own_disks: bool = False
    dataset: type = Noisy
    seconds: float = 600
    width: int = 24
    device: str = "cpu"

    def __call__(self, rank):
        torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)
        layers = [nn.Linear(12, self.width), nn.BatchNorm1d(self.width), nn.Dropout(0.2)]
        model = nn.Sequential(*layers, nn.Linear(self.width, 2)).to(self.device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7, 12], 0.5)
        scaler = torch.GradScaler(self.device, init_scale=4.0, growth_interval=5)
        with looseknit.distribute(
            model,
            optimizer,
            self.strategy,
            run=self.run / str(rank) if self.own_disks else self.run,
            state={"schedule": schedule, "scaler": scaler},
            checkpoint_seconds=self.seconds,
        ) as job:
            loader, seen = job.loader(self.dataset(), 4), []
            first = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
            for epoch in job.epochs(EPOCHS):
                torch.rand(1)
                for count, (indices, x, y) in enumerate(loader):
                    if self.fault and len(seen) == self.fault[0] and rank in self.fault[2]:
                        self.await_the_others_to_be_struck(rank)
                        time.sleep(0.3)  # for the checkpoint that is being written
                        os.kill(os.getpid(), self.fault[1])
                    seen.append((epoch, indices.tolist()))
                    x = x.to(self.device) * (1 + random.random() / 9 + np.random.rand() / 9)
                    loss = nn.functional.mse_loss(job.model(x), y.to(self.device))
                    scaler.scale(loss).backward()
                    if count % 2:
                        scaler.step(optimizer), scaler.update(), schedule.step()
                        optimizer.zero_grad()
                        time.sleep(0.15 if self.seconds < 1 else 0.02 * bool(self.fault))
                with job.averaged():
                    job.mean(loss)
        state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return dict(state=state, first=first, seen=seen, scale=scaler.get_scale(), step=job.step)

    def await_the_others_to_be_struck(self, rank):
        """One that lagged would see a death, and rightly save a checkpoint of fewer workers."""
        marks = {n: Path(f"{self.run}-{self.fault[0]}-struck{n}") for n in self.fault[2]}
        marks[rank].touch()
        deadline = time.monotonic() + 5
        while not all(map(Path.exists, marks.values())) and time.monotonic() < deadline:
            time.sleep(0.01)


def kill(size, script, batch):
    with Team(size) as team:
        for worker in team.start_all(replace(script, fault=(batch, signal.SIGKILL, range(size)))):
            worker.process.join(60)
            assert worker.process.exitcode == -signal.SIGKILL


def assert_identical(resumed, unbroken):
    for after, whole in zip(resumed, unbroken, strict=True):
        torch.testing.assert_close(after["state"], whole["state"], atol=0, rtol=0)
        assert (after["scale"], after["step"]) == (whole["scale"], whole["step"])
        assert 0 < len(after["seen"]) < len(whole["seen"])
        assert after["seen"] == whole["seen"][-len(after["seen"]) :]


REPEATABLE = {
    "one worker": "gossip",
    "allreduce": "allreduce",
    "powersgd": AllReduce(compression="powersgd", powersgd_rank=1),
    "sgp": SGP(peers="0:1,1:2"),
    "osgp": OSGP(tau=3, topology="bipartite-linear"),
    "dpsgd": "dpsgd",
    "local": Local(sync_every=5),
    "diloco": DiLoCo(sync_every=5),
}


@pytest.mark.parametrize(
    "name", usually(REPEATABLE, "one worker", "powersgd", "sgp", "osgp", "diloco")
)
def test_after_sigkill_in_mid_epoch_the_result_is_bit_identical(tmp_path, name):
    size, script = 1 if name == "one worker" else 3, Script(tmp_path / "a", REPEATABLE[name])
    kill(size, replace(script, seconds=0.001), batch=EXAMPLES // 4 // size * 2 - 3)
    resumed = run_workers(size, script)
    assert_identical(resumed, run_workers(size, replace(script, run=tmp_path / "b")))
    assert len(resumed[0]["seen"]) % (EXAMPLES // 4 // size), "it went on from mid-epoch"
    written = safetensors.torch.load_file(script.run / "model.safetensors")
    torch.testing.assert_close(written, dict(resumed[0]["state"]), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "stop", "dataset"),
    [
        ("one worker", signal.SIGINT, Stream),
        ("allreduce", signal.SIGTERM, Noisy),
        ("osgp", signal.SIGUSR1, Stream),
        ("diloco", signal.SIGTERM, Noisy),
    ],
)
def test_a_signal_to_one_worker_stops_all_and_no_step_is_lost(tmp_path, name, stop, dataset):
    size = 1 if name == "one worker" else 3
    script = Script(tmp_path / "a", REPEATABLE[name], dataset=dataset)
    stopped = outcomes(size, replace(script, fault=(21, stop, [size - 1])))
    assert [outcome.code for outcome in stopped] == [128 + stop] * size
    resumed, unbroken = (run_workers(size, s) for s in (script, replace(script, run=tmp_path)))
    assert_identical(resumed, unbroken)
    assert len(resumed[0]["seen"]) <= len(unbroken[0]["seen"]) - 22


@pytest.mark.parametrize(
    ("strategy", "size"),
    usually(
        [*zip(STRATEGIES, itertools.cycle([2, 4])), ("gossip", 4), ("osgp", 4)],
        ("gossip", 2),
        ("sgp", 4),
        ("diloco", 2),
        ("allreduce", 4),
    ),
)
def test_another_number_of_workers_goes_on_from_the_mean(tmp_path, strategy, size, device):
    script = Script(tmp_path, strategy, device=device)
    outcomes(3, replace(script, fault=(19, signal.SIGUSR1, [0])))
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    newest = max(name for name, _ in checkpoints.shards())
    saved = [_opened(checkpoints, *shard) for shard in checkpoints.shards() if shard[0] == newest]
    results = run_workers(size, script)

    weights = [nn.utils.parameters_to_vector(each["parameters"].values()) for each in saved]
    for result in results:
        torch.testing.assert_close(result["first"], torch.stack(weights).mean(0))
        torch.testing.assert_close(result["state"], results[0]["state"], atol=0, rtol=0)
    seen = [(e, index) for result in results for e, batch in result["seen"] for index in batch]
    done = min(max(each["position"]["done"] for each in saved), EXAMPLES - 4 * size)
    assert len(set(seen)) == len(seen) == (EPOCHS - newest.epoch) * EXAMPLES - done


def _opened(checkpoints, name, shard):
    with checkpoints.open(name, shard) as file:
        return load(unpack(file))


def test_hosts_with_no_shared_disk_may_swap_ranks_or_be_replaced(tmp_path):
    script = Script(tmp_path / "a", OSGP(), own_disks=True)
    kill(3, script, batch=37)
    disks = [script.run / str(rank) for rank in range(3)]
    assert [len(Checkpoints(disk / "checkpoints").shards()) for disk in disks] == [2, 2, 2]
    shutil.copytree(script.run, tmp_path / "c")
    (
        disks[0].rename(tmp_path / "held"),
        disks[1].rename(disks[0]),
        (tmp_path / "held").rename(disks[1]),
    )
    assert_identical(run_workers(3, script), run_workers(3, replace(script, run=tmp_path / "b")))
    assert len({(disk / "model.safetensors").read_bytes() for disk in disks}) == 1

    shutil.rmtree(tmp_path / "c" / "0")
    for result in run_workers(3, replace(script, run=tmp_path / "c")):
        assert result["seen"][0][0] == 2


def with_warnings(rank, script):

    warnings = []
    logging.getLogger("looseknit.job.recovery.resume").addFilter(
        lambda r: warnings.append(r.getMessage())
    )
    return script(rank) | {"warnings": warnings}


@pytest.mark.parametrize("strategy", ["gossip", "sgp"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, strategy):
    script = Script(tmp_path, strategy)
    kill(2, script, batch=55)
    (file,) = tmp_path.glob("checkpoints/*epoch0002*/worker1*")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    results = run_workers(2, with_warnings, script)
    assert [result["seen"][0][0] for result in results] == [1, 1]
    assert str(file) in results[0]["warnings"][0]


def test_when_every_checkpoint_is_damaged_nothing_starts_again_unasked(tmp_path):
    Script(tmp_path)(0)
    assert len(list(tmp_path.glob("checkpoints/*"))) == KEPT
    for file in tmp_path.glob("checkpoints/*/*"):
        file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(UsageError, match=r"Every checkpoint.*damaged"):
        Script(tmp_path)(0)


def test_another_models_checkpoint_is_refused(tmp_path):
    Script(tmp_path)(0)
    with pytest.raises(UsageError, match=r"0.weight: float32 \(24, 12\) in the checkpoint"):
        Script(tmp_path, width=8)(0)


def spoil(rank, run, how, victim):
    model, session.PAUSES = nn.Linear(100, 100), (0.01,)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, "sgp", run=run) as job:
        for epoch in job.epochs(8):
            job.mean(time.sleep(0.3 * (epoch == 2)) or 0)
            if (epoch, rank, how) == (2, victim, "full disk"):
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            if (epoch, rank, how) == (2, victim, "diverged"):
                model.bias.data[0] = torch.nan
            optimizer.step()


def first_epoch(rank, run):
    model = nn.Linear(100, 100)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, "sgp", run=run) as job:
        return next(job.epochs(9))


@pytest.mark.parametrize(("how", "victim"), [("full disk", 0), ("full disk", 1), ("diverged", 0)])
def test_the_last_good_checkpoint_is_never_displaced(tmp_path, how, victim):
    errors = outcomes(2, spoil, tmp_path, how, victim)
    assert (tmp_path / "model.safetensors").exists() == (victim == 1) == (errors == [None, None])
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    good = [_opened(checkpoints, *shard) for shard in checkpoints.shards() if shard[0].epoch == 2]
    assert [bool(each["parameters"]["bias"].isfinite().all()) for each in good] == [True, True]
    assert len(checkpoints.folders()) <= KEPT + 1
    assert run_workers(2, first_epoch, tmp_path) == [2 if how == "diverged" else 8] * 2


def by_epochs(rank, run, stop_in):
    """Validates first, peeks, trains from two loaders, and steps its scheduler before a wait."""
    model, rates = nn.Linear(1, 1), {}
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with looseknit.distribute(model, optimizer, run=run, state={"schedule": schedule}) as job:
        for epoch in job.epochs(4):
            with torch.no_grad():
                list(job.loader(range(40)))
            next(iter(job.loader(range(40))))
            for part in ("first", "second"):
                for _ in job.loader(range(12)):
                    if (epoch, part) == (1, stop_in):
                        os.kill(os.getpid(), signal.SIGUSR1)
                    rates[epoch] = optimizer.param_groups[0]["lr"]
                    optimizer.step()
                assert job.progress >= (epoch + 0.4) / 4 or job.world_size > 1
            schedule.step()
            job.mean(0)
            if (epoch, stop_in) == (1, "wait"):
                os.kill(os.getpid(), signal.SIGUSR1)
            job.mean(0)
    return rates


@pytest.mark.parametrize(("size", "stop_in"), [(1, "first"), (1, "second"), (2, "wait")])
def test_a_stop_anywhere_in_an_epoch_leaves_the_schedule_in_step(tmp_path, size, stop_in):
    assert all(
        isinstance(stop, SystemExit) for stop in outcomes(size, by_epochs, tmp_path, stop_in)
    )
    assert run_workers(size, by_epochs, tmp_path, None) == [{1: 0.5, 2: 0.25, 3: 0.125}] * size


def count_steps(rank, run, stop_at):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with looseknit.distribute(model, optimizer, run=run) as job:
        while job.step < 10:
            if job.step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            model.weight.grad = -torch.ones(1, 1)
            optimizer.step()
    return model.weight.item()


def test_a_loop_that_counts_only_steps_resumes_too(tmp_path):
    assert outcomes(1, count_steps, tmp_path, 6)[0].code == 128 + signal.SIGTERM
    assert outcomes(1, count_steps, tmp_path, 6) == [10]


@pytest.mark.parametrize("name", ["osgp", "powersgd", "diloco"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_of_checkpoint_goes_on_as_it_would_have(tmp_path, version, name):
    kept = Path(__file__).parents[1] / "runs" / "formats" / f"{version}-{name}"
    script = Script(shutil.copytree(kept, tmp_path / "a"), REPEATABLE[name], width=8)
    resumed, unbroken = (run_workers(2, s)[0] for s in (script, replace(script, run=tmp_path)))
    assert resumed["seen"][0][0] == EPOCHS - 1
    # Another processor rounds otherwise, and Adam turns a bias's rounding noise into steps.
    torch.testing.assert_close(
        resumed["state"]["3.weight"], unbroken["state"]["3.weight"], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_of_gossip_checkpoint_goes_on_from_its_mean(tmp_path, version):
    kept = Path(__file__).parents[1] / "runs" / "formats" / f"{version}-gossip"
    shards = sorted(kept.glob("checkpoints/*/*"))
    saved = [load(unpack(io.BytesIO(shard.read_bytes()))) for shard in shards]
    weights = [nn.utils.parameters_to_vector(each["parameters"].values()) for each in saved]
    assert len(weights) == 2
    for result in run_workers(2, Script(shutil.copytree(kept, tmp_path / "a"), width=8)):
        torch.testing.assert_close(result["first"], torch.stack(weights).mean(0))
        assert result["seen"][0][0] == EPOCHS - 1


def stop_early(rank, run, strategy):
    model, trained = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with looseknit.distribute(model, optimizer, strategy, run=run) as job:
        for epoch in job.epochs(9):
            for x in job.loader(torch.ones(8, 1)):
                job.model(x * rank).sum().backward()
                optimizer.step()
            trained.append(epoch)
            if epoch == 2:
                break
    return trained, model.weight.item()


@pytest.mark.parametrize("strategy", ["gossip", "osgp"])
def test_a_loop_that_stopped_early_is_not_trained_again(tmp_path, strategy):
    first, again = (run_workers(2, stop_early, tmp_path, strategy)[0] for _ in range(2))
    assert first[0] == [0, 1, 2]
    assert again == ([], pytest.approx(first[1], abs=1e-5))


def test_a_finished_loop_is_not_trained_again(tmp_path):
    first, again = Script(tmp_path)(0), Script(tmp_path)(0)
    assert again["seen"] == []
    torch.testing.assert_close(again["state"], first["state"], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"checkpoint_seconds": 5}, "need a `run`"),
        ({"state": {"best": 0.5}}, r"state\['best'\] needs"),
        ({"state": [nn.ReLU()]}, "names and objects"),
        ({"min_workers": 2}, "starts with 1"),
        ({"run": Path(__file__).parents[1] / "runs/formats/1"}, "another kind of run"),
        ({"run": __file__}, "is a file"),
    ],
)
def test_misuse_is_named(options, words):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(UsageError, match=words), looseknit.distribute(model, optimizer, **options):
        pass
