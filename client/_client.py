"""`connect`, and the client that it gives."""

import asyncio
import os
import socket
from collections.abc import Callable, Coroutine, Generator, Iterable
from datetime import datetime
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

from keelmq.client._admin.admin import Admin
from keelmq.client._aio import check_loop
from keelmq.client._config import Bootstrap, Tls, tls_from, token_from
from keelmq.client._consumer.consumer import Consumer
from keelmq.client._consumer.core import ConsumerCore
from keelmq.client._consumer.options import (
    DEFAULT_PREFETCH_BYTES,
    Callbacks,
    ConsumerOptions,
    GroupOptions,
    QueuesCallback,
)
from keelmq.client._consumer.retries.policy import Retry
from keelmq.client._consumer.shared.consumer import SharedConsumer
from keelmq.client._consumer.shared.core import SharedCore
from keelmq.client._consumer.shared.options import SharedOptions
from keelmq.client._net.cluster import Cluster
from keelmq.client._producer.callers import TaskCallers
from keelmq.client._producer.options import (
    DEFAULT_BUFFER_BYTES,
    HashName,
    OptionsKey,
    Partitioner,
    ProducerOptions,
)
from keelmq.client._producer.pool import ProducerPool
from keelmq.client._producer.producer import Producer
from keelmq.client._producer.results import ErrorCallback, FlushError, merge_flush_errors
from keelmq.client._producer.transactions import CheckCallback
from keelmq.client._tracing.hooks import NO_TRACER, Tracer
from keelmq.client._tracing.option import Tracing, tracer_for
from keelmq.client._validate import Seconds, seconds, utf8
from keelmq.protocol.commands.link import Hello, Identity
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.rpc.progress import ProgressTimeout

_MAX_CLIENT_ID_BYTES = 256


class ClientCore:
    """Owns a cluster's connections, and the producers and consumers that use them.

    It is the working part of both the async and the blocking `Client`. Closing flushes the
    producers before the consumers commit.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.loop = asyncio.get_running_loop()
        self._closed = False
        self.admin = Admin(cluster)
        self.producers = ProducerPool(cluster)
        self._consumers: set[ConsumerCore | SharedCore] = set()

    def consumer(self, options: ConsumerOptions, group: GroupOptions | None) -> ConsumerCore:
        self.cluster.check_open()
        check_loop(self.loop)
        consumer = ConsumerCore(self.cluster, options, group, self._consumers.discard)
        self._consumers.add(consumer)
        return consumer

    def shared_consumer(self, options: SharedOptions) -> SharedCore:
        self.cluster.check_open()
        check_loop(self.loop)
        consumer = SharedCore(self.cluster, options, self._consumers.discard)
        self._consumers.add(consumer)
        return consumer

    def mark_interrupted(self) -> None:
        """Tell the consumers that what they handed out last may be only half done."""
        for consumer in self._consumers:
            consumer.mark_interrupted()

    async def close(self, timeout_s: float) -> None:
        if self._closed:
            return
        check_loop(self.loop)
        # One consumer's callback may raise, which must not cut short the closing of the others.
        callback_errors: list[BaseException] = []
        try:
            async with ProgressTimeout(timeout_s):
                await self.producers.drain()
                # Consumers commit last, since their messages may have led to those sends.
                closing = [consumer.close() for consumer in self._consumers]
                outcomes = await asyncio.gather(*closing, return_exceptions=True)
                callback_errors += filter(None, outcomes)
                await self.producers.say_goodbye()
                await self.producers.drain()  # Sends were still accepted during those waits.
        except TimeoutError:
            pass
        finally:
            consumers = list(self._consumers)
            unreported = self.producers.abort()
            for consumer in consumers:
                consumer.abort()
            await self.cluster.close()
            await self.producers.wait_closed()
            for consumer in consumers:
                await consumer.close()
            self._closed = True
        if unreported:
            raise merge_flush_errors(unreported) from next(iter(callback_errors), None)
        if callback_errors:
            raise callback_errors[0]


Opener = Callable[[], Coroutine[Any, Any, ClientCore]]


class Client:
    """A connection to a cluster, bound to the event loop that made it."""

    def __init__(self, core: ClientCore, tracer: Tracer = NO_TRACER) -> None:
        self.admin = core.admin
        self._core = core
        self._cluster = core.cluster
        self._tracer = tracer
        self._producers: WeakValueDictionary[OptionsKey, Producer] = WeakValueDictionary()

    def producer(
        self,
        *,
        compression: str | None = None,
        linger: Seconds = 0,
        timeout: Seconds = 30,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        partitioner: Partitioner | HashName | None = None,
        on_error: ErrorCallback | None = None,
        group: str | None = None,
        check: CheckCallback | None = None,
    ) -> Producer:
        """The producer with these settings; the same arguments give the same one."""
        self._cluster.check_open()
        options = ProducerOptions.checked(
            compression, linger, timeout, buffer_bytes, partitioner, on_error, group, check
        )
        if (producer := self._producers.get(options.weak_key)) is None:
            loop = self._core.loop
            # One that answers checks may never be called, so it is refused at once.
            if asyncio.get_running_loop() is not loop and check is None:
                return Producer(self._core.producers.refusing(options), self._tracer)
            core = self._core.producers.get(options, TaskCallers(loop))
            producer = self._producers[core.options.weak_key] = Producer(core, self._tracer)
            core.keep_alive(producer)
        return producer

    def consumer(
        self,
        topics: str | Iterable[str],
        *,
        group: str | None = None,
        start: Literal["earliest", "latest"] | datetime = "earliest",
        tags: str | Iterable[str] | None = None,
        auto_commit: bool = True,
        on_assign: QueuesCallback | None = None,
        on_revoke: QueuesCallback | None = None,
        on_lost: QueuesCallback | None = None,
        on_gap: Literal["warn", "error"] = "warn",
        session_timeout: Seconds = 10,
        max_processing_time: Seconds = 300,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
    ) -> Consumer:
        """A new consumer, which starts at `async with` or first use.

        The members of a group share the topics' queues and store their offsets. Without a group
        it reads every queue and stores nothing.
        """
        self._cluster.check_open()
        options = ConsumerOptions.checked(topics, start, tags, on_gap, prefetch_bytes)
        callbacks = Callbacks(on_assign, on_revoke, on_lost)
        membership = GroupOptions.checked(
            group, auto_commit, callbacks, session_timeout, max_processing_time
        )
        handler_span = self._tracer.processing if self._tracer.enabled else None
        return Consumer(self._core.consumer(options, membership), handler_span)

    def shared_consumer(
        self,
        topics: str | Iterable[str],
        *,
        group: str,
        start: Literal["earliest", "latest"] | datetime = "earliest",
        tags: str | Iterable[str] | None = None,
        lease: Seconds = 30,
        retry: Retry = Retry(),  # noqa: B008
        priority: bool = False,
    ) -> SharedConsumer:
        """A new worker, which starts at `async with` or first use.

        Each message goes to one member of the group, whatever its queue. A member that is silent
        for `lease` loses its messages. With `priority`, a topic is served only while those before
        it in the list have nothing ready.
        """
        self._cluster.check_open()
        options = SharedOptions.checked(topics, group, start, tags, lease, retry, priority)
        handler_span = self._tracer.processing if self._tracer.enabled else None
        return SharedConsumer(self._core.shared_consumer(options), handler_span)

    async def close(self, timeout: Seconds = 10) -> None:
        """Flush the producers and close the consumers, until `timeout` passes with no progress.

        Raises `FlushError` for failed messages that neither `flush` nor `on_error` has reported.
        If cancelled, it still closes, and fails what was unsent.
        """
        await self._core.close(seconds(timeout, "timeout"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self._core.mark_interrupted()
        try:
            await self.close()
        except FlushError:
            if error is None:  # Otherwise it would hide that error. The log has the failures.
                raise


class _Connecting(Coroutine[Any, Any, Client]):
    """A coroutine that can also stand in `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, Client]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Client]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Client:
        self._client = await self._opening
        return self._client

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._client.__aexit__(kind, error, traceback)


def connect(
    namesrv: str | Iterable[str] | None = None,
    *,
    token: str | None = None,
    tls: Tls | None = None,
    client_id: str | None = None,
    tracing: Tracing = False,
) -> _Connecting:
    """Connect to a cluster through its NameServers. Await it, or use it in `async with`.

    `namesrv` is `"a:9876,b:9876"` or a list; by default `$KEELMQ_NAMESRV`, then 127.0.0.1:9876.
    Where clusters share NameServers, end it with `/NAME` or set `$KEELMQ_CLUSTER`.
    `token` is by default `$KEELMQ_TOKEN`. `tls` is True, the path of the authorities to trust, or
    an `ssl.SSLContext`; by default `$KEELMQ_TLS`.
    `tracing` is True, or a `TracerProvider`, for OpenTelemetry spans from producer to handler.
    """
    opener = checked_opener(namesrv, token=token, tls=tls, client_id=client_id)
    return _Connecting(_open_client(opener, tracer_for(tracing)))


def checked_opener(
    namesrv: str | Iterable[str] | None,
    *,
    token: str | None,
    tls: Tls | None,
    client_id: str | None,
) -> Opener:
    """Check the arguments of `connect`, and return a function that connects with them."""
    if client_id is not None and (
        not isinstance(client_id, str) or len(utf8(client_id, "client_id")) > _MAX_CLIENT_ID_BYTES
    ):
        raise InvalidArgument(f"client_id must be a str of at most {_MAX_CLIENT_ID_BYTES} bytes")
    checked_token = token_from(token)
    bootstrap = Bootstrap.of(namesrv)
    context = tls_from(tls)

    async def open_core() -> ClientCore:
        # The default is made here, since a blocking client connects again in each forked child.
        name = f"{socket.gethostname()[:64]}-{os.getpid()}" if client_id is None else client_id
        hello = Hello(identity=Identity(role="client", name=name), token=checked_token)
        return ClientCore(await Cluster.open(bootstrap, hello, context))

    return open_core


async def _open_client(opener: Opener, tracer: Tracer) -> Client:
    return Client(await opener(), tracer)
