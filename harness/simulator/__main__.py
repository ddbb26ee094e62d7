import argparse
import logging
import multiprocessing
import sys
from functools import partial

from simulator.seeds import MODES, run_seed


def outcome_of(mode, seed):
    try:
        world = run_seed(mode, seed)
    except Exception as error:
        return seed, repr(error), 0, 0, 0, 0
    counts = map(len, (world.checker.excused, world.checker.leaders, world.members.committed[1:]))
    return seed, None, world.acknowledged, *counts


def main():
    parser = argparse.ArgumentParser(description="Run broker groups under random faults.")
    parser.add_argument("--mode", choices=MODES, default="raft")
    parser.add_argument("--seeds", type=int, default=10_000, help="how many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="processes; by default one a core")
    parser.add_argument("--seed", type=int, help="replay this one, with the brokers' logs")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        print(*run_seed(arguments.mode, arguments.seed).story, sep="\n")
        return
    logging.disable()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    failures = sends = expired = leaders = changes = 0
    with multiprocessing.Pool(arguments.jobs, logging.disable) as pool:
        outcomes = pool.imap(partial(outcome_of, arguments.mode), seeds, 10)
        for seed, error, sent, excused, led, changed in outcomes:
            failures += bool(error)
            sends += sent
            expired += excused
            leaders += led
            changes += changed
            if error:
                print(f"seed {seed}: {error}", flush=True)
    print(f"{len(seeds)} seeds, {failures} failed; {leaders} epochs, {changes} configurations")
    print(f"{sends} sends acknowledged, of which retention deleted {expired} when they were due")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
