"""Runs a function in real worker processes, which find each other over loopback."""

import multiprocessing
import os
import pickle
import socket
import traceback
from pathlib import Path

import pytest

STRATEGIES = ["gossip", "sgp", "osgp", "dpsgd", "adpsgd", "local", "diloco", "allreduce"]

context = multiprocessing.get_context("forkserver")
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # the fork server ignores sys.path
context.set_forkserver_preload(["pytest", "looseknit.job", "support.preload"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def outcomes(size, function, *args, seconds=120, absent=()):
    """For each rank, what `function(rank, *args)` returned or raised; None for those `absent`."""
    port, pipes = free_port(), [context.Pipe(duplex=False) for _ in range(size)]
    processes = [
        context.Process(target=_work, args=(rank, size, port, sender, function, args))
        for rank, (_, sender) in enumerate(pipes)
    ]
    try:
        for process, (_, sender) in zip(processes, pipes, strict=True):
            process.start()
            sender.close()
        results = [None] * size
        for rank in set(range(size)) - set(absent):
            if not pipes[rank][0].poll(seconds):
                pytest.fail(f"worker {rank} hangs")
            results[rank] = pickle.loads(pipes[rank][0].recv_bytes())
        for rank in set(range(size)) - set(absent):
            processes[rank].join(seconds)
            assert processes[rank].exitcode == 0
        return results
    finally:
        for process in processes:
            process.kill()


def run_workers(size, function, *args, **options):
    results = outcomes(size, function, *args, **options)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        raise ExceptionGroup("workers failed", errors)
    return results


def _work(rank, size, port, sender, function, args):
    place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    try:
        result = function(rank, *args)
    except Exception as error:
        traceback.print_exc()
        result = error
    sender.send_bytes(pickle.dumps(result))
