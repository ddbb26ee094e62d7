"""A Raft group with a small log takes far more into S3, under faults. Linux only.

    make soak-archive [ARGS="--mib 2048 --rate 32"]

Leaders are killed, and so is the S3 server for a while. A new group then reads every message, and
one more leader is killed meanwhile. It fails unless each queue gives exactly what the producer
had acknowledged. It needs up to three times `--mib` of disk.
"""

import argparse
import asyncio
import hashlib
import os
import shutil
import struct
from pathlib import Path
from time import monotonic

import uvloop

from keelmq.client import Client, connect
from keelmq.protocol.units import KIB, MIB
from support import Processes, eventually
from support.groups import Group, throwaway_processes
from support.s3 import BUCKET, S3Server, client_variables

QUEUES = 4
BODY_BYTES = 4 * KIB
LOG_BYTES = 64 * MIB
SEGMENT_BYTES = 8 * MIB
MESSAGES_AT_ONCE = 64  # for each queue
# These are shares of all that is sent. One leader is killed during the outage.
KILLS_AT = 0.1, 0.25, 0.45, 0.7, 0.9
OUTAGE = 0.4, 0.55
_HEAD = struct.Struct(">IQ")


class Ledger:
    """Each queue's count of messages, and a digest of their bodies in order."""

    def __init__(self) -> None:
        self.counts = [0] * QUEUES
        self._digests = [hashlib.sha256() for _ in range(QUEUES)]

    @property
    def size_bytes(self) -> int:
        return sum(self.counts) * BODY_BYTES

    def add(self, queue: int, body: bytes) -> None:
        self.counts[queue] += 1
        self._digests[queue].update(body)

    def summary(self) -> list[tuple[int, str]]:
        return [(n, it.hexdigest()) for n, it in zip(self.counts, self._digests, strict=True)]


class Soak:
    def __init__(self, processes: Processes, s3: S3Server, options: argparse.Namespace) -> None:
        self.s3 = s3
        self.size_bytes = options.mib * MIB
        self.bytes_per_s = options.rate * MIB
        self.sent = Ledger()
        self.read = Ledger()
        self.kills = 0
        self.group = Group(
            processes,
            archive=f"s3://{BUCKET}/soak",
            env=client_variables(s3.address),
            segment_size=SEGMENT_BYTES,
            retention_size=LOG_BYTES,
        )

    async def produce(self, mq: Client, queue: int) -> None:
        producer = mq.producer()
        began = monotonic()
        for first in range(0, self.size_bytes // BODY_BYTES // QUEUES, MESSAGES_AT_ONCE):
            await asyncio.sleep(
                began + first * QUEUES * BODY_BYTES / self.bytes_per_s - monotonic()
            )
            numbers = range(first, first + MESSAGES_AT_ONCE)
            bodies = [_HEAD.pack(queue, n) + os.urandom(BODY_BYTES - _HEAD.size) for n in numbers]
            for body in bodies:
                await producer.enqueue("audit", body, queue=queue)
            await producer.flush()
            for body in bodies:
                self.sent.add(queue, body)

    async def consume(self, mq: Client) -> None:
        async with mq.consumer("audit", group="new", start="earliest") as consumer:
            while self.read.size_bytes < self.sent.size_bytes:
                async with asyncio.timeout(60):
                    messages = await consumer.poll(2000)
                for message in messages:
                    expected = self.read.counts[message.queue]
                    assert message.offset == expected, f"{message.offset} came for {expected}"
                    assert _HEAD.unpack_from(message.body) == (message.queue, expected)
                    self.read.add(message.queue, message.body)
            assert not await consumer.poll(timeout=1), "there is more than was sent"

    async def until(self, ledger: Ledger, share: float) -> None:
        await eventually(lambda: ledger.size_bytes >= share * self.size_bytes, 3600)

    async def kill_leaders(self, ledger: Ledger, shares: tuple[float, ...]) -> None:
        for share in shares:
            await self.until(ledger, share)
            leader = await self.group.leader()
            leader.kill()
            self.kills += 1
            await self.group.leader()
            await asyncio.to_thread(leader.start)

    async def stop_the_store(self) -> None:
        await self.until(self.sent, OUTAGE[0])
        self.s3.kill()
        began = monotonic()
        await self.until(self.sent, OUTAGE[1])
        status = await self.group.status(await self.group.leader())
        await asyncio.to_thread(self.s3.start)
        print(
            f"S3 was down for {monotonic() - began:.0f} s. The log grew to "
            f"{(status.log_end - status.log_start) / MIB:.0f} MiB, and said: {status.problem}",
            flush=True,
        )

    def log_sizes(self) -> list[int]:
        folders = (broker.data / "commitlog" for broker in self.group.brokers)
        return [sum(map(size_of, folder.iterdir())) for folder in folders]

    async def run(self, mq: Client) -> None:
        await self.group.settled()
        await mq.admin.create_topic("audit", queues=QUEUES, retention="365d")
        began = monotonic()
        await asyncio.gather(
            *(self.produce(mq, queue) for queue in range(QUEUES)),
            self.kill_leaders(self.sent, KILLS_AT),
            self.stop_the_store(),
        )
        ended = monotonic()
        await eventually(lambda: max(self.log_sizes()) <= LOG_BYTES + 2 * SEGMENT_BYTES, 600)
        print(
            f"{self.sent.size_bytes / MIB:.0f} MiB were acknowledged in {ended - began:.0f} s, "
            f"through {self.kills} kills. {monotonic() - ended:.0f} s later, the logs' files had "
            f"{[size // MIB for size in self.log_sizes()]} MiB.",
            flush=True,
        )
        began = monotonic()
        await asyncio.gather(self.consume(mq), self.kill_leaders(self.read, (0.5,)))
        assert self.read.summary() == self.sent.summary()
        sizes = [each["size"] for each in self.s3.store("soak").list().collect()]
        print(
            f"A new group read all {sum(self.read.counts):,} messages once and in order, in "
            f"{monotonic() - began:.0f} s, through one more kill. The bucket has {len(sizes)} "
            f"names, with {sum(sizes) / MIB:.0f} MiB."
        )
        await self.group.check_logs_equal()


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # Retention has just deleted it.
        return 0


async def soak(processes: Processes, s3: S3Server, options: argparse.Namespace) -> None:
    run = Soak(processes, s3, options).run
    async with connect(processes.address) as mq:
        await run(mq)
    for path in processes.folder.glob("*.log"):
        assert "Traceback" not in path.read_text(errors="replace"), path.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=2048, help="to send")
    parser.add_argument("--rate", type=int, default=32, help="at most, in MiB a second")
    parser.add_argument("--folder", type=Path, help="for all data; by default $TMPDIR")
    options = parser.parse_args()
    with throwaway_processes(options.folder) as processes:
        if shutil.disk_usage(processes.folder).free < 3 * options.mib * MIB:
            parser.error(f"this needs {3 * options.mib} MiB of free disk: give a --folder")
        with S3Server(processes) as s3:
            uvloop.run(soak(processes, s3, options))


if __name__ == "__main__":
    main()
