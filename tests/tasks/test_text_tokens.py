"""How much of a text reaches the model."""

import random
import zlib
from pathlib import Path

import pytest
import tokenizers
import torch
from tokenizers import Tokenizer

from looseknit.errors import UsageError
from looseknit.tasks.text import models
from looseknit.tasks.text.corpus import Corpus
from looseknit.tasks.text.coverage import require_coverage
from looseknit.tasks.text.creation import create_text_task
from looseknit.tasks.text.encoder import Encoder
from looseknit.tasks.text.settings import TextSettings
from looseknit.tasks.text.vocabulary import wordpiece

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "##a", "好", "extraordinarily"]


def write(path, texts):
    path.write_text("".join(f"<<<{n % 2}>>>{text}\n" for n, text in enumerate(texts)))
    return [str(path)]


@pytest.fixture
def create(tmp_path):
    (vocab := tmp_path / "vocab.txt").write_text("\n".join(TOKENS))

    def create(public, private=(), begun=None, **options):
        settings = TextSettings(model="albert", vocab=str(vocab), **options)
        return create_text_task(settings, public, private, begun=begun)

    return create


def words(examples, index):
    return "".join(TOKENS[n] for n in examples[index][0].tolist() if n > 3)


class Counting:
    def __init__(self, tokenizer):
        self.tokenizer, self.sizes = tokenizer, []

    def encode_batch_fast(self, texts, **options):
        self.sizes += map(len, texts)
        return self.tokenizer.encode_batch_fast(texts, **options)


@pytest.mark.parametrize("kind", ["wordpiece", "bytes"])
@pytest.mark.parametrize(("head", "tail"), [(None, 0), (6, 0), (300, 0), (150, 150), (1, 1)])
def test_pieces_give_the_tokens_of_the_whole(kind, head, tail):
    tokenizer, chance = wordpiece(TOKENS), random.Random(0)
    if kind == "bytes":
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        ids = {token: n for n, token in enumerate([*alphabet, "Ġa"])}
        tokenizer = Tokenizer(tokenizers.models.BPE(ids, [("Ġ", "a")]))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    some = ["a", "baa", "c", "x", *["extraordinarily"] * 5]
    texts = [" ".join(chance.choices(some, k=count)) for count in (0, 3, 299, 301, 1800)]
    texts += ["好" * 2500 + "b", " " * 5000 + "a b"]
    for text, ids in zip(texts, Encoder(tokenizer, None).encode(texts, head, tail), strict=True):
        whole = tokenizer.encode(text, add_special_tokens=False).ids
        if head:
            del whole[head : len(whole) - tail if len(whole) > tail else 0]
        assert ids.tolist() == whole


def test_what_is_cut_off_is_never_tokenized():
    encoder = Encoder(wordpiece(TOKENS), None)
    encoder.tokenizer = counting = Counting(encoder.tokenizer)
    assert encoder.encode(["b " + "a " * 10**6 + "c"], 2, 2)[0].tolist() == [5, 4, 4, 6]
    assert sum(counting.sizes) < 10_000


def test_texts_are_read_whole_or_else_from_both_ends(tmp_path, create):
    short = write(tmp_path / "a.txt", ["a", "b"])
    later = write(tmp_path / "b.txt", ["b " + "a " * 400 + "c", "b " + "a " * 900 + "c"])
    assert words(create(short).read(later, labelled=True), 0) == "b" + "a" * 400 + "c"
    for task in (create(later), create([], short)):
        for examples in (task.read_training(later), task.read(later, labelled=False)):
            assert words(examples, 1) == "b" + "a" * 508 + "c"
    assert words(create(later, max_length=5).read_training(later), 1) == "baa"


def test_a_long_model_gets_the_length_of_the_data_but_not_of_clients(tmp_path, create, monkeypatch):
    monkeypatch.setitem(models.SMALL_ALBERT, "max_position_embeddings", 8192)
    data = write(tmp_path / "a.txt", ["a"] * 150 + ["a " * 700] * 9 + ["a " * 5000])
    assert (create(data).spec.max_length, create([], data).spec.max_length) == (702, 512)


@pytest.mark.parametrize("kind", ["bert", "roberta", "mpnet", "gpt2"])
def test_a_model_takes_its_most_tokens_and_no_more(kind):
    sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    architecture = sizes | dict(model_type=kind, vocab_size=9, max_position_embeddings=20)
    most, model = models.most_tokens(architecture), models.build(architecture, 2)
    model(torch.full((1, most), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, most + 1), 5))


@pytest.mark.parametrize(
    ("texts", "is_refused"),
    [
        (["电影很差 a"] * 60, True),
        (["a, ภาพยนตร์เรื่องนี้ดีมาก, b c"] * 20, True),
        (["a b c " * 9] * 600 + ["电影很差"] * 400, True),
        (["a b c 好 😀 a b c"] * 400, False),
        (["😀", "差"], False),
    ],
)
def test_a_tokenizer_that_knows_too_little_is_refused(tmp_path, create, texts, is_refused):
    task, data = create(write(tmp_path / "a.txt", "ab")), write(tmp_path / "site.txt", texts)
    if is_refused:
        with pytest.raises(UsageError, match=r"site.txt, line \d+: .* Choose a --model"):
            task.read_training(data)
    else:
        assert len(task.read_training(data)) == len(texts)


@pytest.mark.parametrize("kind", ["unigram", "dropping"])
def test_other_tokenizers_that_know_too_little_are_refused(kind):
    unigram = tokenizers.models.Unigram([("<unk>", 0.0), ("a", -1.0)], unk_id=0)
    model = unigram if kind == "unigram" else tokenizers.models.BPE({"a": 0}, [])
    encoder = Encoder(Tokenizer(model), None)
    require_coverage(encoder, [Corpus(Path("a"), ["aaa"] * 99, None, str)])
    with pytest.raises(UsageError, match="75%"):
        require_coverage(encoder, [Corpus(Path("a"), ["axyz"] * 99, None, str)])


def test_a_run_of_the_first_release_resumes_with_its_defaults(tmp_path, create):
    data = write(tmp_path / "a.txt", texts := ["it's 差" * 200, 'a "b" ' * 600])
    begun = create(data, max_length=64).describe()
    assert (task := create(data, begun=begun)).describe() == begun
    assert task.read_training(data).checksum() == zlib.crc32(
        ascii([[text.strip() for text in texts], [0, 1]]).encode()
    )
