import copy
import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.federation import (
    TASK,
    Rows,
    assert_same_weights,
    weights,
    write_rows,
    write_sites,
)
from support.pictures import colour_folders
from support.sparse import command, metrics, summary
from torch import nn
from torch.utils.data import TensorDataset

import looseknit
from looseknit.federated import journal, simulate
from looseknit.federated.federation import Federation
from looseknit.federated.layout import Layout
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.serving.tokens import Tokens
from looseknit.federated.settings import SplitSettings
from looseknit.federated.simulation.splits import dealt
from looseknit.federated.updates import pack, unpack
from looseknit.files import paths
from looseknit.runs import session
from looseknit.tasks.own import OwnExamples

FORMATS = Path(__file__).with_name("formats")
FULL_BATCH = dict(batch_size=999, lr=0.1, momentum=0, weight_decay=0, rounds=3, local_epochs=2)


@pytest.fixture
def sites(tmp_path):
    return write_sites(tmp_path)


def descend(model, data, steps, rate=0.1, mu=0):
    start = [w.detach().clone() for w in model.parameters()]
    for _ in range(steps):
        inputs, targets = data.tensors
        loss = nn.functional.cross_entropy(model(inputs), targets)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for w, g, w0 in zip(model.parameters(), gradients, start, strict=True):
            w.data -= rate * (g + mu * (w.data - w0))
    return model.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(outer_lr=0.5),
        dict(algorithm="fedprox", mu=2),
        dict(algorithm="fedadam", outer_lr=0.05),
        dict(server_lr=0.2, server_epochs=3),
        dict(secure=True),
    ],
    ids=str,
)
def test_rounds_follow_the_formulas(tmp_path, sites, device, options):
    own = write_rows(tmp_path / "own.txt", 30, 9) if "server_lr" in options else None
    simulate(
        TASK, sites, out=tmp_path / "run", server_data=own, device=device, **FULL_BATCH, **options
    )

    torch.manual_seed(0)
    model, data = Rows().build_model(), [Rows().read([path], labelled=True) for path in sites]
    m, v, rate = {}, {}, options.get("outer_lr", 1)
    for _ in range(3):
        trained = [descend(copy.deepcopy(model), d, 2, mu=options.get("mu", 0)) for d in data]
        for name, tensor in model.state_dict().items():
            step = sum(len(d) / 154 * t[name] for d, t in zip(data, trained, strict=True)) - tensor
            if name not in dict(model.named_parameters()):
                tensor += step if tensor.is_floating_point() else step.round().long()
            elif options.get("algorithm") == "fedadam":
                m[name] = 0.9 * m.get(name, 0) + 0.1 * step
                v[name] = 0.99 * v.get(name, 0) + 0.01 * step**2
                tensor += rate * m[name] / (v[name].sqrt() + 1e-3)
            else:
                tensor += rate * step
        if own:
            descend(model, Rows().read([own], labelled=True), 3, rate=0.2)
    torch.testing.assert_close(
        weights(tmp_path / "run"), dict(model.state_dict()), atol=2e-5, rtol=0
    )


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls = self.calls + self.training
        return super().forward(inputs)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_buffer_that_the_model_replaces_is_averaged_too(tmp_path, sites, monkeypatch, workers):
    monkeypatch.setattr(Rows, "build_model", lambda _: Counting())
    options = FULL_BATCH | dict(server_data=sites[0], server_epochs=1, workers=workers)
    simulate(Rows(), sites, out=tmp_path / "run", device="cpu", **options)
    assert weights(tmp_path / "run")["calls"] == 3 * (2 + 1)


def test_sampling_follows_the_seed_and_workers_change_nothing(tmp_path, sites):
    options = dict(clients=9, clients_per_round=5, rounds=4, device="cpu")
    for name, more in dict(a={}, b=dict(workers=2), c=dict(seed=1)).items():
        simulate(TASK, sites, out=tmp_path / name, **options | more)
    assert_same_weights(tmp_path / "a", tmp_path / "b", tolerance=0)
    assert metrics(tmp_path / "a", "clients") == [5] * 4
    assert metrics(tmp_path / "a", "train_loss") != metrics(tmp_path / "c", "train_loss")


@pytest.mark.parametrize("options", [["--algorithm=fedadam"], ["--sparse=0.2"]], ids=str)
def test_a_simulation_that_is_cut_short_resumes_exactly(tmp_path, monkeypatch, sites, options):
    arguments, conclude = (
        ["fed", "simulate", "image", "digits", "--rounds=3", *options],
        Federation.conclude,
    )
    arguments += ["--clients=40", "--clients-per-round=2", "--device=cpu"]
    command(*arguments, "--out", tmp_path / "whole")

    def die_in_the_third(federation, round, must_save):
        if round.number == 3:
            raise KeyboardInterrupt
        return conclude(federation, round, must_save=round.number == 1)

    with monkeypatch.context() as patch:
        patch.setattr(Federation, "conclude", die_in_the_third)
        command(*arguments, "--out", tmp_path / "run", code=130)
    command("resume", tmp_path / "run")
    assert_same_weights(tmp_path / "run", tmp_path / "whole", tolerance=0)
    assert metrics(tmp_path / "run", "accuracy") == metrics(tmp_path / "whole", "accuracy")


def test_a_model_that_ends_far_worse_than_it_began_is_not_written(tmp_path, capsys):
    arguments = ["fed", "simulate", "image", "digits", "--rounds=1", "--clients-per-round=1"]
    command(*arguments, "--outer-lr=300", "--out", tmp_path, code=1)
    assert "diverged" in capsys.readouterr().err
    assert not (tmp_path / "model.safetensors").exists()


def test_a_simulation_does_not_go_on_with_other_examples(tmp_path):
    class Line(looseknit.Task):
        def build_model(self):
            return nn.Linear(1, 2)

    x, y = torch.arange(8.0)[:, None], torch.arange(8) % 2
    simulate(Line(), TensorDataset(x, y), out=tmp_path, clients=2, rounds=1)
    whole = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-4] + bytes(4))
    with pytest.raises(looseknit.UsageError, match="has changed"):
        simulate(Line(), TensorDataset(x, 1 - y), out=tmp_path, clients=2, rounds=1)
    simulate(Line(), TensorDataset(x, y), out=tmp_path, clients=2, rounds=1)
    assert (tmp_path / "model.safetensors").read_bytes() == whole


def test_a_folder_of_images_for_each_client(tmp_path, capsys):
    folders = [colour_folders(tmp_path / name, count) for name, count in dict(a=4, b=6).items()]
    command("fed", "simulate", "image", *folders, "--out", run := tmp_path / "run", "--json")
    command("evaluate", run, *folders, "--json")
    trained, scored = map(json.loads, capsys.readouterr().out.splitlines())
    assert (trained["clients"], trained["accuracy"], scored["accuracy"]) == (2, 1, 1)


def test_an_own_task_trains_centrally_and_runs_only_when_named(tmp_path, sites, capsys):
    command("train", TASK, *sites, "--out", run := tmp_path / "run", "--device=cpu")
    command("evaluate", run, sites[0], code=2)
    assert "--task file.py:object" in capsys.readouterr().err
    command("evaluate", run, *sites, "--task", TASK, "--json")
    assert json.loads(capsys.readouterr().out)["accuracy"] == summary(run)["accuracy"] > 0.8
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"task": {"name": "text"}}))
    (run / "model.safetensors").unlink()
    command("resume", run, code=2)
    assert "run the same command again" in capsys.readouterr().err


def test_a_task_from_python_with_tied_frozen_and_half_tensors(tmp_path):
    class Odd(looseknit.Task):
        def build_model(self):
            model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
            model[1].weight = model[0].weight
            model[2].requires_grad_(False)
            model.register_buffer("flags", torch.tensor([True, False]))
            model.register_buffer("coarse", torch.tensor([1, -np.inf], dtype=torch.bfloat16))
            return model

        def loss(self, outputs, targets):
            return (outputs - targets).square().mean()

    data = {name: TensorDataset(x := torch.randn(40, 2), 2 * x) for name in "ab"}
    result = simulate(Odd(), data, out=tmp_path, val=data["a"], rounds=4)
    assert result["loss"] < metrics(tmp_path, "loss")[0]
    torch.manual_seed(0)
    first, last = Odd().build_model().state_dict(), weights(tmp_path)
    assert last["0.weight"].equal(last["1.weight"])
    for name in ("2.weight", "flags", "coarse"):
        torch.testing.assert_close(last[name], first[name], atol=0, rtol=0)


@pytest.mark.parametrize("options", [{}, dict(secure=True), dict(algorithm="fedprox")], ids=str)
def test_complex_weights_keep_their_imaginary_parts(tmp_path, options):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(1, dtype=torch.complex64))
            self.register_buffer("last", torch.zeros(1, dtype=torch.complex64))

        def forward(self, inputs):
            self.last.fill_(1j * self.training or self.last[0])
            return inputs * self.gain

    class Turn(looseknit.Task):
        def build_model(self):
            return Gain()

        def loss(self, outputs, targets):
            return (outputs - targets).abs().square().mean()

    data = TensorDataset(torch.ones(6, 1), torch.full((6, 1), 1 + 2j))
    simulate(Turn(), data, out=tmp_path, clients=3, **FULL_BATCH | options | dict(lr=0.5))
    expected = {"gain": torch.tensor([1 + 2j]), "last": torch.tensor([1j])}
    torch.testing.assert_close(weights(tmp_path), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("size", "options"),
    [(1, {}), (3, dict(batch_size=2, lr=0.01)), (3, dict(accumulate=2))],
    ids=str,
)
def test_batch_norm_takes_a_lone_example(tmp_path, sites, size, options):
    lone = Rows().read([sites[2]], labelled=True)[:size]
    data = {"a": sites[0], "b": sites[1], "lone": TensorDataset(*lone)}
    result = simulate(TASK, data, out=tmp_path / "run", rounds=6, **dict(lr=0.2) | options)
    assert result["clients"] == 3
    assert result["accuracy"] > 0.7


@pytest.mark.parametrize(
    ("algorithm", "lost"), [("fedadam", ""), ("fedavg", "checkpoints")], ids=str
)
def test_a_finished_run_takes_more_rounds(tmp_path, sites, algorithm, lost):
    run, options = tmp_path / "run", dict(algorithm=algorithm, device="cpu")
    simulate(TASK, sites, out=tmp_path / "whole", rounds=4, **options)
    simulate(TASK, sites, out=run, rounds=2, **options)
    for other in (dict(rounds=2), dict(rounds=1), dict(rounds=4, lr=0.5)):
        with pytest.raises(looseknit.UsageError, match="already holds a run"):
            simulate(TASK, sites, out=run, **options | other)
    if lost:
        shutil.rmtree(run / lost)
    assert simulate(TASK, sites, out=run, rounds=4, **options)["round"] == 4
    assert_same_weights(run, tmp_path / "whole", tolerance=0)
    assert metrics(run, "train_loss") == metrics(tmp_path / "whole", "train_loss")


def test_a_client_with_nan_is_refused_by_name_and_the_rest_go_on(tmp_path, sites, capsys):
    (bad := tmp_path / "broken.txt").write_text("nan 0 0 0 1\n" * 4)
    command("fed", "simulate", TASK, *sites, bad, "--val", sites[0], "--out", tmp_path / "with")
    assert '"broken" is refused: its 0.weight has NaN' in capsys.readouterr().err
    command("fed", "simulate", TASK, *sites, "--out", tmp_path / "without")
    assert_same_weights(tmp_path / "with", tmp_path / "without")
    command("fed", "simulate", TASK, bad, "--clients=2", "--out", tmp_path / "none", code=1)
    assert not (tmp_path / "none" / "model.safetensors").exists()
    shutil.copy(bad, worse := tmp_path / "worse.txt")
    command("fed", "simulate", TASK, sites[0], bad, worse, "--out", tmp_path / "few", code=1)
    assert "1 clients answered, and it needs 2" in capsys.readouterr().err


@pytest.mark.parametrize("share", [0.01, 0.3, 1.0])
def test_a_sparse_update_is_its_largest_values_in_8_bits(share):
    layout = Layout(nn.Sequential(nn.Linear(100, 99), nn.BatchNorm1d(99)), private=False)
    change = torch.randn(layout.size, generator=torch.Generator().manual_seed(0))
    sent = Payload({}, pack(change, layout, share)).encode()
    got = torch.cat([p.flatten() for p in unpack(Payload.decode(sent), layout, True).values()])
    kept = change[: layout.parameters].abs().topk(int(np.ceil(share * layout.parameters))).indices
    expected = torch.zeros(layout.size).index_copy_(0, kept, change[kept])
    expected[layout.parameters :] = change[layout.parameters :]
    torch.testing.assert_close(got, expected, atol=change.abs().max() / 254 + 1e-6, rtol=0)
    assert len(sent) < layout.parameters * (share + 1 / 8) + 3000


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda parts: parts.update(weight=torch.zeros(3, 2)), r"weight is float32 \[3, 2\], not"),
        (lambda parts: parts.update(bias=torch.zeros(2).double()), "bias is float64"),
        (lambda parts: parts.pop("bias"), "has no bias"),
        (lambda parts: parts.update(extra=torch.zeros(1)), 'has "extra"'),
        (lambda parts: parts["bias"].fill_(np.inf), "bias has NaN or infinity"),
    ],
)
def test_an_update_that_does_not_fit_is_refused(spoil, words):
    layout = Layout(nn.Linear(3, 2), private=False)
    spoil(parts := pack(torch.zeros(8), layout, None))
    with pytest.raises(RefusedError, match=words):
        unpack(Payload({}, parts), layout, sparse=False)


def test_no_damage_to_a_message_is_more_than_a_refusal():
    layout, random, refused = Layout(nn.Linear(3, 2), False), np.random.default_rng(0), 0
    sound = np.frombuffer(Payload({"a": 1}, pack(torch.ones(8), layout, 0.5)).encode(), np.uint8)
    for _ in range(2000):
        data = sound[: len(sound) - random.choice([0, 0, 5])].copy()
        data[random.integers(len(data))] = random.choice([*b'019"[{FIU-', 255])
        try:
            assert unpack(Payload.decode(data.tobytes()), layout, True)["weight"].shape == (2, 3)
        except RefusedError:
            refused += 1
    assert 1000 < refused < 2000


@pytest.mark.parametrize(
    ("alpha", "least", "most"), [(None, 0.2, 0.35), (99, 0.2, 0.4), (0.05, 0.7, 1)]
)
def test_splits_deal_every_example_once(alpha, least, most):
    whole = OwnExamples(TensorDataset(torch.arange(2000), torch.arange(2000) % 4), "rows")
    shares = dealt(whole, SplitSettings(clients=20, dirichlet=alpha), seed=0).values()
    assert sorted(np.concatenate([share.indices for share in shares])) == list(range(2000))
    purity = [np.bincount(share.indices % 4).max() / len(share) for share in shares]
    assert least < np.mean(purity) <= most


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--mu=1"], "--mu has no effect"),
        (["--secure", "--sparse=0.1"], "cannot be sparse"),
        (["--secure", "--clients=101"], "3 to 100"),
        (["--secure", "--dp-noise=1", "--clients=101", "--clients-per-round=41"], "3 to 40"),
        (["--secure", "--clients-per-round=2"], "3 to 100"),
        (["--secure", "--aggregate=median"], "needs plain updates"),
        (["--aggregate=median", "--clients=2"], "needs 3 sites"),
        (["--trim=0.1"], "--trim has no effect"),
        (["--embeddings=frozen"], "--embeddings has no effect"),
        (["--secure-threshold=0.9"], "--secure-threshold has no effect"),
        (["--dp-unit=example", "--dp-noise=1"], "Give --dp-epsilon"),
        (["--sample=a.csv"], "--sample has no effect"),
        (["--dp-clip=1"], "--dp-clip has no effect"),
        (["--dp-noise=0.3", "--dp-epsilon=1"], "One round spends"),
        (["--clients=999"], "Lower --clients"),
        (["--partition-by=x"], "is for tables"),
        (["--max-length=9"], "--max-length has no effect"),
        (["--power=2"], "--power has no effect"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, sites, capsys, options, words):
    command("fed", "simulate", TASK, *sites, *options, "--out", tmp_path / "run", code=2)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("version", range(1, journal.FORMAT_VERSION + 1))
def test_every_format_resumes(tmp_path, monkeypatch, version):
    shutil.copytree(FORMATS / str(version), tmp_path / "saved")
    monkeypatch.chdir(tmp_path / "saved")
    write_sites(Path())
    simulate(Rows(), ["a.txt", "b.txt"], out="unfinished", rounds=4, algorithm="fedadam")
    assert_same_weights(Path("unfinished"), Path("finished"), tolerance=0.01)
    assert metrics(Path("unfinished"), "seconds")[1] == 99  # its first rounds were not run again
    more = simulate(Rows(), ["a.txt", "b.txt"], out="unfinished", rounds=5, algorithm="fedadam")
    assert more["round"] == 5
    assert Tokens("unfinished").holder("a.dummy") == ("a", False)


def test_format_1_had_moments_for_only_the_real_parts_of_complex_weights(tmp_path, monkeypatch):
    class Filter(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.gain = nn.Parameter(torch.ones(2, dtype=torch.complex64))

        def forward(self, inputs):
            return (super().forward(inputs) * self.gain).real  # so no imaginary part moves

    def as_in_format_1(self):
        saved, spent = restore(self)
        for name in ("(m)", "(v)"):
            saved.tensors[name] = saved.tensors[name][[0, 1, 2, 3, 4, 5, 6, 8]]
        return saved, spent

    data, restore = TensorDataset(torch.randn(8, 2), torch.arange(8) % 2), journal.Journal.restore
    options = dict(clients=2, algorithm="fedadam", device="cpu")
    monkeypatch.setattr(Rows, "build_model", lambda _: Filter())
    simulate(Rows(), data, out=tmp_path / "whole", rounds=2, **options)
    simulate(Rows(), data, out=tmp_path / "run", rounds=1, **options)
    monkeypatch.setattr(journal.Journal, "restore", as_in_format_1)
    simulate(Rows(), data, out=tmp_path / "run", rounds=2, **options)
    assert_same_weights(tmp_path / "run", tmp_path / "whole", tolerance=0)


def test_a_checkpoint_outlasts_a_stores_outage(sites, monkeypatch):
    put, failures = MemoryFileSystem.put_file, [ConnectionError("Could not connect")] * 2

    def away_at_first(system, source, path, *arguments, **options):
        if failures and "checkpoints" in path:
            raise failures.pop()
        return put(system, source, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "put_file", away_at_first)
    monkeypatch.setattr(paths, "PAUSES", ())
    monkeypatch.setattr(session, "PAUSES", (0, 0, 0))
    assert simulate(TASK, sites, out=f"memory://{uuid.uuid4().hex}/run", rounds=1)["round"] == 1
    assert not failures
