"""Seeded schedules of faults against a job of three workers on two hosts. Partitions need root."""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import chaos_loop
import safetensors.torch
from markdown_table import print_table
from namespaces import Network, slow_network

ELASTIC = ["gossip", "adpsgd", "local", "diloco"]
STRATEGIES = ["gossip"] * 3 + ["adpsgd", *ELASTIC, "sgp", "osgp", "dpsgd", "allreduce"]
KINDS = ["kill"] * 4 + ["freeze", "thaw"] * 2 + ["leave", "stop", "kill launcher"]
PARTITIONS = ["cut", "blip"] * 2
CALLS = {"start-up": 8, "step": 90, "exchange": 90, "average": 15, "checkpoint": 8}
WORKERS_BY_HOST = (2, 1)
SECONDS = 240


def draw(seed: int, partitions: bool) -> dict:
    chance = random.Random(seed)
    faults = [
        dict(
            rank=chance.randrange(3),
            kind=chance.choice(KINDS + PARTITIONS * partitions),
            moment=(moment := chance.choice(list(chaos_loop.MOMENTS))),
            call=chance.randrange(CALLS.get(moment, 1)),
            seconds=chance.uniform(0.5, 6),
        )
        for _ in range(chance.randint(2, 4))
    ]
    return dict(
        strategy=chance.choice(STRATEGIES),
        balance=chance.random() < 0.5,
        restarts=chance.choice([0, 1, 2]),
        shared_disk=chance.random() < 0.5,
        faults=faults,
    )


def play(seed: int, partitions: bool, place: Path) -> tuple[str, list[dict]]:
    """How it ended, and the faults that struck. Raises if a promise is broken."""
    schedule = draw(seed, partitions)
    (place / "schedule.json").write_text(json.dumps(schedule))
    runs = [place / ("run" if schedule["shared_disk"] else f"run{host}") for host in range(2)]
    with slow_network(2) if partitions else contextlib.nullcontext() as network:
        codes = _run_hosts(schedule, place, runs, network)
    assert _gone(place), "a process was left behind"
    struck = [fault for i, fault in enumerate(schedule["faults"]) if (place / f"fault{i}").exists()]

    models = {file.read_bytes() for run in runs for file in run.glob("model.safetensors")}
    for model in map(safetensors.torch.load, models):
        chaos_loop.build().load_state_dict(model)
        assert all(tensor.isfinite().all() for tensor in model.values())
    assert len(models) <= 1, "the hosts wrote different models"
    assert models or 0 not in codes, "a launcher exited 0 with no model"
    assert codes[0] == 0 or not _must_finish(schedule, struck), "the survivors did not finish"
    if models:
        return "a model", struck
    saved = [run for run in runs if any(run.glob("checkpoints/*/worker*"))]
    first_step = chaos_loop.train((saved or runs)[0], schedule["strategy"], False, pace=0)
    assert bool(first_step) == bool(saved), "the checkpoint was not used"
    return "a checkpoint" if saved else "ended before its first checkpoint", struck


def _must_finish(schedule: dict, struck: list[dict]) -> bool:
    unharmed = {0, 1} - {fault["rank"] for fault in struck}
    fatal = any(
        fault["kind"] == "stop"
        or (fault["kind"] == "leave" and schedule["strategy"] not in ELASTIC[:2])
        or (fault["kind"] == "kill launcher" and fault["rank"] < WORKERS_BY_HOST[0])
        for fault in struck
    )
    # With two of three silent, the one that is left has no majority.
    silenced = {
        fault["rank"] for fault in struck if fault["kind"] in ("freeze", "cut", "thaw", "blip")
    }
    is_elastic = schedule["strategy"] in ELASTIC
    return not struck or (is_elastic and bool(unharmed) and not fatal and len(silenced) < 2)


def _run_hosts(schedule: dict, place: Path, runs: list[Path], network: Network | None) -> list[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = network.address(0) if network else "127.0.0.1"
        options = [f"--coordinator={address}:{probe.getsockname()[1]}", "--hosts=2"]
    options.append(f"--max-restarts={schedule['restarts']}")
    with contextlib.ExitStack() as stack:
        launchers = []
        for host, workers in enumerate(WORKERS_BY_HOST):
            command = [
                sys.executable,
                "-m",
                "looseknit",
                "launch",
                f"--workers={workers}",
                *options,
            ]
            command += [chaos_loop.__file__, str(place), str(runs[host])]
            log = stack.enter_context((place / f"host{host}.log").open("w"))
            command = network.command(host, command) if network else command
            launchers.append(stack.enter_context(subprocess.Popen(command, stderr=log)))
            stack.callback(launchers[-1].kill)
            while not Path(log.name).read_text() and launchers[-1].poll() is None:
                time.sleep(0.05)  # on one machine, the first to listen is the coordinator
        began, mended = time.monotonic(), set()
        while any(launcher.poll() is None for launcher in launchers):
            assert time.monotonic() - began < SECONDS, "it hangs"
            for index, fault in enumerate(schedule["faults"]):
                mark = place / f"fault{index}"
                if mark.exists() and time.time() - mark.stat().st_mtime > fault["seconds"]:
                    if index not in mended:
                        _mend(fault, int(mark.read_text()), network)
                    mended.add(index)
            time.sleep(0.1)
    return [launcher.returncode for launcher in launchers]


def _mend(fault: dict, pid: int, network: Network | None) -> None:
    if fault["kind"] == "thaw":
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
    elif fault["kind"] == "blip":
        host = int(fault["rank"] >= WORKERS_BY_HOST[0])
        subprocess.run(network.command(host, ["ip", "link", "set", "eth0", "up"]), check=True)


def _gone(place: Path) -> bool:
    def names_it(command_line: Path) -> bool:
        with contextlib.suppress(OSError):
            return f"{place}\0".encode() in command_line.read_bytes()
        return False

    for _ in range(20):
        if not any(map(names_it, Path("/proc").glob("[0-9]*/cmdline"))):
            return True
        time.sleep(0.1)
    return False


def _try(seed: int) -> tuple[str, list[dict]]:
    place = Path(tempfile.mkdtemp(prefix=f"chaos{seed}-"))
    try:
        outcome, struck = play(seed, os.geteuid() == 0, place)
        shutil.rmtree(place)
    except Exception as error:
        outcome, struck = f"FAILED: seed {seed}, {error!r}, see {place}", []
    print(seed, outcome, file=sys.stderr, flush=True)
    return outcome, struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=range(100))
    parser.add_argument("--at-once", type=int, default=3)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, and many processes share the cores
    with ProcessPoolExecutor(args.at_once, get_context("spawn")) as pool:
        results = list(pool.map(_try, args.seeds))
    outcomes = Counter(outcome for outcome, _ in results)
    print_table(["left behind", "schedules"], [[name, str(n)] for name, n in outcomes.items()])
    for key in ("kind", "moment"):
        print(dict(Counter(fault[key] for _, struck in results for fault in struck)))
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes))


if __name__ == "__main__":
    main()
