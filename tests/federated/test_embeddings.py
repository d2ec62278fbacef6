"""No model shows, by the rows that changed, which words its sites have."""

import pytest
import safetensors.torch
import torch
from support.federation import weights
from support.language import write_sums, write_tiny_model
from support.texts import write_reviews, write_tiny_bert
from torch import nn
from torch.utils.data import TensorDataset

import looseknit
from looseknit.federated import serve, simulate
from looseknit.federated.one_hot import require_no_one_hot
from looseknit.tasks.own import OwnExamples


class NextWord(looseknit.Task):
    def build_model(self):
        return nn.Sequential(nn.EmbeddingBag(50, 4), nn.Linear(4, 4), nn.Linear(4, 50))


def test_a_pretrained_models_embeddings_stay_as_they_were(tmp_path):
    bases = {
        "text": (write_reviews(tmp_path / "a.csv", 8), write_tiny_bert(tmp_path / "bert")),
        "lm": (write_sums(tmp_path / "a.jsonl", 8), write_tiny_model(tmp_path / "gpt", "gpt2")),
    }
    for (task, (data, base)), table in zip(bases.items(), ["word_embeddings", "wte"], strict=True):
        simulate(task, [data], model=str(base), clients=2, rounds=1, out=tmp_path / task)
        first = safetensors.torch.load_file(f"{base}/model.safetensors")
        (before,), (after,) = (
            [x for name, x in state.items() if table in name]
            for state in (first, weights(tmp_path / task))
        )
        assert after.equal(before)


def test_a_server_refuses_to_learn_embeddings_unasked(tmp_path):
    with pytest.raises(looseknit.UsageError, match=r'"0" is a table .* --embeddings learned'):
        serve(NextWord(), out=tmp_path, port=0)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(("choice", "changed"), [("frozen", "1"), ("learned", "012")])
def test_freezing_takes_the_layer_that_predicts_words_too(tmp_path, choice, changed):
    data = TensorDataset(torch.arange(16).view(8, 2), torch.arange(8))
    simulate(NextWord(), data, out=tmp_path, clients=2, rounds=1, embeddings=choice)
    torch.manual_seed(0)
    first, last = NextWord().build_model().state_dict(), weights(tmp_path)
    assert {name[0] for name in first if not first[name].equal(last[name])} == set(changed)


class Made(nn.Module):
    def __init__(self, layer, forward):
        super().__init__()
        self.layer, self._forward = layer, forward

    def forward(self, inputs):
        return self._forward(self.layer, inputs)


def check(model, inputs):
    examples = OwnExamples(TensorDataset(inputs, torch.zeros(len(inputs))), "rows")
    require_no_one_hot(model, examples, deployed=True)


def one_hot(ids):
    return nn.functional.one_hot(ids, 200).float()


@pytest.mark.parametrize("count", [8, 300])
def test_a_layer_over_words_is_refused_however_it_is_written(count):
    torch.manual_seed(count)
    ids = torch.multinomial(1 / torch.arange(1.0, 201), 6 * count, True).view(count, 6)
    bags, linear = one_hot(ids).sum(dim=1), nn.Linear(200, 4)
    for model, inputs in [
        (linear, bags),
        (linear, one_hot(ids[:, 0] % 3 * 50)),
        (linear, (bags - bags.mean(dim=0)) / (bags.std(dim=0) + 0.1)),
        (nn.Linear(250, 4), torch.cat([torch.randn(count, 50), bags], dim=1)),
        (linear, nn.functional.normalize(bags)),
        (Made(linear, lambda layer, x: layer(one_hot(x).mean(dim=1))), ids),
        (Made(linear, lambda layer, x: x @ layer.weight.T), bags),
        (Made(linear, lambda layer, x: torch.sparse.mm(x.to_sparse(), layer.weight.T)), bags),
        (torch.compile(linear, backend="eager"), bags),
        (nn.Sequential(nn.BatchNorm1d(200), linear), bags),
        (nn.Sequential(nn.LayerNorm(200), linear), bags),
        (nn.LSTM(200, 4, batch_first=True), one_hot(ids)),
        (nn.Conv1d(200, 4, 3), one_hot(ids).mT),
    ]:
        with pytest.raises(looseknit.UsageError, match=r"weight.* takes one-hot or bag-of-words"):
            check(model, inputs)


@pytest.mark.parametrize("count", [1, 8, 300])
def test_pixels_dense_inputs_and_dead_units_are_not_taken_for_words(count):
    from sklearn.datasets import load_digits

    torch.manual_seed(count)
    digits = torch.tensor(load_digits().images[:count]).float()
    framed = nn.functional.pad(digits, (10,) * 4).flatten(1)
    dying = nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 4))
    nn.init.constant_(dying[0].bias, -1)
    frozen = nn.Sequential(nn.Linear(200, 200).requires_grad_(False), nn.ReLU(), nn.Linear(200, 4))
    for model, inputs in [
        (nn.Linear(784, 4), framed),
        (nn.Linear(784, 4), (framed - 0.1) / 0.3),
        (nn.Linear(64, 4), digits.flatten(1) > 0),
        (nn.Linear(8, 4), torch.eye(8)[torch.randint(3, (count,))]),
        (dying, torch.randn(count, 64)),
        (frozen, one_hot(torch.randint(200, (count,)))),
    ]:
        check(model, inputs.float())


def test_a_simulation_warns_of_words_and_a_server_that_has_some_refuses(tmp_path, logged):
    class Bag(looseknit.Task):
        def build_model(self):
            return nn.Linear(200, 2)

    data = TensorDataset(one_hot(torch.arange(40)), torch.arange(40) % 2)
    simulate(Bag(), data, out=tmp_path / "a", clients=2, rounds=1)
    assert "takes one-hot or bag-of-words inputs" in logged.text
    with pytest.raises(looseknit.UsageError, match="takes one-hot or bag-of-words inputs"):
        serve(Bag(), val=data, out=tmp_path / "b", port=0)
