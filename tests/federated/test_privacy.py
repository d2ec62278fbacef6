import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from support.federation import TASK, weights, write_sites
from support.pictures import colour_folders
from support.sparse import metrics
from torch import nn
from torch.utils.data import TensorDataset

import looseknit
from looseknit.federated import simulate
from looseknit.federated.aggregation import Total
from looseknit.federated.federation import Federation
from looseknit.federated.layout import Layout
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.plan import Plan, Privacy
from looseknit.federated.privacy import masks
from looseknit.federated.privacy.accounting import choose_privacy, epsilon
from looseknit.federated.privacy.randomness import gaussian, poisson_sample
from looseknit.federated.privacy.secure_round import SecureRound
from looseknit.federated.round import Round
from looseknit.federated.settings import PrivacySettings, RoundSettings
from looseknit.federated.site import Site
from looseknit.federated.updates import Update, pack
from looseknit.training.settings import StepSettings

LAYOUT = Layout(nn.Sequential(nn.Linear(50, 40), nn.BatchNorm1d(40)), private=False)
PHASES = ["keys", "shares", "update", "unmask"]


def privacy(**changes):
    usual = dict(clip=1, noise=1, rate=0.1, expected=1, delta=1e-5, budget=None)
    return Privacy(**usual | changes)


def plan(secure=True, privacy=None, fewest=3):
    empty = dict(run="", task={}, files={}, shapes={}, step=StepSettings(), rounds=RoundSettings())
    return Plan(secure=secure, privacy=privacy, fewest=fewest, **empty)


class SecureRun:
    def __init__(self, count=10, seed=0, terms=None):
        generator, names = torch.Generator().manual_seed(seed), list(map(str, range(count)))
        self.sizes = {n: int(torch.randint(1, 500, (), generator=generator)) for n in names}
        self.changes = {n: torch.randn(LAYOUT.size, generator=generator) for n in names}
        for change in self.changes.values():
            change[LAYOUT.parameters :] *= 1e4
        self.sites = {name: Site(plan(True, terms), LAYOUT, self.sizes[name]) for name in names}
        self.round = SecureRound(1, names, plan(True, terms), LAYOUT, Total(LAYOUT), 1, None)
        self.answers, self.refused = {}, {}

    def answer(self, name, instruction):
        return self.sites[name].answer(instruction, lambda: Update(self.changes[name], 0, 0.0))

    def run(self, leaves=None, until=None):
        """`leaves` has the phase that a client is the first to miss."""
        round = self.round
        while round.phase != until:
            for name in sorted(round.waiting_for):
                if (leaves or {}).get(name) != round.phase:
                    answer = self.answer(name, Payload.decode(round.instruction(name).encode()))
                    self.answers[round.phase, name] = answer
                    try:
                        round.accept(name, answer.encode())
                    except RefusedError as error:
                        self.refused[name] = str(error)
            round.close_phase()
        return round

    def assert_sum_of(self, names):
        total = self.round.total
        plain = sum(self.changes[name].double() * self.sizes[name] for name in names)
        step = masks.PARAMETER_STEP * sum(self.sizes.values())
        torch.testing.assert_close(total.sum, plain, atol=len(names) * step, rtol=0)
        assert (total.weight, total.clients) == (sum(self.sizes[n] for n in names), len(names))


@pytest.mark.parametrize("phases", [*([phase] * 3 for phase in PHASES), PHASES[1:], []], ids=str)
def test_the_secure_sum_is_the_plain_sum_with_30_percent_dropouts(phases):
    run, leaves = SecureRun(seed=len(str(phases))), dict(zip("258", phases, strict=False))
    assert not run.run(leaves).failure
    run.assert_sum_of([name for name in run.sites if leaves.get(name, "unmask") == "unmask"])


@pytest.mark.parametrize("phase", PHASES)
def test_below_the_threshold_it_fails_and_reveals_nothing(phase):
    round = (run := SecureRun()).run(dict.fromkeys("01234", phase))
    assert round.failure == "5 clients answered, and it needs 6"
    assert not round.total.sum.any()
    assert sum(key[0] == "unmask" for key in run.answers) < 6
    if phase == "update":  # the masked updates are noise, each and summed
        masked = [a.tensors["masked parameters"] for (p, _), a in run.answers.items() if p == phase]
        for numbers in (*masked, sum(masked)):
            assert scipy.stats.kstest(numbers / 2**32 + 0.5, "uniform").pvalue > 1e-7


def test_a_client_gives_no_server_the_means_to_single_one_out():
    round = (run := SecureRun()).run(until="unmask")
    honest = round.instruction("0").fields
    alone = Payload(honest | {"summed": dict(list(honest["summed"].items())[:5])})
    assert "withdrawn" in run.answer("0", alone).fields
    assert "shares" in run.answer("1", Payload(honest)).fields
    assert "withdrawn" in run.answer("1", Payload(honest)).fields  # never a second time
    round = (run := SecureRun()).run(until="shares")
    assert (
        "withdrawn"
        in run.answer("0", Payload(round.instruction("0").fields | {"threshold": 5})).fields
    )
    assert "withdrawn" in run.answer("1", Payload({"phase": "update"})).fields


def test_no_sum_opens_over_fewer_than_the_sites_agreed_to():
    assert SecureRun(3).run({"0": "update"}).failure == "2 clients answered, and it needs 3"
    round = (run := SecureRun(3)).run(until="shares")
    most_of_three = Payload(round.instruction("0").fields | {"threshold": 2})
    assert "threshold" in run.answer("0", most_of_three).fields["withdrawn"]


def test_clients_check_their_own_updates_under_secure_aggregation():
    run = SecureRun()
    run.changes["3"][0], run.changes["4"][2001] = np.nan, 16
    run.run()
    assert "0.weight has NaN" in run.refused["3"]
    assert "0.bias moved by over 15" in run.refused["4"]
    run.assert_sum_of(set(run.sites) - {"3", "4"})


def test_a_round_that_begins_again_has_fresh_keys():
    run = SecureRun(3)
    keys = [run.answer("0", run.round.instruction("0")).fields["keys"] for _ in range(2)]
    assert keys[0] != keys[1]


def test_updates_are_clipped_whether_or_not_the_server_sees_them():
    run = SecureRun(3, terms=privacy(clip=0.5))
    clipped = sum(0.5 * change.double() / change.norm() for change in run.changes.values())
    torch.testing.assert_close(run.run().total.sum, clipped, atol=1e-6, rtol=0)
    round = Round(1, run.changes, plan(False, privacy(clip=0.5)), LAYOUT, Total(LAYOUT))
    for name, change in run.changes.items():  # as a client that does not clip would send it
        round.accept(name, Payload({"examples": 99}, pack(change, LAYOUT, None)))
    torch.testing.assert_close(round.total.sum, clipped, atol=1e-6, rtol=0)


def test_a_small_epsilon_can_be_met():
    terms = choose_privacy(PrivacySettings(dp_epsilon=0.1), RoundSettings(rounds=3), population=4)
    assert 0.098 < epsilon(terms, 3) <= 0.1


def test_epsilon_is_the_published_figure():
    assert epsilon(privacy(), rounds=100) == pytest.approx(7.90, abs=0.005)


def test_noise_and_sampling_have_their_laws_and_follow_no_seed():
    def draw():
        torch.manual_seed(0)
        return gaussian(100_000), [len(poisson_sample(range(40), 0.25)) for _ in range(3000)]

    (noise, sizes), (other, _) = draw(), draw()
    assert scipy.stats.kstest(noise, "norm").pvalue > 1e-7
    assert not noise.equal(other)
    assert (np.mean(sizes), np.var(sizes)) == (
        pytest.approx(10, abs=0.3),
        pytest.approx(7.5, abs=1.2),
    )


@pytest.mark.parametrize("secure", [False, True])
def test_parameters_and_buffers_get_the_noise_that_is_accounted_for(tmp_path, secure):
    class Still(looseknit.Task):
        def build_model(self):
            model = nn.Linear(100, 100)
            nn.init.zeros_(model.weight)
            model.norm = nn.BatchNorm1d(10_000, affine=False)
            return model

    data = TensorDataset(torch.zeros(40, 100), torch.zeros(40).long())
    options = dict(clients=40, clients_per_round=4, rounds=9, dp_noise=2, dp_clip=3, secure=secure)
    result = simulate(Still(), data, out=tmp_path, local_epochs=0, **options)
    for name in ("weight", "norm.running_mean"):
        assert weights(tmp_path)[name].std() == pytest.approx(9**0.5 * 2 * 3 / 4, rel=0.05)
    assert result["epsilon"] == epsilon(privacy(rate=0.1, noise=2), 9)
    assert not {"clients", "train_loss", "accuracy", "train_examples"} & result.keys()


def test_a_run_whose_rounds_were_only_noise_fails(tmp_path):
    broken = {
        name: TensorDataset(torch.full((4, 4), np.nan), torch.zeros(4).long()) for name in "abc"
    }
    for _ in range(2):  # a resume does not forget
        with pytest.raises(looseknit.LooseknitError, match=r"2 of 2 rounds .* noise"):
            simulate(TASK, broken, out=tmp_path, rounds=2, dp_noise=1)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_model_that_the_noise_has_drowned_fails_on_held_out_data(tmp_path):
    sites = write_sites(tmp_path)
    with pytest.raises(looseknit.LooseknitError, match="noise has drowned"):
        simulate(TASK, sites, val=sites[0], out=tmp_path / "run", rounds=1, dp_noise=999)


def test_under_privacy_the_run_folder_has_nothing_of_the_clients_data(tmp_path):
    folders, options = [colour_folders(tmp_path / "a", 4)], dict(clients=3, rounds=1, dp_noise=1)
    with pytest.raises(looseknit.UsageError, match="Classes from the clients' data"):
        simulate("image", folders, out=tmp_path / "run", **options)
    labels = tmp_path / "labels.txt"
    labels.write_text("\n".join(sorted(path.name for path in folders[0].iterdir())))
    with pytest.raises(looseknit.UsageError, match="--image-size"):  # or it would take their mean
        simulate("image", folders, out=tmp_path / "run", labels=str(labels), **options)
    simulate(TASK, write_sites(tmp_path), out=tmp_path / "run", rounds=1, dp_noise=1)
    facts = json.loads((tmp_path / "run/config.json").read_text())["machine"]
    assert (facts["checksum"], facts["contents"]) == (0, {})


def test_more_rounds_never_stretch_a_budget(tmp_path):
    sites = write_sites(tmp_path)
    simulate(TASK, sites, out=tmp_path / "a", rounds=1, dp_noise=2)
    result = simulate(TASK, sites, out=tmp_path / "a", rounds=3, dp_noise=2)
    assert result["epsilon"] == epsilon(privacy(rate=1, noise=2), 3)
    simulate(TASK, sites, out=tmp_path / "b", rounds=1, dp_epsilon=8)
    config = (tmp_path / "b/config.json").read_text()
    with pytest.raises(looseknit.UsageError, match="spend all of --dp-epsilon"):
        simulate(TASK, sites, out=tmp_path / "b", rounds=3, dp_epsilon=8)
    assert (tmp_path / "b/config.json").read_text() == config


def test_a_budget_alone_chooses_the_noise(tmp_path):
    result = simulate(TASK, write_sites(tmp_path), out=tmp_path / "run", rounds=3, dp_epsilon=8)
    assert (result["round"], 7.9 < result["epsilon"] <= 8) == (3, True)


@pytest.mark.parametrize("damaged", [None, Path.unlink, lambda file: file.write_bytes(b"")])
def test_the_budget_stops_the_run_and_survives_a_resume(tmp_path, monkeypatch, damaged):
    options = dict(out=tmp_path / "run", rounds=99, dp_noise=4, dp_epsilon=3.1, clients_per_round=2)
    sites, open_round = write_sites(tmp_path), Federation.open_round

    def die_in_the_fourth(federation, *arguments, **more):
        if federation.round == 3:
            raise KeyboardInterrupt
        return open_round(federation, *arguments, **more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Federation, "open_round", die_in_the_fourth)
        simulate(TASK, sites, **options)
    if damaged:
        damaged(max(tmp_path.glob("run/checkpoints/*/*")))
    result, terms = simulate(TASK, sites, **options), privacy(rate=2 / 3, noise=4)
    spent = result["round"] + bool(damaged)
    assert result["epsilon"] == epsilon(terms, spent) <= 3.1 < epsilon(terms, spent + 1)
    assert metrics(tmp_path / "run", "round") == list(range(1, result["round"] + 1))
