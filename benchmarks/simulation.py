"""Plays seeded schedules of faults against the shipped code, on a virtual clock.

python benchmarks/simulation.py                      # 10,000 schedules
python benchmarks/simulation.py --seed 17            # one, with its trace
python benchmarks/simulation.py --plant no-replay    # until that bug is caught
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import sys
import time
from collections import Counter

import torch
from simulated.planted import BUGS
from simulated.play import Play
from simulated.schedule import Schedule


def check(seed: int) -> tuple[str, Counter]:
    """The report if the schedule fails, and what happened in it."""
    play = Play(schedule := Schedule.drawn(seed))
    complaints, finishes = play.run(), play.finishes().values()
    counts = Counter(fault.kind for fault in schedule.faults)
    counts["schedules"], counts["schedules with 25 to 64 workers"] = 1, schedule.workers > 24
    counts["schedules that ended with a model"] = bool(finishes)
    counts["workers that rejoined"] = sum(finish.has_rejoined for finish in finishes)
    counts["virtual seconds"] = round(play.hosts.world.now)
    return play.report(complaints) if complaints else "", counts


def _own_core(cores: "multiprocessing.Queue[int]") -> None:
    """Threads that take turns hand over much faster on one core."""
    os.sched_setaffinity(0, {cores.get()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--seed", type=int, help="play this one alone, and print its trace")
    parser.add_argument("--plant", choices=BUGS, help="a bug, and stop when it is caught")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with BUGS[options.plant]() if options.plant else contextlib.nullcontext():
        if options.seed is not None:
            play = Play(Schedule.drawn(options.seed))
            print(play.report(complaints := play.run()))
            sys.exit(bool(complaints))
        gc.freeze()  # or each collection would walk all of torch
        context, totals, began = multiprocessing.get_context("fork"), Counter(), time.monotonic()
        cores, seeds = context.Queue(), range(options.first, options.first + options.schedules)
        for core in os.sched_getaffinity(0):
            cores.put(core)
        with context.Pool(len(os.sched_getaffinity(0)), _own_core, [cores]) as pool:
            for failure, counts in pool.imap(check, seeds, chunksize=4):
                totals += counts + Counter(failures=bool(failure))
                if failure:
                    print(failure, end="\n\n", flush=True)
                if failure and options.plant:
                    break
    for name, count in sorted(totals.items()):
        print(f"{count:>9,} {name}")
    print(f"{totals['failures']:,} failed, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(totals["failures"]) != bool(options.plant))


if __name__ == "__main__":
    main()
