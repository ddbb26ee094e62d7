"""Hosts, and the daemons that run on them."""

import asyncio
from dataclasses import dataclass, field

from keelmq.broker.server import Broker
from keelmq.broker.settings import BrokerSettings
from keelmq.namesrv.server import NameServer
from keelmq.namesrv.settings import NameServerSettings
from keelmq.protocol.errors import KeelError
from simulator.cluster.kernel import Process
from support.fake_disk import FakeDisk
from support.object_store import ObjectStore

PORT = 9000


class Disk(FakeDisk):
    """A fake disk with the calls that only a daemon makes."""

    def create(self):
        pass

    lock = unlock = create

    def copy(self, folder=""):
        """Return a new disk with the files as they read now, as `cp -r` and `sync` would."""
        copy = Disk()
        for path, file in self.files.items():
            if path.startswith(folder):
                twin = copy.open(path, create=True)
                twin.write([file.data], 0)
                twin.allocate(file.allocated)
                twin.sync()
        copy.durable_files = dict(copy.files)
        return copy


class Archive(ObjectStore):
    """The one store of a seed. What has timed out is done within `LATE_S`, or never."""

    LATE_S = 4
    LATENCY_S = 0.01

    def __init__(self, world):
        super().__init__(self._do_later)
        self.latency_s = self.LATENCY_S
        self.late = []  # the timers of those puts and deletes
        self._world = world

    def _do_later(self, work):
        random = self._world.kernel.random
        if random.random() < 0.8:
            delay_s = random.uniform(0, self.LATE_S)
            self.late.append(self._world.director.process.call_later(delay_s, work))

    def remove_users(self):
        """A warning tells the operator to remove the file of a copy that is at work no more."""
        self.files = {name: it for name, it in self.files.items() if not name.startswith("users/")}

    def restore(self, files):
        """Copy a backup's files back, once no request is under way any more."""
        for timer in self.late:
            timer.cancel()
        self.files.update(files)


class Host:
    """Owns an address, a clock, a disk, and one process at a time, which runs `program(host)`."""

    def __init__(self, world, name, program=None):
        self.name = name
        self.program = program
        self.network = world.network
        self.ip = f"10.0.0.{len(world.network.hosts) + 1}"
        self.address = f"{self.ip}:{PORT}"
        self.disk = Disk()
        self.process = None
        self.sockets = {}
        self.powered = True
        self.is_stray = False  # The cluster may refuse it, and it may then say so and exit.
        self.clock_error_s = 0.0
        self.latency_s = world.plan.latency_s
        self.s_per_byte = 0.0
        self.disk_latency_s = world.plan.disk_latency_s
        self.archive = world.archive
        self.stop_asked = None
        self._world = world
        world.network.hosts[self.ip] = self

    def __repr__(self):
        return self.name

    @property
    def up(self):
        return self.process is not None and self.process.alive

    def start(self):
        if not self.up:
            self._reset_connections()
            self.powered = True
            self.stop_asked = asyncio.Event()
            self.process = Process(self._world.kernel, self, self._world.on_error)
            self.process.spawn(self.program(self))

    def terminate(self):
        if self.up:
            self.process.call_soon(self.stop_asked.set)

    def kill(self):
        if self.up:
            self.process.alive = False
            self._reset_connections()

    def cut_power(self):
        """Its peers hear nothing until it is back."""
        if self.up:
            self.process.alive = False
        self.powered = False
        self.disk.lose_power(self._world.kernel.random)

    def _reset_connections(self):
        for socket in list(self.sockets):
            socket.close()


@dataclass(eq=False)
class BrokerGroup:
    """What an operator knows of a broker group."""

    name: str
    mode: str
    flush: str
    hosts: list[Host] = field(default_factory=list)
    master: int = 0  # This is the id that was last promoted, and means nothing under Raft.

    @property
    def copies(self):
        """How many replicas have a message when it is acknowledged, at the least."""
        return 2 if self.mode in ("raft", "sync") else 1


async def run_namesrv(host):
    await NameServer(NameServerSettings(listen=host.address)).start()


async def run_broker(host, **settings):
    """Do what the command line does: serve until a signal or a failure, and then exit."""
    broker = Broker(BrokerSettings(data="data", listen=host.address, **settings))
    try:
        await broker.start()
        failed = asyncio.ensure_future(broker.wait_failed())
        asked = asyncio.ensure_future(host.stop_asked.wait())
        await asyncio.wait([failed, asked], return_when=asyncio.FIRST_COMPLETED)
        await broker.stop()
        if failed.done():
            raise failed.result()
    except KeelError:
        if not host.is_stray:
            raise
    host.kill()
