"""How long a client's writes pause while every broker of a Raft group is replaced.

    make bench-members [ARGS="--rounds 3"]

A step adds a broker, removes the oldest, or kills the removed one. In the first round and every
other one after it, the broker that is removed leads. The figure is the longest gap between two
acknowledgements. It fails if a send fails, if a message is lost or doubled, or at a gap over 1 s.
"""

import argparse
import asyncio
import sys
from collections.abc import Awaitable

import uvloop

from keelmq.client import connect
from support import Processes
from support.groups import Group, Load, free_address, throwaway_processes

NAME = "broker-a"
SIZE = 3
TARGET_S = 1.0


async def measure(processes: Processes, rounds: int) -> float:
    """Return the longest pause."""
    brokers = Group(processes, SIZE).brokers
    gaps_s = []

    async def step(what: str, action: Awaitable[object]) -> None:
        load.take_longest_gap_s()
        await action
        await load.progress()
        gaps_s.append(load.take_longest_gap_s())
        print(f"{what:<24}{gaps_s[-1]:.3f} s", flush=True)

    async with connect(processes.address) as mq, Load(mq) as load:
        for old_id in range(SIZE * rounds):
            new_id = old_id + SIZE
            settings = {"name": NAME, "id": new_id, "replication": "raft", "join": True}
            new = await asyncio.to_thread(processes.broker, listen=free_address(), **settings)
            brokers.append(new)
            await step(f"add {new_id}", mq.admin.add_replica(NAME, new_id, new.address))
            leads = old_id // SIZE % 2 == 0
            await mq.admin.transfer_leader(NAME, old_id if leads else new_id)
            await load.progress()
            role = "the leader" if leads else "a follower"
            await step(f"remove {old_id}, {role}", mq.admin.remove_replica(NAME, old_id))
            await step(f"kill {old_id}", asyncio.to_thread(brokers[old_id].kill))
    print(f"worst {max(gaps_s):.3f} s; no send failed")
    print(f"{sum(load.acknowledged):,} messages read back once each and in order")
    return max(gaps_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2, choices=range(1, 81), metavar="N")
    rounds = parser.parse_args().rounds
    with throwaway_processes() as processes:
        processes.namesrv()
        worst_s = uvloop.run(measure(processes, rounds))
    if worst_s > TARGET_S:
        sys.exit(f"a pause was over {TARGET_S:g} s")


if __name__ == "__main__":
    main()
