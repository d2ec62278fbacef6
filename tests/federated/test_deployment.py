"""A server and its clients as real processes, over TLS on loopback."""

import contextlib
import hashlib
import json
import select
import socket
import socketserver
import ssl
import threading
from pathlib import Path

import httpx
import pytest
import torch
import trustme
from support.federation import (
    HOOKED,
    TASK,
    Started,
    assert_same_weights,
    weights,
    write_rows,
    write_sites,
)
from support.language import write_sums, write_tiny_model
from support.sparse import command, metrics, summary
from support.tables import write_patients
from support.texts import write_reviews
from support.workers import free_port, wait_until

from looseknit.federated import create_token
from looseknit.federated.messages import Payload

PLAIN = ["--no-secure", "--unit-tolerance=0"]


class Deployment:
    def __init__(self, folder):
        self.folder, self.run, self.port = folder, folder / "run", free_port()
        self.url, self.started = f"https://127.0.0.1:{self.port}", []
        self.data = dict(zip("abc", write_sites(folder), strict=True))
        self.tokens = {name: create_token(self.run, name) for name in "abc"}
        (authority := trustme.CA()).cert_pem.write_to_path(folder / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")

    def start(self, *arguments, **environment):
        log = self.folder / f"{len(self.started)}.log"
        self.started.append(Started(log, "fed", *arguments, "--device=cpu", **environment))
        return self.started[-1]

    def serve(self, *options, task=HOOKED):
        place = ["--port", self.port, "--cert", self.folder / "server.pem", "--out", self.run]
        return self.start("serve", task, *options, *place)

    def join(self, name, *options, task=HOOKED, pause_at=0, **environment):
        place = ["--ca-file", self.folder / "ca.pem", "--out", self.folder / name]
        environment |= dict(PAUSE_AT=pause_at, PAUSE=self.folder / f"{name}.paused")
        arguments = [
            self.url,
            self.data[name],
            *options,
            *place,
            *(["--task", task] if task else []),
        ]
        return self.start("join", *arguments, LOOSEKNIT_TOKEN=self.tokens[name], **environment)

    def paused(self, name):
        wait_until((flag := self.folder / f"{name}.paused").exists)
        return flag

    def simulated(self, *options, names="abc", task=TASK):
        arguments = [task, *map(self.data.get, names), *options, "--device=cpu"]
        command("fed", "simulate", *arguments, "--out", self.folder / "simulated")
        return self.folder / "simulated"

    def sent(self, name):
        log = self.folder / name / "sent.jsonl"
        return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []

    def http(self, token):
        trust = ssl.create_default_context(cafile=self.folder / "ca.pem")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        wait_until(lambda: "Listening" in self.started[0].said)
        return httpx.Client(
            base_url=self.url, verify=trust, headers=headers, trust_env=False, timeout=60
        )


@pytest.fixture
def deployment(tmp_path):
    yield (made := Deployment(tmp_path))
    for process in made.started:
        process.kill()


def test_a_server_that_is_killed_in_mid_round_still_gives_the_simulations_model(deployment):
    options = ["--algorithm=fedadam", "--rounds=4"]
    server = deployment.serve(*options)
    clients = [
        deployment.join(n, "--val", deployment.data[n], pause_at=5 * (n == "c")) for n in "abc"
    ]
    flag = deployment.paused("c")
    wait_until(lambda: ("update", 3) in [(s["phase"], s["round"]) for s in deployment.sent("a")])
    server.kill()
    flag.unlink()
    assert "Resuming after round 2" in deployment.serve(*options).ends()
    for client in clients:
        client.ends()
    assert_same_weights(deployment.run, deployment.simulated(*options, "--secure"))
    assert metrics(deployment.run, "clients") == [3] * 4
    assert_same_weights(deployment.run, deployment.folder / "b", tolerance=0)
    assert metrics(deployment.folder / "b", "round") == [1, 2, 3, 4]
    sent = deployment.sent("a")
    keys = {s["sha256"] for s in sent if (s["subject"], s["phase"]) == ("model", "keys")}
    assert len(keys) == 5


def test_three_hospitals_finish_privately_though_one_and_the_server_are_killed(
    deployment, tmp_path
):
    deployment.data = {n: write_patients(tmp_path / f"{n}.csv", 400, ord(n)) for n in "abc"}
    held, sample = (
        write_patients(tmp_path / "held.csv", 99),
        write_patients(tmp_path / "s.csv", 9, 1),
    )
    options = [
        "--sample",
        sample,
        "--dp-unit=example",
        "--dp-epsilon=8",
        "--rounds=4",
        "--timeout=4",
    ]

    def join(name):
        return deployment.join(name, "--val", held, "--max-epsilon=8", task=None)

    def has_sent(name, round):
        return any((s["phase"], s["round"]) == ("update", round) for s in deployment.sent(name))

    server, sites = deployment.serve(*options, task="table"), {name: join(name) for name in "abc"}
    wait_until(lambda: has_sent("c", 2))
    sites["c"].kill()  # no round can end without it, so the server too dies with rounds to go
    wait_until(lambda: has_sent("a", 2))
    server.kill()
    server, sites["c"] = deployment.serve(*options, task="table"), join("c")
    assert "Resuming after round" in server.ends()
    assert metrics(deployment.run, "clients") == [3] * 4
    for name, site in sites.items():
        site.ends()
        assert_same_weights(deployment.run, folder := tmp_path / name, tolerance=0)
        assert summary(folder)["auc"] > 0.85
        record = " ".join((folder / "record.txt").read_text().split())
        assert hashlib.sha256(deployment.data[name].read_bytes()).hexdigest() in record
        assert record.count(f'joined "{deployment.url}"') == 1 + (name == "c")
        assert record.count("The server says that it counted") == 4
        assert 7 < float(record.split("This run: ε = ")[1].split()[0]) <= 8
        fields = {field for line in deployment.sent(name) for field in line["fields"]}
        assert fields - {"withdrawn", "keys", "weight", "shares"} == {
            "masked parameters",
            "masked buffers",
        }
        kept = b"".join(file.read_bytes() for file in folder.iterdir() if file.is_file())
        assert deployment.tokens[name].encode() not in kept
        assert b"Surgery" not in kept


def test_a_client_that_dies_stalls_no_round_and_fetches_the_model_later(deployment):
    deployment.data["d"] = write_rows(deployment.folder / "d.txt", 44, seed=3)
    deployment.tokens["d"] = create_token(deployment.run, "d")
    server = deployment.serve("--rounds=4", "--timeout=2")
    clients = [deployment.join(name, pause_at=int(name == "d")) for name in "abcd"]
    deployment.paused("d")
    clients.pop().kill()
    assert "d has missed 3 rounds in a row" in server.ends()
    assert "has not reached d." in server.said
    for client in clients:
        client.ends()
    assert_same_weights(deployment.run, deployment.simulated("--rounds=4"), 1e-5)
    for process in (deployment.serve("--rounds=4", "--timeout=2"), deployment.join("d")):
        process.ends()
    assert_same_weights(deployment.run, deployment.folder / "d", tolerance=0)


@pytest.mark.parametrize("closing", ["--close-share=0.6", "--deadline=2"])
def test_a_client_that_lags_stalls_no_round_and_gets_the_final_model(deployment, closing):
    observer = create_token(deployment.run, "operator", observer=True)
    server = deployment.serve("--rounds=3", "--min-clients=3", "--timeout=8", closing, *PLAIN)
    clients = [deployment.join(name, pause_at=int(name == "c")) for name in "abc"]
    flag = deployment.paused("c")
    with deployment.http(observer) as http:
        wait_until(lambda: http.get("/status").json()["round"] == 3)
        status = http.get("/status").json()
        assert http.get("/v1/model").status_code == 403
    with deployment.http(deployment.tokens["a"]) as http:
        seen = http.get("/status").json()
    assert (seen.keys(), seen["sites"].keys()) == ({"state", "round", "rounds", "sites"}, {"a"})
    assert (status["keep_missing"], status["sites"]["c"]["connected"]) == (["c"], True)
    flag.unlink()
    for process in (*clients, server):
        process.ends()
    assert_same_weights(deployment.run, deployment.simulated("--rounds=3", names="ab"))
    assert_same_weights(deployment.run, deployment.folder / "c", tolerance=0)


def test_answers_that_are_repeated_old_or_wrong_do_not_count(deployment):
    server = deployment.serve("--rounds=2", "--min-clients=3", *PLAIN)
    with contextlib.ExitStack() as stack:
        a, b, c = (stack.enter_context(deployment.http(t)) for t in deployment.tokens.values())
        start, _, _ = (Payload.decode(http.get("/v1/model").content).tensors for http in (a, b, c))

        def work(number):
            wait_until(lambda: a.get("/v1/work").json().get("round") == number)
            return {"round": number, "step": a.get("/v1/work").json()["step"]}

        def upload(http, step, value, **spoilt):
            tensors = {name: torch.full(tensor.shape, value) for name, tensor in start.items()}
            body = Payload({"examples": 5, "loss": 1.0}, tensors | spoilt).encode()
            response = http.post("/v1/answer", params=step, content=body)
            return response.status_code, response.text

        first = work(1)
        assert [upload(a, first, 1.0)[0], upload(a, first, 9.0)[0]] == [200, 409]
        assert upload(b, first, 3.0)[0] == 200
        assert upload(c, first, float("nan")) == (422, "its 0.weight has NaN or infinity")
        second = work(2)
        assert upload(a, first, 9.0) == (409, "it is for round '1', and this is 2")
        assert a.post("/v1/answer", params=second, content=bytes(200_000)).status_code == 413
        assert (
            a.post("/v1/answer", params=second, content=iter([bytes(9000)] * 20)).status_code == 413
        )
        assert upload(b, second, 9.0, **{"3.bias": torch.zeros(1)})[0] == 422
        assert c.post("/v1/answer", params=second, content=b"junk").status_code == 422
        assert upload(a, second, 9.0)[0] == 200  # one of three is too few
        wait_until(lambda: work(2) != second)
        again = work(2)
        assert [upload(http, again, 1.0)[0] for http in (a, b, c)] == [200] * 3
        review, verdict = work(3), Payload({"far_worse": 0}).encode()
        for http in (a, b, c):
            http.post("/v1/answer", params=review, content=verdict)
        wait_until(lambda: "ended" in a.get("/v1/work").json())
        for http in (a, b, c):
            http.post("/v1/goodbye")
    said = server.ends()
    for words in ("c is refused: its 0.weight has NaN", "b is refused: its 3.bias is float32 [1]"):
        assert words in said
    torch.testing.assert_close(weights(deployment.run), {n: t + 3 for n, t in start.items()})


def test_a_missing_wrong_or_revoked_token_gets_nothing(deployment, capsys):
    deployment.serve()
    routes = ["/v1/plan", "/v1/model", "/v1/frozen", "/v1/work", "/v1/step", "/status"]
    with deployment.http(deployment.tokens["a"]) as http:
        assert {http.get(route).status_code for route in routes} == {200}
        assert 429 in (http.get("/v1/step").status_code for _ in range(9999))
    command("fed", "token", deployment.run, "a", "--revoke")
    command("fed", "token", deployment.run, "b")
    renewed, wrong = capsys.readouterr().out.strip(), "c" + deployment.tokens["a"][1:]
    for token in (None, "x", "../config.x", wrong, deployment.tokens["a"], deployment.tokens["b"]):
        with deployment.http(token) as http:
            answers = [*map(http.get, routes), http.post("/v1/answer"), http.post("/v1/goodbye")]
            assert {(r.status_code, r.text) for r in answers} == {(401, "The token is not valid.")}
    assert "refuses the token" in deployment.join("a").ends(code=2)
    stored = (deployment.run / "tokens" / "b.json").read_text()
    assert renewed[2:] not in stored
    assert hashlib.sha256(renewed.encode()).hexdigest() in stored


def test_a_client_sends_nothing_on_terms_that_are_not_its_own(
    deployment, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("no_proxy", "*")
    server = deployment.serve("--dp-noise=1", "--rounds=5", task=TASK)
    (other := tmp_path / "other.py").write_text(
        Path(TASK[:-5]).read_text().replace("16, 3", "16, 5")
    )
    (narrow := tmp_path / "narrow.txt").write_text("1 2 0\n" * 2)
    deployment.http(None).close()

    def refusal(data, *options):
        place = ["--ca-file", tmp_path / "ca.pem", "--out", tmp_path / "a", "--device=cpu"]
        token = f"--token={deployment.tokens['a']}"
        command("fed", "join", deployment.url, data, token, *place, *options, code=2)
        return capsys.readouterr().err

    for options, words in [
        (["--min-clients=4"], "would open sums of 3 sites"),
        (["--max-epsilon=5"], "would spend ε = 12"),
        ([], "--task file.py:object"),
        ([f"--task={other}:Rows"], 'they differ in "build_model"'),
        ([f"--task={other}:Rows", "--trust-task"], '"3.weight" is float32 [5, 16] here, and'),
    ]:
        assert words in refusal(deployment.data["a"], *options)
    assert "Check its columns and classes" in refusal(narrow, "--task", TASK)
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    assert "--ca-file" in refusal(narrow)
    assert deployment.sent("a") == []
    assert "a is refused: its task is not the server's" in server.said
    assert "a is refused: its data does not fit" in server.said


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTPS proxy that leads only to loopback."""

    def handle(self):
        port = int(self.rfile.readline().split()[1].rpartition(b":")[2])
        while self.rfile.readline().strip():
            pass
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            self.server.used = True
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            ends = {self.connection: far, far: self.connection}
            while data := (end := select.select(list(ends), [], [])[0][0]).recv(1 << 16):
                ends[end].sendall(data)


def test_text_needs_nothing_at_a_site_but_its_data_even_behind_a_proxy(deployment, tmp_path):
    command("fed", "token", deployment.run, "c", "--revoke")
    deployment.data = {n: write_reviews(tmp_path / f"{n}.csv", 16, ord(n)) for n in "abs"}
    options = [
        "--model=albert",
        "--vocab-size=99",
        "--max-length=6",
        "--truncation=cyclic",
        "--rounds=2",
        "--no-secure",
        "--embeddings=learned",
    ]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads, address = True, f"http://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        deployment.serve(deployment.data["s"], *options, task="text")
        deployment.join("a", task=None, HTTPS_PROXY=address)
        deployment.join("b", task=None)
        for process in deployment.started:
            process.ends()
        proxy.shutdown()
    assert proxy.used
    options += ["--server-data", deployment.data["s"]]
    assert_same_weights(deployment.run, deployment.simulated(*options, names="ab", task="text"))
    command("predict", tmp_path / "a", deployment.data["b"], "--out", tmp_path / "out.csv")


def test_sites_tune_a_language_model_and_send_only_its_adapters(deployment, tmp_path):
    command("fed", "token", deployment.run, "c", "--revoke")
    deployment.data = {n: write_sums(tmp_path / f"{n}.jsonl", 12, ord(n)) for n in "ab"}
    options = ["--model", write_tiny_model(tmp_path / "base", "gpt2"), "--lora=2", "--rounds=2"]
    options += ["--no-secure", "--sparse=0.5"]
    deployment.serve(*options, task="lm")
    for process in [deployment.started[0], *(deployment.join(n, task=None) for n in "ab")]:
        process.ends()
    simulated = deployment.simulated(*options, names="ab", task="lm")
    assert_same_weights(tmp_path / "a", simulated)
    size = sum(weight.nbytes for weight in weights(simulated).values())
    assert max(line["bytes"] for line in deployment.sent("a")) < size / 8


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["serve", TASK, "--host=0.0.0.0"], 2, "needs TLS"),
        (["serve", TASK, "--cert=nothing.pem"], 2, "cannot be used"),
        (["serve", TASK, "--port=0", "--patience=0.3"], 1, "0 clients are connected"),
        (["serve", TASK, "--port=0", "--dp-noise=1"], 2, "Make their tokens first"),
        (["serve", TASK, "--port=0", "--sparse=0.1"], 2, "--no-secure"),
        (["serve", TASK, "--port=0", "--min-clients=2"], 2, "of 3 or more"),
        (["serve", TASK, "--port=0", "--aggregate=median", "--patience=0.1"], 1, "plain updates"),
        (["serve", TASK, "--dp-noise=1", "--close-share=0.5"], 2, "Leave --close-share out"),
        (
            ["join", "http://127.0.0.1:PORT", "a", "--token=a.b", "--patience=0.3"],
            1,
            "not be reached",
        ),
        (["join", "http://127.0.0.1:PORT", "a", "--token=a.b", "--ca-file=x"], 2, "has no TLS"),
        (["join", "127.0.0.1:PORT", "a", "--token=a.b"], 2, "is not a URL"),
        (["join", "http://127.0.0.1:PORT", "a"], 2, "LOOSEKNIT_TOKEN"),
    ],
)
def test_a_mistake_or_a_silence_gets_one_message(tmp_path, capsys, arguments, code, words):
    arguments = [argument.replace("PORT", str(free_port())) for argument in arguments]
    command("fed", *arguments, "--out", tmp_path, code=code)
    assert words in capsys.readouterr().err
