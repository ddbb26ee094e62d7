"""The blocking producer and its transactions.

`enqueue` appends to a `SendQueue` and returns. Every other call waits for the loop, where it comes
after all that is queued. Spans begin and end in the caller's thread.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Self

from keelmq.client._producer.callers import Caller
from keelmq.client._producer.options import ProducerOptions
from keelmq.client._producer.producer import Producer as AsyncProducer
from keelmq.client._producer.results import Receipt
from keelmq.client._producer.transactions import Transaction as AsyncTransaction
from keelmq.client._tracing.hooks import SendSpan, Tracer
from keelmq.client._validate import (
    OVERHEAD_BYTES,
    Body,
    HeadersLike,
    Seconds,
    body_bytes,
    checked_headers,
)
from keelmq.client.blocking._runtime.call import Call
from keelmq.client.blocking._runtime.callers import working_for
from keelmq.client.blocking._runtime.runtime import Runtime
from keelmq.client.blocking._runtime.send_queue import SendQueue
from keelmq.client.blocking._runtime.wrapping import RuntimeByProcess, Wrapper, blocking
from keelmq.protocol.batch import Key
from keelmq.protocol.errors import Closed
from keelmq.protocol.limits import MAX_KEY_BYTES
from keelmq.protocol.names import check_name


class Producer(Wrapper):
    """Made by `mq.producer()`. Any number of threads may share it, and it works after a fork."""

    def __init__(
        self,
        runtimes: RuntimeByProcess,
        settings: dict[str, Any],
        options: ProducerOptions,
        tracer: Tracer,
    ) -> None:
        super().__init__(runtimes)
        self._settings = settings
        self._options = options  # The client's table needs this to be held.
        self._tracer = tracer
        self._send_queue: SendQueue | None = None  # The first call in each process sets it.
        # This is the same queue, but stays None with tracing, so the fast path need not ask.
        self._untraced_queue: SendQueue | None = None

    def send(
        self,
        topic: str,
        body: Body,
        *,
        key: Key | None = None,
        tag: str | None = None,
        headers: HeadersLike | None = None,
        id: str | None = None,
        queue: int | None = None,
        delay: Seconds | None = None,
        deliver_at: datetime | None = None,
        timeout: Seconds | None = None,
        created_at: datetime | None = None,
    ) -> Receipt:
        """Send a message and wait for its acknowledgement. Concurrent sends share batches.

        If interrupted once the message is buffered, it goes on as if it had been enqueued.
        """
        send: Callable[..., Receipt] = partial(
            self._run,
            AsyncProducer.send,
            topic,
            body,
            key=key,
            tag=tag,
            id=id,
            queue=queue,
            delay=delay,
            deliver_at=deliver_at,
            timeout=timeout,
            created_at=created_at,
        )
        if not self._tracer.enabled:
            return send(headers=headers)
        with self._tracer.start_send("send", topic) as span:
            receipt = send(headers=span.inject(headers))
            span.record_receipt(receipt)
            return receipt

    # As in the async SDK, the options are not keyword-only because that makes each call slower.
    def enqueue(
        self,
        topic: str,
        body: Body,
        key: Key | None = None,
        tag: str | None = None,
        headers: HeadersLike | None = None,
        id: str | None = None,
        queue: int | None = None,
        delay: Seconds | None = None,
        deliver_at: datetime | None = None,
        timeout: Seconds | None = None,
        created_at: datetime | None = None,
    ) -> None:
        """Buffer a message, waiting only for room or for a new topic's routes.

        A later failure goes to `on_error` (else the log) and to `flush`. If this is interrupted,
        the message is either not taken or sent as usual.
        """
        # This fast path is written out, since a call would cost as much as it does.
        send_queue = self._untraced_queue
        if (
            send_queue is not None
            and id is None
            and queue is None
            and delay is None
            and deliver_at is None
            and timeout is None
            and created_at is None
            and type(topic) is str
            and topic in send_queue.ready_topics
        ):
            if type(body) is not bytes:
                body = body_bytes(body)
            if key is None and tag is None and headers is None:
                room_bytes = send_queue.room_bytes - (len(body) + OVERHEAD_BYTES)
                if room_bytes >= 0:
                    send_queue.room_bytes = room_bytes
                    try:
                        run = send_queue.local.run
                        may_join = run.topic == topic and send_queue.items[-1] is run
                    except (AttributeError, IndexError):
                        may_join = False
                    if may_join:
                        run.bodies.append(body)
                        if not run.is_open:
                            send_queue.add_again(run)
                    else:
                        send_queue.add_bare(topic, body)
                    if send_queue.awake[0] or send_queue.wake():
                        return
            else:
                if (
                    (type(key) is bytes or (type(key) is str and key.isascii()))
                    and len(key) <= MAX_KEY_BYTES
                    and (tag is None or type(tag) is str)
                    and (tag_cost := send_queue.validator.tag_costs.get(tag))
                ):
                    size_bytes = len(body) + len(key) + tag_cost
                else:
                    size_bytes = send_queue.validator.validate(topic, body, key, tag).size_bytes
                if headers is not None:
                    headers, headers_bytes = checked_headers(headers)
                    size_bytes += headers_bytes
                if size_bytes <= send_queue.room_bytes:
                    try:
                        caller = send_queue.local.caller
                    except AttributeError:
                        caller = send_queue.callers.identify()
                    send_queue.room_bytes -= size_bytes
                    send_queue.items.append((caller, topic, body, key, tag, headers))
                    if send_queue.awake[0] or send_queue.wake():
                        return

        if not self._tracer.enabled:
            self._enqueue(
                topic, body, key, tag, headers, id, queue, delay, deliver_at, timeout, created_at
            )
            return
        with self._tracer.start_send("enqueue", topic) as span:
            headers = span.inject(headers)
            self._enqueue(
                topic, body, key, tag, headers, id, queue, delay, deliver_at, timeout, created_at
            )

    def _enqueue(self, topic: str, body: Body, *options: Any) -> None:
        """Queue any message, or else wait for the loop to take it. `options` are `enqueue`'s."""
        if type(body) is not bytes:
            body = body_bytes(body)  # A model's serializers belong in the caller's thread.
        if type(topic) is not str:
            topic = check_name(topic, "topic name")
        send_queue = self._send_queue
        if send_queue is not None and topic in send_queue.ready_topics:
            message = send_queue.validator.validate(topic, body, *options)
            if send_queue.offer(message):
                return
        self._run(_enqueue_for, self._runtime().callers.identify(), topic, body, *options)

    def flush(self) -> None:
        """Wait for all that was enqueued. If this returns, the caller's messages are stored.

        Raises `FlushError`, once, for this thread's failed messages, and for those of other
        threads that have not flushed for themselves.
        """
        runtime = self._runtimes.running
        if runtime is None:
            return  # Nothing was sent from this process.
        send_queue = self._send_queue
        if send_queue is None or send_queue.thread is not runtime.thread:
            # An earlier object with these settings may have enqueued, and since been freed.
            send_queue = runtime.find_send_queue(self._settings)
            if send_queue is None:
                return
        if runtime.thread.ended and self._runtimes.closed:
            send_queue.flush_after_close()
        else:
            Call(runtime.thread, partial(send_queue.flush, runtime.callers.identify())).run()

    _send_batch = blocking(AsyncProducer.send_batch)

    def send_batch(
        self,
        topic: str,
        bodies: Iterable[Body],
        *,
        key: Key | Sequence[Key | None] | None = None,
        tag: str | Sequence[str | None] | None = None,
        headers: HeadersLike | Sequence[HeadersLike | None] | None = None,
        id: Sequence[str | None] | None = None,
        queue: int | None = None,
        delay: Seconds | None = None,
        deliver_at: datetime | None = None,
        timeout: Seconds | None = None,
        created_at: datetime | Sequence[datetime | None] | None = None,
    ) -> Sequence[Receipt]:
        """Store messages side by side on one queue, all or none.

        `key`, `tag`, `headers` and `created_at` are one value for all, or a list with one for each.
        If interrupted once the batch is buffered, it goes on as if it had been enqueued.
        """
        with self._tracer.start_send("send_batch", topic) as span:
            receipts = self._send_batch(
                topic,
                bodies,
                key=key,
                tag=tag,
                headers=span.inject_each(headers),
                id=id,
                queue=queue,
                delay=delay,
                deliver_at=deliver_at,
                timeout=timeout,
                created_at=created_at,
            )
            span.record_count(len(receipts))
            return receipts

    def transaction(
        self,
        topic: str,
        body: Body,
        *,
        key: Key | None = None,
        tag: str | None = None,
        headers: HeadersLike | None = None,
        id: str | None = None,
        queue: int | None = None,
        delay: Seconds | None = None,
        deliver_at: datetime | None = None,
        timeout: Seconds | None = None,
        created_at: datetime | None = None,
        check_after: Seconds = 60,
    ) -> "Transaction":
        """For `with`: entering stores the message undelivered, and leaving commits it.

        After an exception or a crash, a producer of this group is asked every `check_after`.
        """
        span = self._tracer.start_send("transaction", topic)
        with span.ending_on_error():
            transaction = self._run(
                AsyncProducer.transaction,
                topic,
                body,
                key=key,
                tag=tag,
                headers=span.inject(headers),
                id=id,
                queue=queue,
                delay=delay,
                deliver_at=deliver_at,
                timeout=timeout,
                created_at=created_at,
                check_after=check_after,
            )
        assert self._send_queue is not None
        return Transaction(self._runtimes, self._send_queue, transaction, span)

    def begin(
        self,
        topic: str,
        body: Body,
        *,
        key: Key | None = None,
        tag: str | None = None,
        headers: HeadersLike | None = None,
        id: str | None = None,
        queue: int | None = None,
        delay: Seconds | None = None,
        deliver_at: datetime | None = None,
        timeout: Seconds | None = None,
        created_at: datetime | None = None,
        check_after: Seconds = 60,
    ) -> "Transaction":
        """Store a message undelivered, for `commit` or `rollback` to decide.

        If neither is called, a producer of this group is asked every `check_after`.
        """
        with self._tracer.start_send("transaction", topic) as span:
            transaction = self._run(
                AsyncProducer.begin,
                topic,
                body,
                key=key,
                tag=tag,
                headers=span.inject(headers),
                id=id,
                queue=queue,
                delay=delay,
                deliver_at=deliver_at,
                timeout=timeout,
                created_at=created_at,
                check_after=check_after,
            )
        assert self._send_queue is not None
        return Transaction(self._runtimes, self._send_queue, transaction, SendSpan())

    cancel = blocking(AsyncProducer.cancel)

    async def _target(self, runtime: Runtime) -> AsyncProducer:
        if self._send_queue is None or self._send_queue.thread is not runtime.thread:
            self._send_queue = await runtime.send_queue_for(self._settings)
            self._untraced_queue = None if self._tracer.enabled else self._send_queue
        await self._send_queue.wait_until_popped()
        return self._send_queue.producer


class Transaction(Wrapper):
    """Made by `producer.transaction()` for one `with`, or by `producer.begin()`."""

    def __init__(
        self,
        runtimes: RuntimeByProcess,
        send_queue: SendQueue,
        transaction: AsyncTransaction,
        span: SendSpan,
    ) -> None:
        super().__init__(runtimes)
        self.id = transaction.id
        self._send_queue = send_queue
        self._transaction = transaction
        self._span = span

    @property
    def receipt(self) -> Receipt | None:
        """This is None until the transaction is committed."""
        return self._transaction.receipt

    def __enter__(self) -> Self:
        with self._span.ending_on_error():
            self._run(AsyncTransaction.__aenter__)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """After an exception only the check can tell whether the caller's own work was done."""
        with self._span:
            if error is None:
                self._run(AsyncTransaction.__aexit__, None, None, None)
            self._span.record_transaction(self.receipt, error)

    commit = blocking(AsyncTransaction.commit)

    def rollback(self) -> None:
        """Drop the message."""
        self._run(_roll_back)

    def _runtime(self) -> Runtime:
        runtime = self._runtimes.running
        if runtime is None or runtime.thread is not self._send_queue.thread:
            raise Closed("the transaction began before the fork: only the parent can end it")
        return runtime

    async def _target(self, runtime: Runtime) -> AsyncTransaction:
        await self._send_queue.wait_until_popped()
        return self._transaction


async def _enqueue_for(producer: AsyncProducer, caller: Caller, *arguments: Any) -> None:
    working_for.set(caller)
    await producer.enqueue(*arguments)


async def _roll_back(transaction: AsyncTransaction) -> None:
    await transaction.rollback()
