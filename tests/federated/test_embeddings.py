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
