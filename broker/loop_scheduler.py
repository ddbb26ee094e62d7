"""The real `BrokerScheduler`: the system's clocks, the running asyncio loop and a few threads."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from keelmq.broker.store.disk import Pool
from keelmq.daemon.metrics.counters import Histogram

T = TypeVar("T")
_Job = tuple[Callable[[], Any], Callable[[Any], object]]  # the work, and who gets its outcome
_THREADS: dict[Pool, int] = {
    "flush": 1,
    "persist": 1,
    "housekeeping": 1,
    "read": 4,
    "archive_read": 8,
    "archive_write": 5,
}


class LoopScheduler:
    """Owns the thread pools, and starts each at its first job.

    The threads are daemons, unlike an executor's, so that a hung disk cannot keep the process up.
    After `close`, no job starts and no guarded callback runs.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_failure = on_failure
        self._pools: dict[Pool, SimpleQueue[_Job | None]] = {}
        self._closed = False
        self.flush_seconds = Histogram()  # Only the one flush thread adds to it.

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def monotonic_ms(self) -> int:
        return time.monotonic_ns() // 1_000_000

    def soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(self.guarded, callback)

    def call_later(self, delay_ms: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self._loop.call_later(delay_ms / 1000, callback)

    def off_loop(
        self, pool: Pool, work: Callable[[], T], done: Callable[[T | Exception], object]
    ) -> None:
        if self._closed:
            return
        if pool not in self._pools:
            jobs = self._pools[pool] = SimpleQueue()
            for _ in range(_THREADS[pool]):
                name = f"keelmq-{pool}"
                threading.Thread(
                    target=self._run_jobs, args=(pool, jobs), name=name, daemon=True
                ).start()
        self._pools[pool].put((work, done))

    def guarded(self, callback: Callable[..., object], *args: object) -> None:
        if not self._closed:
            try:
                callback(*args)
            except Exception as error:
                self._on_failure(error)

    def close(self) -> None:
        self._closed = True
        for pool, jobs in self._pools.items():
            for _ in range(_THREADS[pool]):
                jobs.put(None)

    def _run_jobs(self, pool: Pool, jobs: SimpleQueue[_Job | None]) -> None:
        while (job := jobs.get()) and not self._closed:
            work, done = job
            began = time.perf_counter()
            try:
                outcome = work()
            except Exception as error:
                outcome = error
            if pool == "flush":
                self.flush_seconds.add(time.perf_counter() - began)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.guarded, done, outcome)
            del job, work, done, outcome  # They may keep files open.
