"""What a federated round costs beyond training: against a plain loop, and against Flower.

python -m venv flower && flower/bin/pip install flwr==1.42.0
python benchmarks/federated.py flower    # needs root, for a namespace that has only loopback
python benchmarks/federated.py --only simulated trained    # needs neither
"""

import argparse
import contextlib
import copy
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import trustme
from idle_task import SIZES, Idle, Small
from markdown_table import print_table
from processes import LOOSEKNIT, measure, medians

from looseknit import federated

HERE = Path(__file__).resolve().parent
TASK = f"{HERE / 'idle_task.py'}:Idle"
IDLE = ["--local-epochs=0", "--device=cpu", "--overwrite"]
ROUNDS, FLOWER_ROUNDS = 40, 3
BATCH, RATE = 32, 0.01
_INSIDE = "LOOSEKNIT_BENCHMARK_IS_OFFLINE"


def seconds_a_round(run: Path) -> float:
    """The mean after the first, so that checkpoints count."""
    ends = [
        json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()
    ]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def plain_loop(clients: int) -> list[float]:
    """Each client copies the weights, and they are added up."""
    weights, own, ends = [torch.rand(n) for n in SIZES], [torch.empty(n) for n in SIZES], []
    for _ in range(ROUNDS):
        sums = [torch.zeros(size) for size in SIZES]
        for _ in range(clients):
            for total, mine, tensor in zip(sums, own, weights, strict=True):
                total.add_(mine.copy_(tensor), alpha=1 / clients)
        weights = sums
        ends.append(time.monotonic())
    return [statistics.mean(np.diff(ends))]


def simulated(folder: Path, clients: int) -> list[float]:
    options = dict(clients=clients, rounds=ROUNDS, local_epochs=0, device="cpu", overwrite=True)
    federated.simulate(Idle(), ["none"], out=folder / "simulated", **options)
    return [seconds_a_round(folder / "simulated")]


def plain_training(clients: int) -> list[float]:
    """FedAvg as one would write it by hand, with the optimizer that looseknit has by default."""
    inputs, targets = Small().read([], labelled=True).tensors
    model, ends = Small().build_model(), []
    own, shares = copy.deepcopy(model), torch.arange(len(targets)).chunk(clients)
    for _ in range(ROUNDS):
        sums = [torch.zeros_like(weights) for weights in model.parameters()]
        for share in shares:
            own.load_state_dict(model.state_dict())
            optimizer = torch.optim.SGD(own.parameters(), RATE, 0.9, 0, 1e-4, nesterov=True)
            for rows in share[torch.randperm(len(share))].split(BATCH):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(own(inputs[rows]), targets[rows]).backward()
                optimizer.step()
            for total, weights in zip(sums, own.parameters(), strict=True):
                total.add_(weights.detach(), alpha=1 / clients)
        model.load_state_dict(dict(zip(model.state_dict(), sums, strict=True)))
        ends.append(time.monotonic())
    return [statistics.mean(np.diff(ends))]


def simulated_training(folder: Path, clients: int) -> list[float]:
    options = dict(clients=clients, rounds=ROUNDS, batch_size=BATCH, lr=RATE, device="cpu")
    federated.simulate(Small(), ["none"], out=folder / "trained", overwrite=True, **options)
    return [seconds_a_round(folder / "trained")]


def simulated_memory(folder: Path, clients: int) -> list[float]:
    options = [f"--clients={clients}", "--rounds=2", *IDLE, "--out", folder / "simulated"]
    return [measure([*LOOSEKNIT, "fed", "simulate", TASK, "none", *options]).megabytes]


def deployed(folder: Path, secure: bool) -> list[float]:
    run, pem, trusted = folder / "server", folder / "server.pem", folder / "ca.pem"
    (authority := trustme.CA()).cert_pem.write_to_path(trusted)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    joining = [
        *LOOSEKNIT,
        "fed",
        "join",
        "https://127.0.0.1:8470",
        "none",
        "--task",
        TASK,
        *IDLE[1:],
    ]
    clients = [
        [
            *joining,
            "--ca-file",
            trusted,
            "--out",
            folder / n,
            "--token",
            federated.create_token(run, n),
        ]
        for n in "abc"
    ]
    options = [f"--rounds={ROUNDS}", *IDLE, "--cert", pem, "--out", run]
    options += ["--secure" if secure else "--no-secure"]
    measure([*LOOSEKNIT, "fed", "serve", TASK, *options], *clients)
    return [seconds_a_round(run)]


@contextlib.contextmanager
def flower_network(folder: Path, venv: Path) -> Iterator[dict[str, str]]:
    """A SuperLink and three SuperNodes, with no TLS, no authentication and no state on disk."""
    (folder / "config.toml").write_text(
        '[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:8000"\n'
        "insecure = true\n"
    )
    environment = os.environ | {
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        "FLWR_HOME": str(folder),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
    }
    commands = ["flower-superlink --insecure"]
    commands += [f"flower-supernode --insecure --port {9094 + n}" for n in range(3)]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "flower.log").open("a"))
        for command in commands:
            options = dict(env=environment, stdout=log, stderr=log, start_new_session=True)
            process = stack.enter_context(subprocess.Popen(command.split(), **options))
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        time.sleep(10)
        yield environment


def flower(folder: Path, venv: Path, secure: bool) -> list[float]:
    (times := folder / "times.json").unlink(missing_ok=True)
    config = f'sizes="{" ".join(map(str, SIZES))}" rounds={FLOWER_ROUNDS} times="{times}"'
    app = "flower_secure_app" if secure else "flower_app"
    with flower_network(folder, venv) as environment:
        command = ["flwr", "run", HERE / app, "--run-config", config, "--stream"]
        said = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    if not times.exists():
        raise RuntimeError((folder / "flower.log").read_text() + said.stdout + said.stderr)
    return [statistics.mean(np.diff(json.loads(times.read_text())))]


def compare(title: str, unit: str, runs: dict) -> None:
    """The first is the peer."""
    (peer, (theirs,)), *others = medians(runs).items()
    rows = [[peer, f"{theirs:.3g}", ""]]
    rows += [[name, f"{ours:.3g}", f"{ours / theirs:.3g}x"] for name, (ours,) in others]
    print_table([title, unit, "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "flower",
        type=lambda name: Path(name).resolve(),
        nargs="?",
        help="a virtual environment with Flower",
    )
    titles = ["simulated", "trained", "deployed", "secure", "memory"]
    parser.add_argument("--only", nargs="+", choices=titles, default=titles)
    arguments = parser.parse_args()
    deploys = {"deployed", "secure"} & set(arguments.only)
    if deploys and not arguments.flower:
        parser.error("name Flower's virtual environment, or choose other parts with --only")
    if deploys and _INSIDE not in os.environ:
        offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        os.execvpe("unshare", [*offline, sys.executable, *sys.argv], environment | {_INSIDE: "1"})
    with tempfile.TemporaryDirectory() as name:
        at = functools.partial(functools.partial, folder=Path(name))
        parts = {
            "simulated": {
                "plain loop": lambda: plain_loop(20),
                "looseknit": at(simulated, clients=20),
            },
            "trained": {
                "plain loop": lambda: plain_training(20),
                "looseknit": at(simulated_training, clients=20),
            },
            "deployed": {
                "Flower": at(flower, venv=arguments.flower, secure=False),
                "looseknit, --no-secure": at(deployed, secure=False),
            },
            "secure": {
                "Flower, SecAgg+": at(flower, venv=arguments.flower, secure=True),
                "looseknit": at(deployed, secure=True),
            },
            "memory": {f"{n:,} clients": at(simulated_memory, clients=n) for n in (20, 1000)},
        }
        for title, runs in parts.items():
            if title in arguments.only:
                compare(title, "peak MB" if title == "memory" else "seconds a round", runs)


if __name__ == "__main__":
    main()
