"""From files to windows of tokens."""

import gzip
import itertools
import json
import random
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest
from support.language import RHYMES, json_lines, rhymes, write, write_rhymes
from tokenizers import Tokenizer, models, pre_tokenizers

from looseknit.errors import UsageError
from looseknit.tasks.lm.corpus import CorpusFiles, Passage
from looseknit.tasks.lm.packing import segments_of
from looseknit.tasks.lm.vocabulary import END, Vocabulary, learn_vocabulary
from looseknit.tasks.lm.windows import TokenWindows

RECORDS = json_lines({"id": n, "text": text} for n, text in enumerate(RHYMES))


def vocabulary_of(texts, size):
    return Vocabulary(learn_vocabulary(map(Passage, texts), size), {}, "")


def texts_in(path, **options):
    return [passage.text for passage in CorpusFiles([path], **options).passages()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", RECORDS),
        ("a.txt", RECORDS),
        ("a.json", "\ufeff" + RECORDS.replace("\n", "\r\n\r\n").rstrip()),
        ("a.ndjson", RECORDS.replace('"text"', '"Text "') + '{"text": ""}'),
        ("a.jsonl.gz", gzip.compress(RECORDS.encode(), mtime=0)),
    ],
    ids=range(5),
)
def test_json_lines_are_read_however_they_were_saved(tmp_path, name, content):
    assert texts_in(write(tmp_path / name, content)) == RHYMES


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_plain_text_is_one_document_with_plain_line_endings(tmp_path, ending):
    assert texts_in(write(tmp_path / "a", "\ufeff" + ending.join(RHYMES))) == ["\n".join(RHYMES)]


def test_parquet_gives_its_text_or_the_fields_that_are_named(tmp_path):
    table = pa.table({"text": RHYMES, "title": list("abc"), "picture": [b"\xff"] * 3})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet", row_group_size=2)
    assert texts_in(path) == RHYMES
    assert texts_in(path, text=["title", "text"])[1] == f"b\n{RHYMES[1]}"
    with pytest.raises(UsageError, match=r'a\.parquet, row 1: "picture" is b'):
        texts_in(path, text=["picture"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "a.txt, line 3: it is not UTF-8"),
        ("a.txt", b"line\n" * 300_000 + b"\0", "a.txt, line 300001: it is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "a.txt is UTF-16"),
        ("a.txt", " \n", "There is no text in"),
        ("a.csv", "text\none\n", "a.csv is a table"),
        ("a.parquet", "one", "a.parquet is damaged"),
        ("a.jsonl", RECORDS.encode() + b'{"text": "\xe9"}', "a.jsonl, line 4: it is not UTF-8"),
        ("a.jsonl", RECORDS + '{"text": "cut', "a.jsonl, line 4: "),
        ("a.jsonl", RECORDS + '{"text": null}', 'line 4: "text" is null'),
        ("a.jsonl", RECORDS + '{"text": 7}', 'line 4: "text" is 7'),
        ("a.jsonl", RECORDS + '{"text": "\\ud83d"}', 'line 4: "text" has half'),
        ("a.jsonl", RECORDS + '{"body": "a"}', 'line 4: there is no "text" among "body"'),
        ("a.jsonl", '{"prompt": "a"}', 'line 1: there is no "completion"'),
        ("a.jsonl", RECORDS + '{"prompt": "a", "completion": "b"}', "line 4 has a prompt"),
    ],
    ids=range(14),
)
def test_bad_text_gets_its_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        texts_in(write(tmp_path / name, content))


def test_a_completion_has_the_tokens_that_it_has_after_its_prompt():
    tokens = [END, "▁", "a", "b", "▁b", "aa"]
    merges = [("▁", "b"), ("a", "a")]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()  # as in Llama 2 and Mistral
    passages = [Passage("b", prompt="a"), Passage(" b", prompt="a"), Passage("a", prompt="a")]
    segments = segments_of(passages, Vocabulary(tokenizer.to_str(), {}, ""), 8)
    completions = [[tokens[n] for n in one.ids[one.given : -1]] for one in segments]
    assert completions == [["b"], ["▁b"], ["▁", "a"]]


def test_a_vocabulary_is_the_same_in_any_order_and_codes_any_text():
    texts = [" ".join(map("".join, itertools.permutations(word))) for word in ("abcd", "wxyz")]
    one, other = vocabulary_of(texts, 280), vocabulary_of(texts[::-1], 280)  # most counts tie
    assert one.saved == other.saved and one.size == 280
    (seen, unseen) = one.encode([texts[0], odd := "\t电影 🙂\r\n  x\u0301"])
    assert len(seen) < 0.8 * len(texts[0]) and one.tokenizer.decode(unseen) == odd


@pytest.mark.parametrize("context", [2, 7, 64])
def test_each_token_is_a_target_once_and_a_prompts_never(tmp_path, context):
    chance, vocabulary = random.Random(context), vocabulary_of([], 257)
    sizes = [(chance.randrange(90), chance.randrange(90)) for _ in range(40)]
    records = [{"prompt": "p" * a, "completion": "é" * b} for a, b in sizes]
    path = write(tmp_path / "a.jsonl", json_lines(records))
    targets, weight, size = [], 0, 0
    for _, rows in (windows := TokenWindows(CorpusFiles([path]), vocabulary, context)):
        targets += rows[rows[:, 1] > 0, 0].long().tolist()
        weight, size = weight + rows[:, 1].sum(), size + rows[:, 2].sum()
    (expected,) = vocabulary.encode(["".join(record["completion"] + END for record in records)])
    assert sorted(targets) == sorted(expected)
    assert (weight, size) == pytest.approx((len(windows), 2 * sum(b for _, b in sizes)))


def test_short_documents_share_windows(tmp_path):
    vocabulary, path = vocabulary_of(RHYMES * 2, 300), write_rhymes(tmp_path / "a.jsonl", 300)
    tokens = sum(len(ids) + 2 for ids in vocabulary.encode(rhymes(300)))
    assert len(TokenWindows(CorpusFiles([path]), vocabulary, 128)) < 1.1 * tokens / 128


def test_a_long_document_has_the_tokens_that_it_has_whole(tmp_path):
    vocabulary, path = vocabulary_of(RHYMES * 2, 300), write_rhymes(tmp_path / "a.txt", 2000)
    passages = list(CorpusFiles([path]).passages())
    assert len(passages) > 2
    found = [id for segment in segments_of(passages, vocabulary, 50) for id in segment.ids[1:]]
    assert [found] == vocabulary.encode(["\n".join(rhymes(2000)) + END])


def test_reading_holds_little_of_a_large_file(tmp_path):
    path = write(tmp_path / "a.txt", b"one long line " * 2_000_000)
    tracemalloc.start()
    size = sum(len(passage.text) for passage in CorpusFiles([path]).passages())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == path.stat().st_size > 4 * peak


def test_a_file_that_changes_is_read_again(tmp_path):
    vocabulary, path = vocabulary_of([], 257), tmp_path / "a.jsonl"
    for text in ("one", "three"):
        write(path, json.dumps({"text": text}))
        assert TokenWindows(CorpusFiles([path]), vocabulary, 8).totals.bytes == len(text)
