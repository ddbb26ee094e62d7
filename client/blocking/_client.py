"""`connect`, and the blocking client that it gives."""

import inspect
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Literal, Self
from weakref import WeakValueDictionary

from keelmq.client._client import checked_opener
from keelmq.client._config import Tls
from keelmq.client._consumer.options import (
    DEFAULT_PREFETCH_BYTES,
    Callbacks,
    ConsumerOptions,
    GroupOptions,
    QueuesCallback,
)
from keelmq.client._consumer.retries.policy import Retry
from keelmq.client._consumer.shared.options import SharedOptions
from keelmq.client._producer.options import (
    DEFAULT_BUFFER_BYTES,
    HashName,
    OptionsKey,
    Partitioner,
    ProducerOptions,
)
from keelmq.client._producer.results import ErrorCallback, FlushError
from keelmq.client._producer.transactions import CheckCallback
from keelmq.client._tracing.hooks import Tracer
from keelmq.client._tracing.option import Tracing, tracer_for
from keelmq.client._validate import Seconds, seconds
from keelmq.client.blocking._admin import Admin
from keelmq.client.blocking._consumer.consumer import Consumer
from keelmq.client.blocking._consumer.shared import SharedConsumer
from keelmq.client.blocking._producer import Producer
from keelmq.client.blocking._runtime.call import Call, check_may_block, in_callers_thread
from keelmq.client.blocking._runtime.runtime import CLOSE_SLACK_S, CLOSE_TIMEOUT_S
from keelmq.client.blocking._runtime.wrapping import RuntimeByProcess
from keelmq.protocol.errors import Closed, InvalidArgument

_KEPT_PRODUCERS = 32


class Client:
    """A connection to a cluster, made at first use. Threads and forked children may share it."""

    def __init__(self, runtimes: RuntimeByProcess, tracer: Tracer) -> None:
        self.admin = Admin(runtimes)
        self._runtimes = runtimes
        self._tracer = tracer
        self._producers: WeakValueDictionary[OptionsKey, Producer] = WeakValueDictionary()
        # A new `Producer` must ask the loop for its queue, so the latest are kept even if dropped.
        self._latest_producers: deque[Producer] = deque(maxlen=_KEPT_PRODUCERS)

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
        """The producer with these settings; the same arguments give the same one.

        `partitioner` and `on_error` run on the client's thread, and cannot make blocking calls.
        With `check`, which runs on another thread and can, it connects at once in the background.
        """
        self._runtimes.check_open()
        options = ProducerOptions.checked(
            compression, linger, timeout, buffer_bytes, partitioner, on_error, group, check
        )
        if inspect.iscoroutinefunction(check):
            raise InvalidArgument("check is async: give the blocking SDK a plain function")
        settings = {
            "compression": compression,
            "linger": linger,
            "timeout": timeout,
            "buffer_bytes": buffer_bytes,
            "partitioner": partitioner,
            "on_error": on_error,
            "group": group,
            "check": check,
        }
        if check is not None:
            self._runtimes.current().answer_checks(settings)
        made = Producer(self._runtimes, settings, options, self._tracer)
        if (producer := self._producers.setdefault(options.weak_key, made)) is made:
            self._latest_producers.append(made)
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
        """A new consumer, which starts at `with` or first use.

        The members of a group share the topics' queues and store their offsets. Without a group
        it reads every queue and stores nothing. Callbacks run inside the caller's poll or close.
        """
        self._runtimes.check_open()
        options = ConsumerOptions.checked(topics, start, tags, on_gap, prefetch_bytes)
        callbacks = Callbacks(on_assign, on_revoke, on_lost)
        GroupOptions.checked(group, auto_commit, callbacks, session_timeout, max_processing_time)
        settings: dict[str, object] = {
            "topics": options.topics,
            "group": group,
            "start": start,
            "tags": options.tags,
            "auto_commit": auto_commit,
            "on_gap": on_gap,
            "session_timeout": session_timeout,
            "max_processing_time": max_processing_time,
            "prefetch_bytes": prefetch_bytes,
        }
        for name, callback in callbacks._asdict().items():
            if inspect.iscoroutinefunction(callback):
                raise InvalidArgument(f"{name} is async: give the blocking SDK a plain function")
            settings[name] = in_callers_thread(callback)
        handler_span = self._tracer.processing if self._tracer.enabled else None
        return Consumer(self._runtimes, settings, handler_span)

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
        """A new worker, which starts at `with` or first use.

        Each message goes to one member of the group, whatever its queue. A member that is silent
        for `lease` loses its messages. With `priority`, a topic is served only while those before
        it in the list have nothing ready.
        """
        self._runtimes.check_open()
        options = SharedOptions.checked(topics, group, start, tags, lease, retry, priority)
        handler_span = self._tracer.processing if self._tracer.enabled else None
        return SharedConsumer(self._runtimes, options, handler_span)

    def close(self, timeout: Seconds = CLOSE_TIMEOUT_S) -> None:
        """Flush the producers and close the consumers, until `timeout` passes with no progress.

        Raises `FlushError` for failed messages that neither `flush` nor `on_error` has reported.
        If interrupted, it still closes, and fails what was unsent.
        """
        self._close(seconds(timeout, "timeout"), interrupted=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._close(CLOSE_TIMEOUT_S, interrupted=error is not None)
        except FlushError:
            if error is None:  # Otherwise it would hide that error. The log has the failures.
                raise

    def _close(self, timeout_s: float, *, interrupted: bool) -> None:
        check_may_block()
        self._runtimes.mark_closed()
        if (runtime := self._runtimes.running) is not None:
            close = partial(runtime.close, timeout_s, interrupted=interrupted)
            call = Call(runtime.thread, close, runtime.closing_time)
            try:
                with suppress(Closed):  # An earlier call or another thread may have closed it.
                    call.run(timeout_s + CLOSE_SLACK_S)
            except FlushError:
                runtime.thread.join(CLOSE_SLACK_S)
                raise
            runtime.thread.join(CLOSE_SLACK_S)


def connect(
    namesrv: str | Iterable[str] | None = None,
    *,
    token: str | None = None,
    tls: Tls | None = None,
    client_id: str | None = None,
    tracing: Tracing = False,
) -> Client:
    """A client that connects at first use. End it with `with` or `close`, or leave it to the exit.

    `namesrv` is `"a:9876,b:9876"` or a list; by default `$KEELMQ_NAMESRV`, then 127.0.0.1:9876.
    Where clusters share NameServers, end it with `/NAME` or set `$KEELMQ_CLUSTER`.
    `token` is by default `$KEELMQ_TOKEN`. `tls` is True, the path of the authorities to trust, or
    an `ssl.SSLContext`; by default `$KEELMQ_TLS`.
    `tracing` is True, or a `TracerProvider`, for OpenTelemetry spans from producer to handler.
    """
    opener = checked_opener(namesrv, token=token, tls=tls, client_id=client_id)
    return Client(RuntimeByProcess(opener), tracer_for(tracing))
