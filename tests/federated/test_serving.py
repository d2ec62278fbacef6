"""A server and its clients as threads of one process, on loopback."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.federation import TASK, Rows, assert_same_weights, weights
from support.sparse import metrics
from support.workers import free_port, wait_until
from torch import nn
from torch.utils.data import TensorDataset

import looseknit
from looseknit.federated import create_token, join, serve, simulate
from looseknit.federated.joining.connection import Connection

FORMATS = Path(__file__).with_name("formats")


class Line(looseknit.Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 999).requires_grad_(False), nn.Linear(999, 2))


def rows(name, factor=1.0):
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(ord(name)))
    return TensorDataset(inputs * factor, (inputs[:, 0] > 0).long())


class Consortium:
    def __init__(self, folder, pool):
        self.folder, self.run, self.port, self._pool = folder, folder / "run", free_port(), pool
        self.tokens = {name: create_token(self.run, name) for name in "abc"}

    def serve(self, **options):
        usual = dict(rounds=2, lr=0.001, patience=30, deadline=30, device="cpu", port=self.port)
        return self._pool.submit(serve, Line(), out=self.run, **usual | options)

    def join(self, name, factor=1.0, out=None, **options):
        options |= dict(token=self.tokens[name], out=self.folder / (out or name), device="cpu")
        url = f"http://127.0.0.1:{self.port}"
        return self._pool.submit(join, url, rows(name, factor), task=Line(), patience=20, **options)


@pytest.fixture
def consortium(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        yield Consortium(tmp_path, pool)


def finish(*parties):
    for party in parties:
        party.result(60)


def test_by_default_updates_are_masked_and_frozen_weights_cross_once(consortium, monkeypatch):
    fetched, request = [], Connection.request

    def noting(connection, route, *arguments, **query):
        fetched.append((route, len(body := request(connection, route, *arguments, **query))))
        return body

    monkeypatch.setattr(Connection, "request", noting)
    finish(consortium.serve(), *map(consortium.join, "abc"))
    frozen = weights(consortium.run)["0.weight"].nbytes
    assert [size > frozen for route, size in fetched if route == "frozen"] == [True] * 3
    assert max(size for route, size in fetched if route == "model") < frozen
    assert_same_weights(consortium.run, consortium.folder / "a", tolerance=0)
    sent = map(json.loads, (consortium.folder / "a/sent.jsonl").read_text().splitlines())
    fields = {field for line in sent if line["phase"] == "update" for field in line["fields"]}
    assert fields == {"masked parameters", "masked buffers"}

    finish(consortium.serve(rounds=3), *map(consortium.join, "abc"))
    assert metrics(consortium.run, "round") == [1, 2, 3]
    assert_same_weights(consortium.run, consortium.folder / "a", tolerance=0)


def test_a_site_in_other_units_is_caught_under_the_secure_sum(consortium, logged):
    server, others = consortium.serve(), [consortium.join(name) for name in "ab"]
    with pytest.raises(looseknit.UsageError, match=r"other units: its inputs are about \d+ times"):
        finish(consortium.join("c", factor=100))
    assert "c is refused: its data seems to be in other units" in logged.text
    assert not (consortium.run / "metrics.jsonl").exists()
    finish(consortium.join("c"), server, *others)
    assert metrics(consortium.run, "clients") == [3, 3]


def test_a_server_with_no_data_learns_from_its_sites_that_it_has_diverged(consortium):
    for party in [consortium.serve(rounds=1, outer_lr=1e6), *map(consortium.join, "abc")]:
        with pytest.raises(looseknit.LooseknitError, match="diverged"):
            finish(party)
    assert not list(consortium.folder.glob("*/model.safetensors"))


def test_a_minority_trains_nothing_and_two_sites_with_one_token_are_told(consortium, logged):
    server = consortium.serve(secure=False, timeout=4)
    first = consortium.join("a")
    with pytest.raises(looseknit.UsageError, match="does not use secure aggregation"):
        finish(consortium.join("b", require_secure=True))
    wait_until(lambda: (consortium.folder / "a/config.json").exists())
    twins = [first, consortium.join("a", out="twin")]
    wait_until(lambda: any(twin.done() for twin in twins))
    refused, kept = sorted(twins, key=lambda twin: not twin.done())
    assert "another site is using it" in str(refused.exception())
    wait_until(lambda: "Another site has tried this site's token" in logged.text)
    assert not (consortium.run / "metrics.jsonl").exists()
    finish(server, kept, *map(consortium.join, "bc"))


def test_a_round_that_fails_draws_other_clients(consortium, logged):
    options = dict(secure=False, clients_per_round=1, rounds=6)
    factors = {"a": 1, "b": 1, "c": float("nan")}
    finish(consortium.serve(**options), *map(consortium.join, factors, factors.values()))
    assert "begins again" in logged.text
    assert metrics(consortium.run, "clients") == [1] * 6


@pytest.mark.parametrize(
    ("names", "options", "words"),
    [("ab", {}, "takes 3 to 100 sites"), ("abc", dict(dp_noise=1, secure=False), "implies")],
)
def test_a_server_does_not_begin_without_its_secure_sum(tmp_path, names, options, words):
    for name in names:
        create_token(tmp_path, name)
    with pytest.raises(looseknit.UsageError, match=words):
        serve(TASK, out=tmp_path, port=0, **options)


def test_a_server_of_format_1_goes_on_with_two_sites_and_no_secure_sum(tmp_path):
    shutil.copytree(FORMATS / "1/served", run := tmp_path / "run")
    port, data = free_port(), {name: rows(name) for name in "ab"}
    with ThreadPoolExecutor(3) as pool:
        url, task = f"http://127.0.0.1:{port}", dict(task=Rows(), patience=20)
        finish(
            pool.submit(serve, Rows(), out=run, rounds=2, port=port, patience=30),
            *(
                pool.submit(
                    join, url, data[n], token=create_token(run, n), out=tmp_path / n, **task
                )
                for n in data
            ),
        )
    assert metrics(run, "seconds")[0] == 99  # its first round was not run again
    simulate(Rows(), data, out=tmp_path / "whole", rounds=2)
    assert_same_weights(run, tmp_path / "whole", tolerance=1e-5)


class Bag(looseknit.Task):
    def build_model(self):
        return nn.Linear(99, 2)


@pytest.mark.parametrize("embeddings", [None, "learned"])
def test_a_site_whose_inputs_are_words_stays_out_unless_that_is_accepted(tmp_path, embeddings):
    port, run = free_port(), tmp_path / "run"
    token, labels = create_token(run, "a"), torch.arange(40) % 2

    def site(inputs):
        place = dict(token=token, out=tmp_path / "a", task=Bag(), device="cpu", patience=60)
        join(f"http://127.0.0.1:{port}", TensorDataset(inputs, labels), **place)

    with ThreadPoolExecutor(1) as pool:
        options = dict(rounds=1, secure=False, patience=60, embeddings=embeddings, device="cpu")
        server = pool.submit(serve, Bag(), out=run, port=port, **options)
        if not embeddings:
            with pytest.raises(looseknit.UsageError, match=r'"weight" takes one-hot .* learned'):
                site(torch.eye(99)[:40])
            assert not (tmp_path / "a" / "record.txt").exists()
        site(torch.eye(99)[:40] if embeddings else torch.eye(99)[:40].cumsum(1).cumsum(0) / 99)
        assert server.result(60)["round"] == 1
