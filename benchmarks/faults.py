"""What real signals cost `gossip` and torchft, on four hosts at 100 Mbit/s. Needs root."""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import safetensors.torch
import torch
from fashion_loop import cnn, read
from markdown_table import print_table
from namespaces import slow_network

WORKERS, VICTIM, SEEDS = 4, 2, (0, 1, 2)
LOOP = str(Path(__file__).with_name("faults_loop.py"))
EPOCHS, SECONDS_BETWEEN_KILLS = 2, 15
# Far below its defaults, so that it notices a loss within one step.
LIGHTHOUSE = "--min_replicas 1 --join_timeout_ms 500 --quorum_tick_ms 10 --heartbeat_timeout_ms 400"


@dataclass
class Job:
    place: Path
    processes: list[subprocess.Popen]

    def steps(self, rank: int) -> list[float]:
        files = self.place.glob(f"steps-{rank}-*")
        return sorted(float(line) for file in files for line in file.read_text().split())

    def signal(self, rank: int, number: int) -> None:
        newest = max(self.place.glob(f"steps-{rank}-*"), key=lambda file: file.stat().st_mtime)
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(newest.name.split("-")[-1]), number)

    def watch(self, seconds: float) -> list[list[float]]:
        """The gaps between the steps of each worker but the victim, over the next `seconds`."""
        began = time.time()
        time.sleep(seconds)
        ended, gaps = time.time(), []
        for rank in set(range(WORKERS)) - {VICTIM}:
            pairs = itertools.pairwise([*self.steps(rank), ended])
            gaps.append([later - earlier for earlier, later in pairs if later > began])
        return gaps

    def stall_ms(self, number: int, seconds: float) -> float:
        self.signal(VICTIM, number)
        return 1000 * max(map(max, self.watch(seconds)))

    def step_ms(self, seconds: float) -> float:
        return 1000 * seconds * (WORKERS - 1) / sum(len(gaps) - 1 for gaps in self.watch(seconds))

    def runs_on(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self.processes[0].wait(seconds):
                raise SystemExit("The job failed.")
            return False
        return True


@contextlib.contextmanager
def running(data: Path, torchft: bool, *options: str) -> Iterator[Job]:
    with (
        tempfile.TemporaryDirectory() as place,
        slow_network(WORKERS, mbit=100) as network,
        contextlib.ExitStack() as stack,
    ):
        job, coordinator = Job(Path(place), []), f"{network.address(0)}:29500"

        def start(host: int, command: list[str]) -> None:
            environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}
            environment |= {"RANK": str(host), "TORCHFT_LIGHTHOUSE": f"http://{coordinator}"}
            process = subprocess.Popen(network.command(host, command), env=environment)
            job.processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        if torchft:
            lighthouse = Path(sys.executable).with_name("torchft_lighthouse")
            start(0, [str(lighthouse), "--bind", coordinator, *LIGHTHOUSE.split()])
        for host in range(WORKERS):
            loop = [LOOP, str(data), place, *options]
            launch = f"-m looseknit launch --coordinator {coordinator} --hosts {WORKERS}".split()
            launch += ["--max-restarts=100"] * any("--epochs" in option for option in options)
            own = [*loop, f"--address={network.address(host)}"] if torchft else [*launch, *loop]
            start(host, [sys.executable, *own])
        deadline = time.monotonic() + 300
        while min(len(job.steps(rank)) for rank in range(WORKERS)) < 10:
            if time.monotonic() > deadline or any(p.poll() is not None for p in job.processes):
                raise SystemExit("The job did not start.")
            time.sleep(0.5)
        yield job


def stalls(data: Path) -> dict[str, float]:
    figures = {}
    with running(data, False) as job:
        figures["gossip, ms a step"] = job.step_ms(8)
        (job.place / f"slow{VICTIM}").touch()
        figures["gossip, ms a step beside a worker 3x slower"] = job.step_ms(8)
        (job.place / f"slow{VICTIM}").unlink()
        # Long enough for the others to give it up, and to link up anew.
        figures["gossip, ms of stall after a freeze"] = job.stall_ms(signal.SIGSTOP, 13)
        figures["gossip, ms of stall after the thaw"] = job.stall_ms(signal.SIGCONT, 5)
        figures["gossip, ms of stall after a kill"] = job.stall_ms(signal.SIGKILL, 5)
    with running(data, True) as job:
        figures["torchft, ms a step"] = job.step_ms(5)
        figures["torchft, ms of stall after a kill"] = job.stall_ms(signal.SIGKILL, 8)
    return figures


def whole_run(data: Path, seed: int, kills: bool) -> dict[str, float]:
    with running(data, False, f"--epochs={EPOCHS}", f"--seed={seed}") as job:
        for victim in itertools.cycle(range(WORKERS)):
            if not job.runs_on(SECONDS_BETWEEN_KILLS):
                break
            if kills:
                job.signal(victim, signal.SIGKILL)
        steps = sorted(step for rank in range(WORKERS) for step in job.steps(rank))
        model, (images, labels) = cnn().eval(), read(data, "t10k")
        model.load_state_dict(safetensors.torch.load_file(job.place / "run/model.safetensors"))
    with torch.no_grad():
        guesses = torch.cat([model(chunk).argmax(1) for chunk in images.split(100)])
    name = f"a kill every {SECONDS_BETWEEN_KILLS} s" if kills else "no faults"
    return {
        f"{name}: batches": len(steps),
        f"{name}: batches a second": len(steps) / (steps[-1] - steps[0]),
        f"{name}: accuracy, %": 100 * (guesses == labels).float().mean().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's four files")
    data, runs = parser.parse_args().data, []
    for seed in SEEDS:
        runs.append(stalls(data) | whole_run(data, seed, False) | whole_run(data, seed, True))
        print(runs[-1], file=sys.stderr, flush=True)
    rows = []
    for name in runs[0]:
        values = [run[name] for run in runs]
        rows.append([name, f"{median(values):.2f}", f"{min(values):.2f} to {max(values):.2f}"])
    print_table(["figure", "median", "range"], rows)


if __name__ == "__main__":
    main()
