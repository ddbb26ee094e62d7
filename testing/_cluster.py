"""A throwaway cluster of real processes, which a test can kill and restart."""

import asyncio
import inspect
import os
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self, TypeVar

from keelmq.daemon.ports import reserve_addresses
from keelmq.testing._launcher import Launcher

_HOST = "127.0.0.1"
_ANY_PORT = f"{_HOST}:0"
_FORMING_S = 60.0

T = TypeVar("T")


class LocalCluster:
    """A NameServer and one broker, or a Raft group of 3 `replicas`. Use it in `with`.

    Its processes and its data folder exist from the start of the block to the end.
    """

    def __init__(self, *, replicas: int = 1, _launcher: Launcher | None = None) -> None:
        if type(replicas) is not int or replicas not in (1, 3):
            raise ValueError(f"replicas is {replicas!r}: give 1, or 3 for a Raft group")
        self.ids: tuple[int, ...] = tuple(range(replicas))
        self._peers: list[str] = []  # These are a Raft group's addresses, in the order of ids.
        self._ports = ExitStack()
        self._owns_launcher = _launcher is None
        self._launcher = _launcher or Launcher()
        self._folder: str | None = None
        self._address = ""
        self._kafka_address = ""
        self._waits: list[Coroutine[Any, Any, None]] = []

    @property
    def address(self) -> str:
        """The address to give to `connect`."""
        self._check_open()
        return self._address

    @property
    def kafka_address(self) -> str:
        """The address to give to a Kafka client. Its first use starts a gateway."""
        if not self._kafka_address:
            settings = {"listen": _ANY_PORT, "namesrv": self.address}
            self._kafka_address = self._start("gateway", "gateway", **settings)
        self._check_open()
        return self._kafka_address

    def __enter__(self) -> Self:
        if self._folder is not None:
            raise RuntimeError("the cluster is running: make another LocalCluster")
        try:
            self._folder = self._launcher.call("make_folder")
            self._address = self._start("namesrv", "namesrv", listen=_ANY_PORT)
            if len(self.ids) > 1:
                self._peers = reserve_addresses(_HOST, len(self.ids), self._ports)
            for broker_id in self.ids:
                self._start_broker(broker_id)
            if self._peers:
                from keelmq.testing._sdk_calls import wait_leader

                # Until all have joined, the group could not outlive the loss of one.
                _run_in_thread(wait_leader(self._address, _FORMING_S, in_sync=self.ids))
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._close()
        forgotten = [
            wait for wait in self._waits if inspect.getcoroutinestate(wait) == inspect.CORO_CREATED
        ]
        self._waits.clear()
        for wait in forgotten:
            wait.close()
        if forgotten and error is None:
            raise RuntimeError("wait_drained() did not wait: in async code, put `await` before it")

    def kill(self, id: int) -> None:
        """End a broker with SIGKILL, if it runs. Its data stays."""
        self._check_open()
        if id not in self.ids:
            raise ValueError(f"no broker has the id {id!r}: the ids are {list(self.ids)}")
        self._launcher.call("kill", folder=self._folder, name=f"broker-{int(id)}")

    def restart(self, id: int) -> None:
        """Kill a broker if it runs, start it on its data, and wait until it is ready."""
        self.kill(id)
        self._start_broker(int(id))

    def leader(self, timeout: float | timedelta = 30) -> int:
        """Return the id of the broker that leads, once one does."""
        from keelmq.protocol.units import parse_duration
        from keelmq.testing._sdk_calls import wait_leader

        return _run_in_thread(wait_leader(self.address, parse_duration(timeout)))

    def advance(self, seconds: float | timedelta) -> None:
        """Make the delayed messages, retries and checks that the broker holds due this much sooner.

        It returns when the delayed messages that this makes due are in their queues.
        """
        from keelmq.testing._sdk_calls import advance_clock

        _run_in_thread(advance_clock(self.address, seconds))

    def wait_drained(self, group: str, timeout: float | timedelta = 30) -> Any:
        """Wait until a group exists, has committed all that its topics hold, and has no retry due.

        In async code, await it, so that consumers on the same loop go on meanwhile.
        """
        from keelmq.testing._sdk_calls import wait_drained

        wait = wait_drained(self.address, group, timeout)
        if _is_in_loop():
            self._waits.append(wait)
            return wait
        return _run_here(wait)

    def _check_open(self) -> None:
        if self._folder is None:
            raise RuntimeError("the cluster is not running: use it within `with`, or its test")

    def _start_broker(self, broker_id: int) -> None:
        name = f"broker-{broker_id}"
        self._start(
            "broker",
            name,
            id=broker_id,
            data=os.path.join(str(self._folder), name),
            listen=self._peers[broker_id] if self._peers else _ANY_PORT,
            replication="raft" if self._peers else "none",
            peers=dict(enumerate(self._peers)),
            namesrv=[self._address],
            auto_create_topics=True,
            min_free_disk=0,
            test_clock=True,
        )

    def _start(self, kind: str, name: str, **settings: object) -> str:
        return self._launcher.call(
            "start", folder=self._folder, name=name, kind=kind, settings=settings
        )

    def _close(self) -> None:
        folder = self._folder
        self._folder = None
        self._kafka_address = ""
        self._ports.close()
        if self._owns_launcher:
            self._launcher.close()
        elif folder is not None and self._launcher.running:
            self._launcher.call("remove_folder", folder=folder)
            self._launcher.show_log()


def _run_here(work: Coroutine[Any, Any, T]) -> T:
    # With a factory, the runner leaves the thread's own event loop as it is.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work)


def _run_in_thread(work: Coroutine[Any, Any, T]) -> T:
    """Block until the work is done. This works in an async test too, whose loop is running."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_run_here, work).result()


def _is_in_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
