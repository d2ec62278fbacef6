"""Several optimizers, wrapped ones, and those that keep weights in their state."""

import contextlib

import pytest
import torch
from support.virtual import run_virtual, sleep
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

import looseknit
from looseknit.replica.optimizers import Optimizers
from looseknit.replica.step_hooks import step_hooks


class Proxy(Optimizer):
    """As accelerate's: it has nothing of its own, and passes on only every second step."""

    def __init__(self, inner):
        self.inner, self.calls = inner, 0
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            self.inner.step()


class SharpnessAware(Optimizer):
    """The loop calls the inner one's step, and never this one's."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups


class Lookahead(SharpnessAware):
    @torch.no_grad()
    def step(self):
        (p,) = self.param_groups[0]["params"]
        state = self.state[p] = self.state[p] or {"slow": p.clone(), "count": 0}
        self.inner.step()
        state["count"] += 1
        if state["count"] % 3 == 0:
            p.copy_(state["slow"].lerp_(p, 0.5))


class MasterWeights(Optimizer):
    """With an anchor, which it must be left to keep."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        for p in self.param_groups[0]["params"]:
            self.state[p] = {"master": p.detach().double(), "anchor": p.detach().clone()}

    @torch.no_grad()
    def step(self):
        for p, state in self.state.items():
            p.copy_(state["master"].sub_(p.grad, alpha=0.01))


def one_weight(value=0.0):
    return nn.ParameterList([torch.full([3], value)])


@pytest.mark.parametrize(
    ("calls", "ends"),
    [("abab", ".1.1"), ("baba", ".1.1"), ("aaabaaab", ".111.111"), ("aaaa", ".111")],
)
def test_a_step_ends_when_all_have_stepped_or_one_steps_again(calls, ends):
    optimizers, seen = {name: SGD(one_weight().parameters()) for name in "ab"}, []
    with step_hooks(Optimizers([*optimizers.values()]), lambda: None, lambda: seen.append("1")):
        for count, name in enumerate(calls):
            optimizers[name].step()
            seen += ["."] * (len(seen) == count)
    assert "".join(seen) == ends


def pull_apart(rank, kind, strategy):
    """Each worker's loss has its own minimum, at 9 or 11, and only mixing keeps them near 10."""
    model = one_weight(10.0 + 5 * rank)
    inner = SGD(model.parameters(), 0.01)
    optimizer = kind(model.parameters() if kind is MasterWeights else inner)
    with looseknit.distribute(model, optimizer, strategy) as job:
        while job.step < 320:
            sleep(0.05)
            model[0].grad = model[0].detach() - (9 + 2 * rank)
            (inner if kind is SharpnessAware else optimizer).step()
            if job.step == 300:
                weight = model[0][0].item()
    return weight, optimizer.state[model[0]].get("anchor"), getattr(optimizer, "calls", 640)


@pytest.mark.parametrize("strategy", ["gossip", "local"])
@pytest.mark.parametrize("kind", [Proxy, SharpnessAware, Lookahead, MasterWeights])
def test_workers_mix_whatever_the_optimizer_does_with_the_weights(kind, strategy):
    for weight, anchor, calls in run_virtual(2, pull_apart, kind, strategy):
        assert weight == pytest.approx(10, abs=0.15)
        assert anchor is None or anchor.tolist() == [10] * 3
        assert calls == 640


def train(rank, run, epochs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    data = torch.randn(4, 2, 8, 4)[:, rank]
    muon = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02)
    wrapper = SharpnessAware(AdamW([p for p in model.parameters() if p.ndim == 1], 0.01))
    with looseknit.distribute(model, [muon, wrapper], run=run) as job:
        for epoch in job.epochs(epochs):
            wrapper.param_groups[0]["lr"] = 0.01 / (epoch + 1)
            for x in data:
                model.zero_grad()
                (model(x) - x[:, :1]).square().mean().backward()
                wrapper.inner.step()
                muon.step()
        assert job.step == 4 * epochs
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def test_a_resume_restores_each_optimizer_and_the_groups_that_they_share(tmp_path):
    train(0, tmp_path / "broken", 2)
    assert train(0, tmp_path / "broken", 5).equal(train(0, tmp_path / "whole", 5))


def test_a_wrapper_with_nothing_of_its_own_resumes(tmp_path):
    for count in (1, 2):
        model = one_weight()
        optimizer = Proxy(AdamW(model.parameters()))
        with looseknit.distribute(model, optimizer, run=tmp_path) as job:
            while job.step < count:
                model[0].grad = torch.ones(3)
                optimizer.step()
        assert optimizer.state[model[0]]["step"] == count


def second_moment(rank, run, strategy):
    model = one_weight()
    optimizer = AdamW(model.parameters())
    distributing = looseknit.distribute(model, optimizer, strategy, run=run)
    with contextlib.suppress(InterruptedError), distributing as job:
        for epoch in job.epochs(2):
            if epoch:
                job.sum(0)
                raise InterruptedError
            model[0].grad = torch.full([3], rank + 1.0)
            optimizer.step()
    return optimizer.state[model[0]]["exp_avg_sq"][0].item()


def test_each_resumes_its_own_optimizer_unless_they_are_to_go_in_lock_step(tmp_path):
    first = run_virtual(2, second_moment, tmp_path, "gossip")
    assert run_virtual(2, second_moment, tmp_path, "gossip") == first == pytest.approx([1e-3, 4e-3])
    assert len(set(run_virtual(2, second_moment, tmp_path, "sgp"))) == 1


def test_two_optimizers_under_gossip_end_with_one_model():
    one, other = run_virtual(2, train, None, 5)
    assert one.equal(other)
