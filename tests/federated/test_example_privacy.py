"""DP-SGD at a site, its ledger, and its record."""

import pytest
import torch
from opacus.accountants import RDPAccountant
from support.federation import weights
from torch import nn
from torch.utils.data import TensorDataset

import looseknit
from looseknit.federated import simulate
from looseknit.federated.joining.ledger import Ledger
from looseknit.federated.joining.record import Record
from looseknit.federated.layout import state_of
from looseknit.federated.local import Learner
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.plan import Account, ExamplePrivacy, Plan
from looseknit.federated.privacy.accounting import epsilon_of, open_account
from looseknit.federated.settings import RoundSettings
from looseknit.federated.updates import Update
from looseknit.tasks.own import OwnExamples, own_task
from looseknit.training.settings import StepSettings

TERMS = ExamplePrivacy(clip=0.5, budget=3, delta=1e-5)
DESCENT = StepSettings(lr=1, momentum=0, weight_decay=0, schedule="constant", warmup_share=0)


class Given(looseknit.Task):
    def __init__(self, *layers):
        self.layers = layers

    def build_model(self):
        return nn.Sequential(*self.layers)


def plan(rounds=2, **changes):
    usual = dict(run="one", task={}, files={}, shapes={}, step=DESCENT, secure=False, privacy=None)
    usual |= dict(rounds=RoundSettings(rounds=rounds), example_privacy=TERMS)
    return Plan(**usual | changes)


def account(**changes):
    usual = dict(examples=8, count_noise=1e6, rate=1, noise=0, steps=1, rounds=1)
    return Account(terms=TERMS, **usual | changes)


def change(model, data, own, task=None, **changes):
    learner = Learner(own_task(task or Given()), model, plan(**changes))
    start = {name: tensor.clone() for name, tensor in state_of(model).items()}
    return learner.update(start, OwnExamples(TensorDataset(*data), "rows"), 1, own).change


def test_the_accounting_gives_the_published_value():
    spent = account(rate=0.1, noise=1, steps=10, rounds=10, spent=10)
    assert epsilon_of([spent]) == pytest.approx(7.90, abs=0.005)


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_the_count_and_all_rounds_together_spend_the_budget():
    own, theirs = open_account(plan(rounds=5), examples=1000), RDPAccountant()
    theirs.history = [(own.count_noise, 1, 1), (own.noise, own.rate, 5 * own.steps)]
    assert 0.9 * TERMS.budget < theirs.get_epsilon(1e-5) <= TERMS.budget
    assert len({open_account(plan(rounds=5), 1000).examples for _ in range(9)}) > 1


def test_each_examples_gradient_is_clipped_alone_whatever_the_loss_and_the_others():
    class Weighted(Given):
        def loss(self, outputs, targets):  # whose mean is over the batch's weights
            return nn.functional.cross_entropy(outputs, targets, torch.tensor([1.0, 9.0]))

    model, inputs, targets = nn.Linear(3, 2), torch.randn(8, 3), torch.arange(8) % 2
    inputs[0], expected = torch.nan, torch.zeros(8)
    for x, y in zip(inputs[1:], targets[1:], strict=True):
        parts = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), model.parameters())
        gradient = torch.cat([part.flatten() for part in parts])
        expected -= gradient * min(1, 0.5 / gradient.norm()) / 8
    torch.testing.assert_close(change(model, (inputs, targets), account(), Weighted()), expected)


def test_even_an_empty_step_has_its_noise_which_follows_no_seed():
    data, own = (
        (torch.zeros(8, 100), torch.zeros(8).long()),
        account(rate=1e-9, examples=4 * 10**9, noise=3, steps=4),
    )
    first, second = (change(nn.Linear(100, 100), data, own) for _ in range(2))
    assert first.std() == pytest.approx(4**0.5 * 3 * 0.5 / 4, rel=0.05)
    assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 0.1


def test_a_parameters_own_rate_is_honoured():
    (model := nn.Linear(1, 2)).rate_factors = {"bias": 10}
    step = DESCENT.model_copy(update={"optimizer": "adamw", "lr": 0.01, "momentum": None})
    moved = change(model, (torch.ones(8, 1), torch.zeros(8).long()), account(), step=step)
    assert moved.abs().tolist() == pytest.approx([0.01, 0.01, 0.1, 0.1], rel=1e-3)


def test_batch_norm_is_refused_by_name(tmp_path):
    task = Given(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    data = TensorDataset(torch.randn(20, 2), torch.arange(20) % 2)
    with pytest.raises(looseknit.UsageError, match='"1" is a BatchNorm1d'):
        simulate(task, data, out=tmp_path, dp_unit="example", dp_epsilon=1)


@pytest.mark.parametrize("unit", ["client", "example"])
def test_a_constant_buffer_gets_no_noise_and_another_is_never_dropped_silently(tmp_path, unit):
    class Shifted(nn.Module):
        def __init__(self, drift):
            super().__init__()
            self.shift, self.drift = nn.Buffer(torch.ones(2)), drift

        def forward(self, inputs):
            return inputs + self.shift.add_(self.drift * self.training)

    data = TensorDataset(torch.randn(20, 2), torch.arange(20) % 2)
    options = dict(dp_unit=unit, dp_epsilon=8, clients=1, rounds=1, device="cpu")
    simulate(Given(nn.Linear(2, 2), Shifted(0)), data, out=tmp_path / "a", **options)
    assert weights(tmp_path / "a")["1.shift"].tolist() == [1, 1]
    with pytest.raises(looseknit.UsageError, match=r'changes the buffer "1\.shift"'):
        simulate(Given(nn.Linear(2, 2), Shifted(1)), data, out=tmp_path / "b", **options)


def test_a_site_that_restarts_never_spends_more_than_its_budget_whatever_it_is_asked(tmp_path):
    def asked(round, start, rounds=2):
        (ledger := Ledger(tmp_path, has_spent=False)).admit(plan(rounds), overwrite=False)
        ledger.open(plan(rounds), 100, most=None)
        state = {"w": torch.tensor(start)}
        return ledger.paid_for("one", round, state, lambda: Update(torch.rand(4), 100, 1.0))

    first = asked(1, 0.0)
    assert first.loss == 0
    assert asked(1, 0.0).change.equal(first.change)  # which is free
    assert not asked(1, 5.0).change.equal(first.change)
    with pytest.raises(RefusedError, match="budget is spent"):
        asked(2, 5.0, rounds=99)
    ledger = Ledger(tmp_path, has_spent=True)
    assert 2.7 < ledger.epsilon() <= 3
    for terms in (None, TERMS.model_copy(update={"budget": 30})):
        with pytest.raises(looseknit.UsageError, match="changed this run's privacy"):
            ledger.admit(plan(example_privacy=terms), overwrite=True)
    with pytest.raises(looseknit.UsageError, match="changed this run's privacy"):
        ledger.admit(plan(run="two"), overwrite=True, began_without_noise=True)
    with pytest.raises(looseknit.UsageError, match="on another run"):
        ledger.admit(plan(run="two"), overwrite=False)
    with pytest.raises(looseknit.UsageError, match="would have spent ε = 4"):
        ledger.open(plan(run="two"), 100, most=3.5)
    (tmp_path / "privacy.safetensors").unlink()
    with pytest.raises(looseknit.UsageError, match="damaged or missing"):
        Ledger(tmp_path, has_spent=True)


def test_a_record_outlasts_a_torn_line_and_nobodys_text_passes_for_its_own(tmp_path):
    forged = 'x"\nOutcome\x1b[2J\u202e' + " Outcome" * 30
    told = plan(run=forged, task={"name": forged})
    Record(tmp_path, told).note_joining("https://me:secret@hub", "a", {forged: "SHA-256 00"}, False)
    (tmp_path / "sent.jsonl").write_text('{"time": "20')
    Record(tmp_path, told).note_sending(1, Payload({"phase": "update"}), Payload(), b"abc")
    Record(tmp_path, told).note("failed", why=forged)
    lines = (text := (tmp_path / "record.txt").read_text()).splitlines()
    assert [line for line in lines if line.startswith("Outcome")] == ["Outcome"]
    assert all(map(str.isprintable, lines))
    assert "secret" not in text
    assert "(3 bytes). The server has not said that it counted" in " ".join(text.split())
