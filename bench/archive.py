"""What an archive costs, in a folder and in S3, beside a broker that has none. Linux only.

    make bench-archive [ARGS="produce|read|tail|objects|quiet --rounds 3 --stores folder"]

All parts run by default. Rounds are interleaved, and each figure is their median.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import uvloop

from keelmq.broker.state.changes import AddedObject, ArchiveChanged, ArchivedObject
from keelmq.client import Client, connect
from keelmq.protocol.commands.cluster import GetStatus
from keelmq.protocol.units import GIB, KIB, MIB
from support import Cluster, eventually
from support.archives import SMALL_LOG, objects_in, read_numbers, send_numbered, start_of
from support.groups import throwaway_processes
from support.s3 import BUCKET, S3Server, client_variables
from support.wire import Wire

BODY = os.urandom(KIB)
LOG = {"segment_size": "16MiB", "retention_size": "64MiB"}
CAUGHT_UP_BYTES = 80 * MIB
STEADY_BYTES_PER_S = 32 * MIB
LOG_ALONE = "log"


def cpu_s(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def centile(values: list[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]


class Figures:
    """Collects each round's figures, and shows them beside those of the first case."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._rounds = defaultdict(lambda: defaultdict(list))

    def add(self, case: str, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._rounds[name][case].append(value)

    def show(self) -> None:
        print(self._title)
        for name, cases in self._rounds.items():
            bases = next(iter(cases.values()))
            cells = []
            for case, values in cases.items():
                cells.append(f"{case} {statistics.median(values):.4g}")
                if values is not bases and all(bases):
                    ratios = sorted(map(float.__truediv__, values, bases))
                    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
                    cells[-1] += f" = {statistics.median(ratios):.2f}x ({spread})"
            print(f"  {name:<26}", "; ".join(cells), flush=True)


class Rig:
    """A cluster of one broker, whose topic `t` is archived in `store`, or follows the log."""

    def __init__(self, stack: contextlib.ExitStack, store: str, options, **settings) -> None:
        self.store = store
        self.processes = stack.enter_context(throwaway_processes(options.folder))
        self.s3 = options.s3 if store == "s3" else None
        if self.s3:
            settings["archive"] = f"s3://{BUCKET}/{self.processes.folder.name}"
            settings["env"] = client_variables(self.s3.address)
        self.broker = self.processes.broker(**settings)
        self.is_limited = "retention_size" in settings

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        async with connect(self.processes.address) as mq:
            retention = "default" if self.store == LOG_ALONE else "forever"
            await mq.admin.create_topic("t", queues=4, retention=retention)
            yield mq

    @contextlib.contextmanager
    def counting_cpu(self, figures: dict[str, float], size_bytes: int) -> Iterator[None]:
        pids = {"broker's CPU, s/GiB": self.broker.pid}
        if self.s3:
            pids["S3 server's CPU, s/GiB"] = self.s3.process.pid
        before = {name: cpu_s(pid) for name, pid in pids.items()}
        yield
        for name, pid in pids.items():
            figures[name] = (cpu_s(pid) - before[name]) * GIB / size_bytes

    async def until_caught_up(self) -> None:
        wire = await Wire.to(self.broker)

        async def is_small() -> bool:
            status = await wire.call(GetStatus())
            return not self.is_limited or status.log_end - status.log_start <= CAUGHT_UP_BYTES

        await eventually(is_small, 120)
        wire.connection.close()

    def make_cold(self) -> None:
        """Empty the broker's own cache, and drop all files from the page cache."""
        self.broker.restart()
        s3_files = self.s3.folder.rglob("*") if self.s3 else ()
        for path in *self.processes.folder.rglob("*"), *s3_files:
            with contextlib.suppress(OSError), path.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_rigs(stack: contextlib.ExitStack, options: argparse.Namespace, **first) -> list[Rig]:
    archiving = [Rig(stack, store, options, **LOG) for store in options.stores]
    return [Rig(stack, LOG_ALONE, options, **first), *archiving]


def in_turns(cases: list, rounds: int) -> Iterator:
    yield from cases
    for number in range(1, rounds):
        yield from cases[number % len(cases) :] + cases[: number % len(cases)]


async def send(mq: Client, size_bytes: int, topic: str = "t") -> None:
    producer = mq.producer()
    for _ in range(size_bytes // len(BODY)):
        await producer.enqueue(topic, BODY)
    await producer.flush()


async def produce(stack: contextlib.ExitStack, options: argparse.Namespace) -> None:
    rigs = make_rigs(stack, options, **LOG)
    size_bytes = options.mib * MIB
    for rig in rigs:  # Archiving begins only once the log is full.
        async with rig.client() as mq:
            await send(mq, CAUGHT_UP_BYTES + 16 * MIB)
        await rig.until_caught_up()

    flat_out = Figures(f"A producer sends {options.mib} MiB as fast as it can")
    for rig in in_turns(rigs, options.rounds):
        figures = {}
        async with rig.client() as mq:
            with rig.counting_cpu(figures, size_bytes):
                began = perf_counter()
                await send(mq, size_bytes)
                figures["acknowledged, MiB/s"] = options.mib / (perf_counter() - began)
                await rig.until_caught_up()
                figures["and archived, MiB/s"] = options.mib / (perf_counter() - began)
        os.sync()
        flat_out.add(rig.store, figures)
    flat_out.show()

    steady = Figures(f"A producer sends {STEADY_BYTES_PER_S // MIB} MiB/s, 256 KiB at a time")
    for rig in in_turns(rigs, options.rounds):
        waits_ms = []
        async with rig.client() as mq:
            first = perf_counter()
            for sent_bytes in range(0, 64 * MIB, 256 * KIB):
                await asyncio.sleep(first + sent_bytes / STEADY_BYTES_PER_S - perf_counter())
                began = perf_counter()
                await send(mq, 256 * KIB)
                waits_ms.append((perf_counter() - began) * 1000)
            await rig.until_caught_up()
            figures = {"and archived, MiB/s": 64 / (perf_counter() - first)}
        figures |= {"p50, ms": centile(waits_ms, 0.5), "p99, ms": centile(waits_ms, 0.99)}
        steady.add(rig.store, figures)
    steady.show()


def read_old(address: str, size_bytes: int, bytes_per_s: float = float("inf")) -> float:
    """Return MiB a second."""

    async def read_all() -> float:
        read_bytes = 0
        async with connect(address) as mq, mq.consumer("t", start="earliest") as consumer:
            began = perf_counter()
            while read_bytes < size_bytes:
                batches = await consumer.poll_batches()
                read_bytes += len(BODY) * sum(len(batch.bodies) for batch in batches)
                await asyncio.sleep(began + read_bytes / bytes_per_s - perf_counter())
            return read_bytes / MIB / (perf_counter() - began)

    return uvloop.run(asyncio.wait_for(read_all(), 120))


async def filled_rigs(stack: contextlib.ExitStack, options: argparse.Namespace) -> list[Rig]:
    """The first keeps all in its log. The others have at least `--mib` only in the archive."""
    rigs = make_rigs(stack, options)
    for rig in rigs:
        async with rig.client() as mq:
            await send(mq, options.mib * MIB + CAUGHT_UP_BYTES)
        await rig.until_caught_up()
    return rigs


async def read(stack: contextlib.ExitStack, options: argparse.Namespace) -> None:
    results = Figures(f"A consumer reads {options.mib} MiB that no cache has")
    for rig in in_turns(await filled_rigs(stack, options), options.rounds):
        rig.make_cold()
        figures = {}
        with rig.counting_cpu(figures, options.mib * MIB):
            arguments = rig.processes.address, options.mib * MIB
            figures["MiB/s"] = await asyncio.to_thread(read_old, *arguments)
        results.add(rig.store, figures)
    results.show()


async def watch_tail(rig: Rig, until: asyncio.Future) -> dict[str, float]:
    """Time sends until a consumer has them. A status needs no disk, and so times the loop."""
    trips_ms = []
    answers_ms = []
    wire = await Wire.to(rig.broker)
    async with rig.client() as mq:
        await mq.admin.create_topic("tail", queues=1)
        async with mq.consumer("tail", start="latest") as consumer:
            while not trips_ms or not until.done():
                began = perf_counter()
                await mq.producer().send("tail", b"x")
                await anext(consumer)
                delivered = perf_counter()
                await wire.call(GetStatus())
                trips_ms.append((delivered - began) * 1000)
                answers_ms.append((perf_counter() - delivered) * 1000)
    wire.connection.close()
    return {
        "p50, ms": centile(trips_ms, 0.5),
        "p99, ms": centile(trips_ms, 0.99),
        "slowest status, ms": max(answers_ms),
    }


async def tail(stack: contextlib.ExitStack, options: argparse.Namespace) -> None:
    rigs = await filled_rigs(stack, options)
    pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    pool.submit(os.getpid).result()  # This waits for the worker to start.
    readers = {
        f"{STEADY_BYTES_PER_S // MIB} MiB/s": (48 * MIB, STEADY_BYTES_PER_S),
        "flat out": (options.mib * MIB,),
    }
    results = {rig: Figures(f"The tail, beside a cold read from: {rig.store}") for rig in rigs}
    for rig in in_turns(rigs, options.rounds):
        rig.make_cold()
        results[rig].add("alone", await watch_tail(rig, asyncio.create_task(asyncio.sleep(0.7))))
        for name, arguments in readers.items():
            rig.make_cold()
            reading = asyncio.wrap_future(pool.submit(read_old, rig.processes.address, *arguments))
            results[rig].add(name, await watch_tail(rig, reading))
            await reading
    for each in results.values():
        each.show()


async def write_log_with_objects(folder: Path, count: int) -> Path:
    """List 100,000 messages as so many objects, in real records, and let the log pass them.

    The objects themselves are not written, since a restart reads none.
    """
    queues = 100
    messages = 1000
    step = messages * queues // count
    cluster = Cluster(folder)
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(cluster.close)
        await cluster.add_namesrv()
        broker = await cluster.add_broker(**LOG)
        async with connect(cluster.address) as mq:
            await mq.admin.create_topic("t", queues=queues, retention="forever")
            (topic_id,) = broker.core.store.state.topics.by_id
            for queue in range(queues):
                for _ in range(messages):
                    await mq.producer().enqueue("t", b"x", queue=queue)
                await mq.producer().flush()
                writer = broker.core.replica.writer()
                now_ms = writer.clock.steady_ms()
                added = []
                for first in range(0, messages, step):
                    times = now_ms, now_ms, 1
                    archived = ArchivedObject(first + 1, first, first + step, 16 * MIB, 0, *times)
                    added.append(AddedObject(topic_id, queue, 0, archived))
                writer.append(ArchiveChanged(added=added))
            await send(mq, 96 * MIB, "other")
            await eventually(lambda: broker.core.store.log.start > 0)
        assert broker.core.store.state.archive.totals().objects == count
    return broker.settings.data


async def objects(stack: contextlib.ExitStack, options: argparse.Namespace) -> None:
    brokers = {}
    for count in 100, 100_000:
        processes = stack.enter_context(throwaway_processes(options.folder))
        data = await write_log_with_objects(processes.folder, count)
        brokers[f"{count:,}"] = processes.broker(data=data, **LOG)
    results = Figures("A restart after kill -9, by the number of objects")
    for name, broker in in_turns(list(brokers.items()), 3 * options.rounds):
        broker.kill()
        began = perf_counter()
        broker.start()
        figures = {"until ready, s": perf_counter() - began, "CPU, s": cpu_s(broker.pid)}
        results.add(name, figures | {"heap, MiB": broker.rss_bytes("RssAnon") / MIB})
    results.show()


async def quiet(stack: contextlib.ExitStack, options: argparse.Namespace) -> None:
    """A minute is scaled to 50 ms. In the worst case, others fill the whole log in each."""
    for case, count, settings, others_bytes in (
        ("a log of one hour", 180, {"retention_time": "3s"}, 0),
        ("a log that others fill each minute", 60, SMALL_LOG, 64 * KIB),
    ):
        rig = Rig(stack, "folder", options, **settings)
        archive = rig.broker.data / "archive"
        written = set()
        async with connect(rig.processes.address) as mq:
            await mq.admin.create_topic("t", queues=1, retention="365d")
            for number in range(count):
                await send_numbered(mq, "t", [number])
                for _ in range(0, others_bytes, 16 * KIB):
                    await send(mq, 16 * KIB, "other")
                await asyncio.sleep(0.05)
                written.update(objects_in(archive))
            await asyncio.sleep(3.5)  # Objects that were replaced are deleted in rounds.
            left = objects_in(archive)
            assert await start_of(mq, "t") == 0
            assert await read_numbers(mq, "t", count) == list(range(count))
        print(
            f"One message a minute, in {case}: {count} messages left {len(left)} objects, of "
            f"{len(written.union(left))} that were written"
        )


PARTS = {part.__name__: part for part in (produce, read, tail, objects, quiet)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mib", type=int, default=256, help="to send or to read in a round")
    parser.add_argument("--stores", nargs="+", choices=("folder", "s3"), default=["folder", "s3"])
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default $TMPDIR")
    options = parser.parse_args()
    with throwaway_processes(options.folder) as processes, contextlib.ExitStack() as servers:
        if "s3" in options.stores and options.part not in ("objects", "quiet"):
            options.s3 = servers.enter_context(S3Server(processes))
        for name in [options.part] if options.part else PARTS:
            with contextlib.ExitStack() as stack:
                uvloop.run(PARTS[name](stack, options))


if __name__ == "__main__":
    main()
