"""`train lm`, and what uses its runs, against Transformers reading one document at a time."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.federation import assert_same_weights, weights
from support.language import (
    RHYMES,
    TINY,
    json_lines,
    rhymes,
    sums,
    write,
    write_rhymes,
    write_sums,
    write_tiny_model,
)
from support.sparse import command, summary
from support.workers import run_workers

import looseknit
from looseknit.tasks.lm.sampling import probabilities
from looseknit.tasks.lm.settings import Sampling

FORMAT_1 = Path(__file__).with_name("formats") / "1-lm"


def train(run, *arguments, code=0):
    command("train", "lm", *arguments, "--out", run, "--device=cpu", code=code)
    return run


def evaluated(run, data, capsys):
    capsys.readouterr()
    command("evaluate", run, data, "--json")
    return json.loads(capsys.readouterr().out)


def exported(run, out):
    command("export", run, "--to=transformers", "--out", out)
    return opened(out)


def opened(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def assert_scores_are_of(scores, model, tokenizer, records):
    nats = tokens = size = 0
    for record in records:
        text = record.get("completion") or record["text"]
        given = tokenizer(record.get("prompt", "")).input_ids or [tokenizer.eos_token_id]
        wanted = [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        ids, labels = torch.tensor([given + wanted]), torch.tensor([[-100] * len(given) + wanted])
        nats += model(ids, labels=labels).loss.item() * len(wanted)
        tokens, size = tokens + len(wanted), size + len(text.encode())
    expected = nats / tokens, math.exp(nats / tokens), nats / math.log(2) / size
    found = scores["loss"], scores["perplexity"], scores["bits_per_byte"]
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def poet(tmp_path_factory):
    data = write_rhymes(tmp_path_factory.mktemp("poet") / "a.jsonl", 60)
    return train(data.with_name("run"), data, *TINY, "--steps=100", "--lr=0.015")


def test_a_model_from_scratch_learns_and_exports_as_it_is(poet, tmp_path, capsys):
    scores = evaluated(poet, write_rhymes(tmp_path / "a.jsonl", 20, seed=1), capsys)
    assert math.log2(3) / 23 < scores["bits_per_byte"] < 0.3  # only the choice of rhyme is open
    model, tokenizer = exported(poet, tmp_path / "out")
    assert_scores_are_of(scores, model, tokenizer, [{"text": text} for text in rhymes(20, seed=1)])
    ids = torch.tensor(tokenizer(" ".join(RHYMES)).input_ids)
    ours = looseknit.load(poet)._trained._model(torch.stack([ids, torch.arange(len(ids))], 1)[None])
    torch.testing.assert_close(ours, model(ids[None]).logits)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt2", []), ("gpt2", ["--lora=2"]), ("llama", ["--lora=2"]), ("bloom", [])],
)
def test_a_pretrained_model_is_tuned_on_completions(kind, options, tmp_path, capsys):
    base, data = write_tiny_model(tmp_path / "base", kind), write_sums(tmp_path / "a.jsonl", 12)
    options = [data, "--model", base, *options, "--context=32", "--activation-checkpointing"]
    before = summary(train(tmp_path / "still", *options, "--steps=1", "--lr=1e-12"))
    assert_scores_are_of(before, *(first := opened(base)), sums(12))
    run = train(tmp_path / "run", *options, "--steps=5", "--lr=0.01")
    shutil.rmtree(base)  # the run folder is enough
    scores = evaluated(run, data, capsys)
    assert scores["loss"] < before["loss"] - 0.1
    model, tokenizer = exported(run, tmp_path / "out")
    assert_scores_are_of(scores, model, tokenizer, sums(12))
    embeddings = (one.get_input_embeddings().weight for one in (model, first[0]))
    assert torch.equal(*embeddings) == ("--lora=2" in options)
    assert_greedy_text_is_of(run, model, tokenizer, "3 and")


def assert_greedy_text_is_of(run, model, tokenizer, prompt):
    given = tokenizer(prompt, return_tensors="pt")
    spare = list(range(len(tokenizer), model.config.vocab_size)) or None
    ids = model.generate(**given, max_new_tokens=12, do_sample=False, suppress_tokens=spare)[0]
    whole = tokenizer.decode(ids).removesuffix(tokenizer.eos_token)
    expected = whole.split(prompt, 1)[1].rstrip("\ufffd")  # half a character is not written
    assert looseknit.load(run).generate(prompt, max_tokens=12, temperature=0) == expected


def test_generate_goes_on_from_the_prompt(poet, tmp_path, capsys):
    command("generate", poet, "the cat", "--temperature=0")
    assert capsys.readouterr().out == " sat on the mat.\n"
    assert_greedy_text_is_of(poet, *exported(poet, tmp_path / "out"), "a frog is")
    model = looseknit.load(poet)
    assert model.generate("a frog is " * 40, temperature=0) == model.generate(
        "a frog is " * 50, temperature=0
    )
    wild = [model.generate("", temperature=99, top_p=1, seed=seed) for seed in (0, 0, 1)]
    assert wild[0] == wild[1] != wild[2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(temperature=1, top_p=1), [1, 4, 3, 2]),
        (dict(temperature=0.5, top_p=1), [1, 16, 9, 4]),
        (dict(temperature=1, top_p=0.75), [0, 4, 3, 2]),
        (dict(temperature=1, top_k=2), [0, 4, 3, 0]),
        (dict(temperature=0), [0, 1, 0, 0]),
    ],
)
def test_sampling_keeps_the_likeliest_in_proportion(options, expected):
    chances = probabilities(torch.tensor([1.0, 4, 3, 2]).log(), Sampling(**options))
    assert (chances / chances.sum() * sum(expected)).tolist() == pytest.approx(expected, rel=1e-5)


def test_ways_to_save_memory_give_the_same_model(tmp_path):
    usual = [write_sums(tmp_path / "a.jsonl", 50), *TINY, "--steps=4", "--optimizer=sgd"]
    plain = train(tmp_path / "plain", *usual)
    parts = ["--batch-size=2", "--accumulate=4", "--activation-checkpointing"]
    assert_same_weights(train(tmp_path / "parts", *usual, *parts), plain)
    coarse = summary(train(tmp_path / "bf16", *usual, "--precision=bf16"))["loss"]
    assert 0 < abs(coarse - summary(plain)["loss"]) < 0.01


def train_as_worker(rank, *arguments):
    train(*arguments)


def test_two_workers_that_accumulate_take_the_steps_of_one_large_batch(tmp_path):
    usual = [write_sums(tmp_path / "a.jsonl", 50), *TINY, "--steps=12", "--optimizer=sgd"]
    parts = ["--batch-size=2", "--accumulate=2", "--strategy=allreduce"]
    run_workers(2, train_as_worker, tmp_path / "two", *usual, *parts)
    assert_same_weights(tmp_path / "two", train(tmp_path / "one", *usual, "--batch-size=8"))


def test_it_trains_on_each_device(tmp_path, device):
    data = [write_rhymes(tmp_path / "a.txt", 40), *TINY, "--vocab-size=257", "--steps=30"]
    command("train", "lm", *data, "--device", device, "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["bits_per_byte"] < 3.5  # its letters alone take 4


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_run_resumes_to_the_same_model_but_not_on_other_text(tmp_path, capsys, is_pretrained):
    model = (
        ["--lora=2", "--model", write_tiny_model(tmp_path / "base", "gpt2")]
        if is_pretrained
        else TINY
    )
    data = write_rhymes(tmp_path / "a.txt", 40)
    run = train(tmp_path / "run", data, *model, "--steps=10", "--checkpoint-seconds=1e-9")
    (whole := tmp_path / "whole").mkdir()
    shutil.move(run / "model.safetensors", whole)
    for later in sorted((run / "checkpoints").iterdir())[1:]:
        shutil.rmtree(later)
    write_rhymes(data, 40, seed=1)
    command("resume", run, code=2)
    assert "The data has changed" in capsys.readouterr().err
    write_rhymes(data, 40)
    command("resume", run)
    assert_same_weights(run, whole, tolerance=0)


def test_held_out_files_reach_neither_the_weights_nor_the_vocabulary(tmp_path, capsys):
    alone = write_rhymes(tmp_path / "data/poems.txt", 20)
    write(tmp_path / "data/test.txt", "zebra " * 50)
    run = train(tmp_path / "run", tmp_path / "data", *TINY, "--steps=2")
    assert f"Held out by name: {tmp_path}/data/test.txt" in capsys.readouterr().err
    assert_same_weights(run, train(tmp_path / "alone", alone, *TINY, "--steps=2"), tolerance=0)
    scores = evaluated(run, tmp_path / "data/test.txt", capsys)
    assert scores == pytest.approx({name: summary(run)[name] for name in scores})
    command("report", run, "--out", page := tmp_path / "report.html")
    assert "bits_per_byte" in page.read_text() and "step 2" in page.read_text()


def test_a_federations_vocabulary_is_of_the_servers_own_text_alone(tmp_path):
    for name in ("oslo", "lima"):
        write(tmp_path / f"sites/{name}.txt", "zebra " * 30)
    val, own = write(tmp_path / "sites/val.txt", "zulu " * 9), write_rhymes(tmp_path / "a.txt", 9)
    for number, more in enumerate([[], ["--val", val], ["--server-data", own]]):
        options = [*TINY, *more, "--rounds=1", "--out", run := tmp_path / str(number)]
        command("fed", "simulate", "lm", tmp_path / "sites", *options)
        tokens = json.loads((run / "tokenizer.json").read_text())["model"]["vocab"]
        assert [token for token in tokens if "z" in token] == ["z"]
        assert ("the" in tokens) == (own in more)


def test_a_federation_parted_by_a_field_tunes_adapters_alone(tmp_path, capsys):
    records = [record | {"site": "abc"[n % 3]} for n, record in enumerate(sums(12))]
    data, base = write(tmp_path / "a.jsonl", json_lines(records)), tmp_path / "base"
    options = ["--model", write_tiny_model(base, "gpt2"), "--lora=2", "--partition-by=site"]
    command("fed", "simulate", "lm", data, *options, "--rounds=2", "--out", run := tmp_path / "run")
    assert "3 clients" in capsys.readouterr().err
    assert all(weight.any() for name, weight in weights(run).items() if "lora_B" in name)
    assert_scores_are_of(summary(run), *exported(run, tmp_path / "out"), records)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a --lora=4", "--lora adapts a pretrained model"),
        ("a --model=gpt2 --width=64", "--width is for --model gpt"),
        ("a --model=gpt2 --context=49", "takes 48 at most"),
        ("a --model=bert", "sees the tokens that it is to predict"),
        ("a --model=opt", "has more tokens than embeddings"),
        ("a --vocab=a/1.txt", "is not a tokenizer.json"),
        ("a --text=body", "--text is for JSON Lines and Parquet"),
        ("a --val=a/2.txt", "2.txt is in both DATA and --val"),
        ("b", "test.txt is named for testing"),
    ],
)
def test_a_mistake_is_named(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("a/1", "a/2", "b/val", "b/test"):
        write_rhymes(tmp_path / f"{name}.txt", 4)
    for kind in (kind for kind in ("gpt2", "bert", "opt") if kind in options):
        write_tiny_model(tmp_path / kind, kind)
    train("run", *options.split(), code=2)
    assert message in capsys.readouterr().err


def test_predict_and_generate_point_to_each_other(poet, tmp_path, capsys):
    data = write_rhymes(tmp_path / "a.txt", 2)
    command("predict", poet, data, "--out", tmp_path / "a.csv", code=2)
    assert "looseknit generate" in capsys.readouterr().err
    command("generate", FORMAT_1.with_name("1"), "a", code=2)
    assert "is not a language model" in capsys.readouterr().err
    command("generate", poet, "caf\udce9", code=2)
    assert "is not UTF-8" in capsys.readouterr().err


def test_the_first_format_scores_and_writes_as_it_did(tmp_path, capsys):
    scores = evaluated(FORMAT_1, write_rhymes(tmp_path / "a.jsonl", 60), capsys)
    assert scores == pytest.approx({name: summary(FORMAT_1)[name] for name in scores}, rel=1e-3)
    assert looseknit.load(FORMAT_1).generate("the cat", temperature=0) == " sat on the mat."
