"""Keeping every NameServer told of this broker and its topics, and hearing of the other brokers."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from keelmq.broker.catalog.admission import StrayGuard, Verdict
from keelmq.broker.catalog.announced import AnnouncedTopics
from keelmq.broker.catalog.directory import Directory
from keelmq.broker.catalog.membership import Membership
from keelmq.broker.catalog.retention import longest_retention_ms
from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.scheduler import BrokerScheduler, move_on_after
from keelmq.broker.credentials import Dialer
from keelmq.broker.replication.replica import Replica
from keelmq.protocol.commands.routes import BrokerRoute, GetRoutes, Heartbeat, RoutesChanged
from keelmq.protocol.errors import KeelError, Unavailable
from keelmq.protocol.packing import digest as digest_of
from keelmq.protocol.rpc.connection import Connection
from keelmq.protocol.rpc.dial import NAMESRV
from keelmq.protocol.rpc.retry import Retrier

log = logging.getLogger("keelmq.broker")

_HEARTBEAT_MS = 1000
_CATCH_UP_MS = 500
_CALL_TIMEOUT_S = 5.0
_FIRST_VERDICT_MS = 3000
_CONTEST_MS = 60_000


class Registration:
    """Owns a session with each NameServer, and the list of topics that they announce.

    That list changes only when the log's last topic record is committed.
    """

    def __init__(
        self,
        config: BrokerConfig,
        replica: Replica,
        scheduler: BrokerScheduler,
        dialer: Dialer,
        directory: Directory,
        membership: Membership,
    ) -> None:
        self._config = config
        self._membership = membership
        self._admission = StrayGuard(config, replica.node, membership, self._verdict_changed)
        self._verdict_came = asyncio.Event()
        self._replica = replica
        self._store = replica.store
        self._scheduler = scheduler
        self._dialer = dialer
        self._directory = directory
        self._topics = AnnouncedTopics()
        self._sessions: list[_NameServerSession] = []

    async def start(self, namesrvs: list[str]) -> None:
        """Raise if the NameServers refuse this broker. Without any in reach, it may serve."""
        admission = self._admission
        admission.begin(namesrvs)
        self._sessions = [
            _NameServerSession(
                address,
                self._scheduler,
                self._dialer,
                self._directory,
                self._membership,
                admission,
                self._heartbeat_for,
                self._topics,
            )
            for address in namesrvs
        ]
        self.announce()
        await self.caught_up()
        await self._wait_while(
            lambda: (
                admission.any_says(Verdict.UNASKED) and not admission.any_says(Verdict.ACCEPTED)
            ),
            _FIRST_VERDICT_MS,
        )
        await self._wait_while(lambda: admission.any_says(Verdict.WAIT), _CONTEST_MS)
        admission.finish_start()

    async def stop(self) -> None:
        for session in self._sessions:
            session.task.cancel()
        await asyncio.gather(*(session.task for session in self._sessions), return_exceptions=True)

    def announce(self) -> None:
        """Send heartbeats now, and again once the last change to a topic is committed."""
        store = self._store
        self._send_heartbeats()
        if store.state.topics_changed_by > store.watermark.position and not store.replaying:
            store.watermark.when_past(store.log.end, lambda error: self._send_heartbeats())

    def check_may_found_cluster(self) -> None:
        """An empty broker that runs alone may be in another's place, as only a NameServer knows."""
        is_lone = self._replica.config.mode == "none"
        if is_lone and self._membership.is_empty and self._admission.unconfirmed:
            raise Unavailable(
                f"broker {self._config.broker_group!r} has an empty data folder, and takes no "
                "topic until a NameServer has accepted it: start one, or correct its --namesrv"
            )

    async def refresh_directory(self) -> None:
        """Fetch the brokers that the NameServers list now, if they answer soon."""
        for session in self._sessions:
            session.refresh_directory()
        await self.caught_up()

    async def caught_up(self) -> None:
        """Wait, briefly, until each NameServer has been told or has proved to be down."""
        async with move_on_after(self._scheduler, _CATCH_UP_MS):
            for session in self._sessions:
                await session.wait_idle()

    async def _wait_while(self, condition: Callable[[], bool], timeout_ms: int) -> None:
        async with move_on_after(self._scheduler, timeout_ms):
            while condition() and self._store.failure is None:
                self._verdict_came.clear()
                await self._verdict_came.wait()

    def _verdict_changed(self) -> None:
        self._verdict_came.set()
        if self._admission.started and (refusal := self._admission.refusal()):
            self._store.fail(refusal)
            for session in self._sessions:
                session.task.cancel()

    def _send_heartbeats(self) -> None:
        for session in self._sessions:
            session.send_heartbeat()

    def _heartbeat_for(self, namesrv: str) -> Heartbeat:
        replica = self._replica
        state = self._store.state
        if replica.readable and state.topics_changed_by <= self._store.watermark.position:
            digest = digest_of(
                [state.log_id, state.topics.catalog_version, state.topics_changed_by]
            )
            self._topics.update(state.topics, digest)
        route = BrokerRoute(
            cluster=self._config.cluster,
            name=self._config.broker_group,
            broker_id=self._config.replication.me,
            addresses=list(self._config.addresses),
            epoch=replica.node.epoch,
            leader=replica.leading,
            catalog=state.topics.catalog,
            read_only=state.read_only,
            mode=replica.config.mode,
            cluster_id=self._membership.cluster_id,
            began_empty=self._admission.began_empty,
            settled=replica.node.hard_state.settled,
            longest_retention_ms=longest_retention_ms(self._store),
        )
        return Heartbeat(
            broker=route,
            node_id=replica.node.hard_state.node_id,
            topics_digest=self._topics.digest,
            claim=self._admission.claim(namesrv),
        )


class _NameServerSession:
    """Owns the task that sends heartbeats to one NameServer, so that a slow one delays no other.

    It is idle when the NameServer has heard all the news, or cannot be reached.
    """

    def __init__(
        self,
        address: str,
        scheduler: BrokerScheduler,
        dialer: Dialer,
        directory: Directory,
        membership: Membership,
        admission: StrayGuard,
        heartbeat_for: Callable[[str], Heartbeat],
        topics: AnnouncedTopics,
    ) -> None:
        self._address = address
        self._scheduler = scheduler
        self._dialer = dialer
        self._directory = directory
        self._membership = membership
        self._admission = admission
        self._heartbeat_for = heartbeat_for
        self._topics = topics
        self._directory_stale = True
        self._woken = asyncio.Event()
        self._idle = asyncio.Event()
        self._retrier = Retrier(
            log,
            warning=f"not registered with NameServer {address}",
            recovery=f"registered with NameServer {address}",
            first_s=0.05,
            warn_every_s=60,
        )
        self.task = asyncio.create_task(self._run())

    def send_heartbeat(self) -> None:
        if not self._retrier.failing:
            self._idle.clear()
        self._woken.set()

    def refresh_directory(self) -> None:
        self._directory_stale = True
        self.send_heartbeat()

    async def wait_idle(self) -> None:
        await self._idle.wait()

    async def _run(self) -> None:
        while True:
            try:
                connection = await self._dialer.dial(self._address, NAMESRV)
                with contextlib.closing(connection):
                    connection.on_close(self._woken.set)
                    connection.handlers[RoutesChanged] = lambda *_: self.refresh_directory()
                    self._directory_stale = True
                    await self._heartbeat_loop(connection)
            except KeelError as error:
                self._directory.update(self._address, [])
                self._admission.failed_at(self._address, error)
                self._idle.set()
                await self._retrier.failed(error)

    async def _heartbeat_loop(self, connection: Connection) -> None:
        while True:
            self._woken.clear()
            heartbeat = self._heartbeat_for(self._address)
            reply = await connection.call(heartbeat, timeout_s=_CALL_TIMEOUT_S)
            self._membership.hear_namesrv(self._address, reply)
            if reply.send_topics:
                for page in self._topics.pages(reply.topics_digest):
                    await connection.call(page, timeout_s=_CALL_TIMEOUT_S)
            if self._directory_stale:
                self._directory_stale = False
                request = GetRoutes(topics=[], cluster=heartbeat.broker.cluster)
                routes = await connection.call(request, timeout_s=_CALL_TIMEOUT_S)
                self._directory.update(self._address, routes.brokers)
            self._retrier.ok()
            self._admission.accepted_by(self._address)
            if not self._woken.is_set():
                self._idle.set()
            async with move_on_after(self._scheduler, _HEARTBEAT_MS):
                await self._woken.wait()
