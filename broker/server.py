"""The broker daemon: a `BrokerCore` on real sockets, threads, time and files."""

import asyncio
import contextlib
import ctypes
import errno
import logging
import secrets
from random import SystemRandom

from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.credentials import Credentials
from keelmq.broker.loop_scheduler import LoopScheduler
from keelmq.broker.metrics import BrokerMetrics
from keelmq.broker.replication.peers import Peers
from keelmq.broker.settings import BareSeconds, BrokerSettings
from keelmq.broker.store.archive.backend import FOLDER, Backend, FolderBackend
from keelmq.broker.store.archive.location import open_archive
from keelmq.broker.store.housekeeping import TICK_MS
from keelmq.broker.store.local_disk import LocalDisk
from keelmq.broker.store.ownership import check_is_ours
from keelmq.broker.wiring import BrokerCore
from keelmq.daemon.listener import reachable_address
from keelmq.daemon.metrics.serving import serve_http
from keelmq.daemon.server import Server
from keelmq.protocol.commands.link import Identity
from keelmq.protocol.errors import KeelError, StorageError

log = logging.getLogger("keelmq.broker")

_BAD_PATH_ERRORS = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EEXIST,
}


def _release_free_memory() -> None:
    """glibc would keep the buffers through which a large snapshot was read."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


class Broker:
    """Owns the port, the lock on the data folder, the threads and the timer of the ticks.

    It serves from the end of `start` until `stop`, or until its store fails. Both `stop` and a
    failed `start` release what it has taken, in reverse order.
    """

    def __init__(self, settings: BrokerSettings) -> None:
        self.settings = settings
        self.address = settings.listen
        self.http_address: str | None = None
        self._cleanup = contextlib.AsyncExitStack()
        self._failed = asyncio.Event()
        self._serving = False

    async def start(self) -> None:
        try:
            await self._start()
        except BaseException as error:
            await self._cleanup.aclose()
            if isinstance(error, OSError) and not isinstance(error, KeelError):
                advice = "check its disk and its file system"
                if error.errno in _BAD_PATH_ERRORS:
                    advice = "--data must name a folder that this user can write to"
                raise StorageError(
                    f"cannot use the data folder {self.settings.data}: {error.strerror or error}; "
                    f"{advice}"
                ) from None
            raise

    async def _start(self) -> None:
        settings = self.settings
        cleanup = self._cleanup
        settings.check_broker_group()
        settings.check_retention()
        if isinstance(settings.retention_time, BareSeconds):
            log.warning(
                "--retention-time %(n).15g has no unit, so messages are deleted after %(n).15g "
                "seconds: write %(n).15gh for hours, or %(n).15gs to confirm",
                {"n": settings.retention_time},
            )
        identity = Identity(
            role="broker", cluster=settings.cluster, name=settings.name, broker_id=settings.id
        )
        credentials = Credentials(settings, identity)
        self._server = Server(settings.listen, identity, settings.max_connections, settings)
        cleanup.callback(self._server.close)
        self.address = self._server.address

        self._scheduler = LoopScheduler(self._fail_store)
        peers = Peers(credentials, self._scheduler.guarded)
        self._open_core(peers, credentials)
        core = self.core
        if self._server.authorizer:
            self._server.authorizer.names = core.topics

        self.metrics = BrokerMetrics(
            self._server, core, self._scheduler.flush_seconds, lambda: self._serving
        )
        self.http_address = await serve_http(
            settings.http_listen, [self.metrics], cleanup, allow_anonymous=settings.allow_anonymous
        )
        handlers = core.handlers | peers.table(core.replica)
        has_peers = settings.replication != "none"
        if has_peers:
            await self._server.start(handlers)
            cleanup.push_async_callback(peers.stop)
            await peers.start()
        self._tick()
        cleanup.callback(lambda: self._timer.cancel())
        cleanup.push_async_callback(core.leave_cluster)
        await core.join_cluster(settings.namesrv)
        if not has_peers:
            # It needs nobody's consent to write, so clients must wait for the NameServers' verdict.
            await self._server.start(handlers)
        self._serving = True

    def _open_core(self, peers: Peers, credentials: Credentials) -> None:
        disk = LocalDisk(self.settings.data)
        archive = self._archive(disk)
        check_is_ours(LocalDisk(self.settings.data, read_only=True))
        disk.create()
        disk.lock()
        self._cleanup.callback(disk.unlock)
        addresses = self.settings.advertise or [reachable_address(self.address)]
        config = BrokerConfig.from_settings(self.settings, addresses)
        self.core = BrokerCore(
            config, disk, self._scheduler, peers, credentials, SystemRandom(), archive
        )
        self._cleanup.callback(self.core.store.close)
        self._cleanup.callback(self._scheduler.close)
        self.core.open(new_node_id=secrets.randbits(63))
        _release_free_memory()
        self.core.store.on_failure = self._stop_serving

    def _archive(self, disk: LocalDisk) -> Backend | None:
        if self.settings.archive is not None:
            return open_archive(self.settings.archive, LocalDisk)
        return FolderBackend(disk, FOLDER) if self.settings.replication == "none" else None

    async def wait_failed(self) -> KeelError:
        """Return the reason, if the broker has had to stop serving. Call `stop` next."""
        await self._failed.wait()
        assert self.core.store.failure is not None
        return self.core.store.failure

    async def stop(self) -> None:
        """Hand over, answer the writes under way, flush, and release the port and the folder."""
        was_serving = self._serving
        self._serving = False
        try:
            if was_serving and not self._failed.is_set():
                await self.core.shut_down()
        finally:
            await self._cleanup.aclose()

    def _tick(self) -> None:
        self._timer = self._scheduler.call_later(TICK_MS, self._tick)
        self.core.tick()

    def _fail_store(self, error: Exception) -> None:
        self.core.store.fail(error)

    def _stop_serving(self, error: KeelError) -> None:
        log.critical("%s", error)
        self._scheduler.close()
        self._failed.set()
        asyncio.get_running_loop().call_soon(self._server.close)
