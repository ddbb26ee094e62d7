"""The public producer. Its fast paths are written out, since a call would double their cost."""

import asyncio
import secrets
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from keelmq.client._aio import check_loop
from keelmq.client._handles import cancel_delayed
from keelmq.client._message import cell
from keelmq.client._producer.batch import NO_ROOM
from keelmq.client._producer.core import ProducerCore
from keelmq.client._producer.message import DeferralFields
from keelmq.client._producer.results import Receipt, Receipts
from keelmq.client._producer.transactions import Transaction
from keelmq.client._tracing.hooks import NO_TRACER, Tracer
from keelmq.client._validate import (
    OVERHEAD_BYTES,
    Body,
    HeadersLike,
    Seconds,
    body_bytes,
    checked_headers,
    delay_ms,
)
from keelmq.protocol.batch import Key, default_id
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.limits import MAX_HEADERS, MAX_HEADERS_BYTES, MAX_KEY_BYTES

# A key of this many characters is within the limit, however many bytes each of them takes.
_SHORT_KEY = MAX_KEY_BYTES // 4


class Producer:
    """Made by `mq.producer()`. Any number of tasks may share it."""

    def __init__(self, core: ProducerCore, tracer: Tracer = NO_TRACER) -> None:
        self._core = core
        self._tracer = tracer
        self._loop = asyncio.get_running_loop()
        self._validator = core.validator
        self._caller_token = core.callers.token
        self._hash_key = core.options.hash_key
        self._header_costs = core.validator.header_costs
        self._tag_costs = core.validator.tag_costs
        # A traced producer sees no shortcuts, so the fast paths need not ask about tracing.
        self._unkeyed_batches = {} if tracer.enabled else core.accumulator.unkeyed_batches
        self._keyed_batches = {} if tracer.enabled else core.accumulator.keyed_batches

    async def send(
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

        If cancelled once the message is buffered, it goes on as if it had been enqueued.
        """
        if (
            key is None
            and tag is None
            and headers is None
            and id is None
            and queue is None
            and delay is None
            and deliver_at is None
            and timeout is None
            and created_at is None
            and type(body) is bytes
            and type(topic) is str
        ):
            batch = self._unkeyed_batches.get(topic, NO_ROOM)
            room_bytes = batch.room_bytes - len(body) - OVERHEAD_BYTES
            # In another event loop there is no token, and the core refuses the call.
            if room_bytes >= 0 and self._caller_token() is not None:
                future: asyncio.Future[Receipt] = self._loop.create_future()
                batch.room_bytes = room_bytes
                batch.receipts[len(batch.bodies)] = future
                batch.bodies.append(body)
                return await future

        if not self._tracer.enabled:
            message = self._validator.validate(
                topic, body, key, tag, headers, id, queue, delay, deliver_at, timeout, created_at
            )
            return await self._core.send(message)
        with self._tracer.start_send("send", topic) as span:
            headers = span.inject(headers)
            message = self._validator.validate(
                topic, body, key, tag, headers, id, queue, delay, deliver_at, timeout, created_at
            )
            receipt = await self._core.send(message)
            span.record_receipt(receipt)
            return receipt

    # The options are not keyword-only, because CPython looks up each such default by name at every
    # call. That would be a fifth of the cost of an `enqueue`.
    async def enqueue(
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

        A later failure goes to `on_error` (else the log) and to `flush`. If this is cancelled,
        the message is either not taken or sent as usual.
        """
        # The fast paths are written out, since a call would cost as much as they do.
        if (
            id is None
            and queue is None
            and delay is None
            and deliver_at is None
            and timeout is None
            and created_at is None
        ):
            try:
                if type(body) is not bytes:
                    body = body_bytes(body)
                if key is None and tag is None and headers is None:
                    batch = self._unkeyed_batches[topic]
                    room_bytes = batch.room_bytes - (len(body) + OVERHEAD_BYTES)
                    if room_bytes >= 0:
                        if (
                            not batch.caller_coroutine.cr_running
                            and batch.caller_token is not self._caller_token()
                        ):
                            self._core.change_owner(batch)
                        batch.room_bytes = room_bytes
                        batch.bodies.append(body)
                        return
                else:
                    size_bytes = len(body) + self._tag_costs[tag]
                    if key is None:
                        batch = self._unkeyed_batches[topic] if tag is None else NO_ROOM
                    elif (type(key) is str or type(key) is bytes) and len(key) <= _SHORT_KEY:
                        raw_key = key.encode() if isinstance(key, str) else key
                        by_queue = self._keyed_batches[topic]
                        batch = by_queue[self._hash_key(raw_key) % len(by_queue)]
                        size_bytes += len(raw_key)
                    else:
                        batch = NO_ROOM
                    if headers is not None:
                        # Known names with ASCII values need no more checks than these.
                        headers_bytes = 0
                        copied: Any = None
                        if type(headers) is dict and len(headers) <= MAX_HEADERS:
                            copied = headers.copy()
                            for name in copied:
                                value = copied[name]
                                if type(name) is str and type(value) is str and value.isascii():
                                    headers_bytes += self._header_costs[name] + len(value)
                                else:
                                    headers_bytes = 0
                                    break
                        if not 0 < headers_bytes <= MAX_HEADERS_BYTES:
                            copied, headers_bytes = checked_headers(headers)
                        size_bytes += headers_bytes
                    if size_bytes <= batch.room_bytes or self._core.try_enlarge(batch, size_bytes):
                        if (
                            not batch.caller_coroutine.cr_running
                            and batch.caller_token is not self._caller_token()
                        ):
                            self._core.change_owner(batch)
                        if headers is not None and copied:
                            batch.headers[len(batch.bodies)] = copied
                        batch.room_bytes -= size_bytes
                        batch.bodies.append(body)
                        if key is not None:
                            batch.keys.append(key)
                            batch.tags.append(tag)
                        return
            except (LookupError, TypeError, ValueError):
                pass  # There is no shortcut yet, or the validator will name a bad argument.

        if not self._tracer.enabled:
            message = self._validator.validate(
                topic, body, key, tag, headers, id, queue, delay, deliver_at, timeout, created_at
            )
            await self._core.enqueue(message)
            return
        with self._tracer.start_send("enqueue", topic) as span:
            headers = span.inject(headers)
            message = self._validator.validate(
                topic, body, key, tag, headers, id, queue, delay, deliver_at, timeout, created_at
            )
            await self._core.enqueue(message)

    async def flush(self) -> None:
        """Wait for all that was enqueued. If this returns, the caller's messages are stored.

        Raises `FlushError`, once, for this task's failed messages, and for those of other tasks
        that have not flushed for themselves.
        """
        await self._core.flush()

    async def send_batch(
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
        If cancelled once the batch is buffered, it goes on as if it had been enqueued.
        """
        with self._tracer.start_send("send_batch", topic) as span:
            batch = self._validator.encode_atomic_batch(
                topic,
                bodies,
                keys=key,
                tags=tag,
                headers=span.inject_each(headers),
                ids=id,
                created=created_at,
                queue=queue,
                delay=delay,
                deliver_at=deliver_at,
                timeout=timeout,
                id_prefix=self._core.delivery.new_id_prefix(),
            )
            receipts: Sequence[Receipt] = []
            if batch is not None:
                first = await self._core.send_atomic(batch)
                receipts = Receipts(first, batch.count, batch.columns.ids, batch.id_prefix)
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
    ) -> Transaction:
        """For `async with`: entering stores the message undelivered, and leaving commits it.

        After an exception or a crash, a producer of this group is asked every `check_after`.
        """
        core = self._core
        span = self._tracer.start_send("transaction", topic)
        with span.ending_on_error():
            if core.options.check is None:
                raise InvalidArgument(
                    "a transaction needs a checker, to decide it after a crash: make the producer "
                    "with mq.producer(group=..., check=...)"
                )
            batch = self._validator.encode_atomic_batch(
                topic,
                [body],
                keys=[key],
                tags=[tag],
                headers=[span.inject(headers)],
                ids=[id],
                created=[created_at],
                queue=queue,
                delay=delay,
                deliver_at=deliver_at,
                timeout=timeout,
                id_prefix=core.delivery.new_id_prefix(),
            )
            assert batch is not None
            transaction_id = secrets.randbits(64) or 1
            batch.deferral = (batch.deferral or DeferralFields())._replace(
                transaction=transaction_id,
                group=core.options.group,
                check_after_ms=delay_ms(check_after, "check_after"),
            )
        message_id = cell(batch.columns.ids, 0) or default_id(batch.id_prefix, 0)
        store = partial(core.send_atomic, batch)
        return Transaction(
            self._loop, core.cluster, transaction_id, message_id, store, batch.timeout_s, span
        )

    async def begin(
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
    ) -> Transaction:
        """Store a message undelivered, for `commit` or `rollback` to decide.

        If neither is called, a producer of this group is asked every `check_after`.
        """
        # The span ends here, since nothing says that the transaction will ever be ended.
        with self._tracer.start_send("transaction", topic) as span:
            transaction = Producer(self._core).transaction(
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
            return await transaction.__aenter__()

    async def cancel(self, handle: str) -> bool:
        """Cancel a delayed message by its receipt's `handle`, as durably as a send.

        Returns True if it will now never be delivered, also on a repeat, and False if it has been.
        """
        check_loop(self._loop)
        return await cancel_delayed(self._core.cluster, handle, self._core.options.timeout_s)
