"""Every door from the product to the world, and what the simulator puts in its place.

Connections are made by the event loop, which `kernel.py` provides. `install` changes the product's
modules for good, so it is for a process that only simulates.
"""

import importlib
import itertools
import os
import pkgutil
import random
import sys
import time
from types import SimpleNamespace

from keelmq.broker import server as broker_server
from keelmq.broker.archiving import collector, uploader
from keelmq.broker.loop_scheduler import LoopScheduler
from keelmq.daemon import fair_queue
from keelmq.daemon import server as rpc_server
from keelmq.protocol.addresses import split_address
from simulator.cluster.network import Listener

_PACKAGES = ("protocol", "daemon", "namesrv", "broker", "client")
# These are the only times that are not the real ones, which are minutes and hours.
_COLLECTOR_TIMES_MS = {
    "ORPHAN_AFTER_MS": 6000,
    "SWEEP_EVERY_MS": 6000,
    "_RENEW_EVERY_MS": 2000,
    "_PAUSED_GAP_MS": 2000,
}
# A seed sends so little that each queue would have one object. So in every other, they are tiny.
_TINY_OBJECTS = {"OBJECT_BYTES": 1500, "SMALL_OBJECT_BYTES": 700, "_READ_BYTES": 500}
_OBJECT_SIZES = {name: getattr(uploader, name) for name in _TINY_OBJECTS}, _TINY_OBJECTS

_kernel = None
_work_clock = None
_serials = {}  # Each object's number and the object itself, by its address, which it thus keeps.


def open_onto(kernel, seed):
    """Lead the doors to this run's world."""
    global _kernel, _work_clock
    _kernel = kernel
    vars(uploader).update(_OBJECT_SIZES[seed % 2])
    # Work takes no virtual time, so nothing would ever wait in a fair queue. In every fourth run,
    # the queues are told that jobs are slow.
    durations_s = [0, 0.0001, 0.003, 0.006] if seed % 4 == 3 else [0]
    draw = random.Random(seed).choice
    _work_clock = itertools.accumulate(draw(durations_s) for _ in itertools.count())


def forget_objects():
    _serials.clear()


def install():
    modules = _product_modules()
    rpc_server.bind = _bind
    rpc_server.Acceptor = Listener.accept_with
    broker_server.LocalDisk = lambda path, **_options: _kernel.running.host.disk
    broker_server.LoopScheduler = _Scheduler
    broker_server.open_archive = lambda location, disk_at: _kernel.running.host.archive
    vars(collector).update(_COLLECTOR_TIMES_MS)
    # `secrets` and `SystemRandom` draw from the first of these.
    random._urandom = os.urandom = lambda size: _kernel.random.randbytes(size)  # noqa: SLF001
    clocks = {
        "monotonic": lambda: _kernel.now,
        "perf_counter": lambda: _kernel.now,
        "monotonic_ns": lambda: int(_kernel.now * 1e9),
        "time": lambda: _kernel.running.wall_time(),
        "time_ns": lambda: int(_kernel.running.wall_time() * 1e9),
    }
    fakes = {id(getattr(time, name)): clock for name, clock in clocks.items()}
    fakes[id(time)] = SimpleNamespace(**clocks, sleep=lambda duration_s: None)
    for module in modules:
        for name, value in list(vars(module).items()):
            if id(value) in fakes:
                setattr(module, name, fakes[id(value)])
            elif _hashes_by_address(value) and value.__module__ == module.__name__:
                value.__hash__ = _serial_of
    fair_queue.perf_counter = fair_queue.thread_time = lambda: next(_work_clock)


def _product_modules():
    for package in _PACKAGES:
        root = importlib.import_module(f"keelmq.{package}")
        for found in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            importlib.import_module(found.name)
    return [module for name, module in sys.modules.items() if name.startswith("keelmq.")]


def _hashes_by_address(value):
    return isinstance(value, type) and value.__hash__ is object.__hash__


def _serial_of(self):
    """A set of objects would otherwise iterate in the order of their addresses."""
    try:
        return _serials[id(self)][0]
    except KeyError:
        _serials[id(self)] = len(_serials), self
        return len(_serials) - 1


def _bind(address, **_options):
    _host, port = split_address(address)
    return Listener(_kernel.running, port)


class _Scheduler(LoopScheduler):
    """Runs each pool's work in order on the loop, as late as the host's disk is slow."""

    def __init__(self, on_failure):
        super().__init__(on_failure)
        self._free_at = {}

    def off_loop(self, pool, work, done):
        def perform():
            try:
                outcome = work()
            except Exception as error:
                outcome = error
            process.call_soon(self.guarded, done, outcome)

        process = _kernel.running
        duration_s = process.host.disk_latency_s * (0.2 + _kernel.random.random())
        if pool.startswith("archive"):  # These have several threads, so work may overtake.
            duration_s = process.host.archive.latency_s * (0.2 + _kernel.random.random())
            process.call_later(duration_s, self.guarded, perform)
            return
        self._free_at[pool] = max(_kernel.now, self._free_at.get(pool, 0)) + duration_s
        process.call_at(self._free_at[pool], self.guarded, perform)
