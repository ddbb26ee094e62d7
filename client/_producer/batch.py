"""A batch on its way to a broker, and the batches that are bound for one queue."""

import asyncio
import math
from collections import deque
from itertools import islice, repeat
from typing import Any

from keelmq.client._message import cell
from keelmq.client._producer.callers import NEVER_RUNNING, Caller, coroutine_of
from keelmq.client._producer.message import DeferralFields, OutgoingMessage
from keelmq.client._producer.results import FailedMessage, Receipt
from keelmq.client._time import as_nearest_time, as_time
from keelmq.protocol.batch import (
    Columns,
    DecodedBatch,
    EncodedBatch,
    Headers,
    Key,
    decode_batch,
    default_id,
    encode_batch,
)
from keelmq.protocol.compression import Codec
from keelmq.protocol.errors import KeelError
from keelmq.protocol.limits import DEDUPLICATION_WINDOW

_NOT_ENCODED = EncodedBatch((), 0, 0, 0)
_NOBODY = object()
_BUNDLED = DeferralFields()  # This is a bundle's own deferral, which equals no message's.


class OutgoingBatch:
    """Messages for one queue. A batch is open, then sealed, then resolved.

    It is a record that three parts fill in, each in its own fields. The one shared field is
    `room_bytes`: the tracker charges the buffer in advance, and whoever adds a message takes from
    that room, so that a message touches only one counter.
    """

    __slots__ = (
        "atomic",
        "bodies",
        "caller_coroutine",
        "caller_token",
        "charged_bytes",
        "created",
        "deadline",
        "deferral",
        "encoded",
        "error",
        "errors",
        "explicit_queue",
        "first_sent_at",
        "headers",
        "id_prefix",
        "ids",
        "in_flight",
        "keys",
        "last_owner",
        "movable",
        "opened_at",
        "outcome_unknown",
        "owners",
        "queue",
        "receipts",
        "resolved",
        "room_bytes",
        "sequence",
        "serial",
        "tags",
        "timeout_s",
        "times",
    )

    def __init__(
        self, queue: "QueueBatches", serial: int, id_prefix: bytes, charged_bytes: int
    ) -> None:
        # The accumulator writes these, as do the producer's fast paths, until the batch is sealed.
        self.bodies: list[bytes] = []
        self.keys: list[Key | None] = []  # `keys` and `tags` are empty, or as long as `bodies`.
        self.tags: list[str | None] = []
        self.headers: dict[int, Headers] = {}  # These four map an index in `bodies` to a value.
        self.ids: dict[int, str] = {}
        self.created: dict[int, int] = {}
        self.receipts: dict[int, asyncio.Future[Receipt]] = {}
        # Each of these enqueued the messages from its index up to the next one's.
        self.owners: dict[int, Caller] = {}
        self.last_owner: object = _NOBODY
        self.caller_token: object = _NOBODY  # A fast path with this token is the last owner.
        self.caller_coroutine = NEVER_RUNNING  # So is one that finds this running.
        self.deferral: DeferralFields | None = None
        self.times: list[DeferralFields] = []  # A bundle has each message's deferral here.
        self.atomic = False  # If so, its one receipt stands for every message.
        self.movable = True  # If so, any queue will do.
        self.explicit_queue = False  # If so, the caller or a custom partitioner chose the queue.
        self.encoded = _NOT_ENCODED

        # The delivery tracker writes these.
        self.serial = serial
        self.id_prefix = id_prefix
        self.charged_bytes = charged_bytes
        self.room_bytes = charged_bytes
        self.opened_at = 0.0
        self.timeout_s = 0.0
        self.deadline = 0.0
        self.resolved = False

        # The senders write these.
        self.queue = queue
        self.sequence = 0
        self.in_flight = False
        self.outcome_unknown = False
        self.error: KeelError | None = None  # The latest attempt met this error.
        self.errors = 0  # This leaves out those that an earlier batch caused.
        self.first_sent_at = math.inf

    @property
    def is_open(self) -> bool:
        return bool(self.bodies)

    def change_owner(self, owner: Caller, token: object = _NOBODY) -> None:
        """Say who enqueues the next messages."""
        self.owners[len(self.bodies)] = self.last_owner = owner
        self.caller_token = token
        self.caller_coroutine = coroutine_of(token)

    def add(
        self, message: OutgoingMessage, receipt: asyncio.Future[Receipt] | None, owner: Caller
    ) -> None:
        index = len(self.bodies)
        if receipt is None and owner is not self.last_owner:
            self.owners[index] = self.last_owner = owner
            self.caller_token = _NOBODY
            self.caller_coroutine = NEVER_RUNNING
        self.room_bytes -= message.size_bytes
        self.bodies.append(message.body)
        if self.keys or message.key is not None or message.tag is not None:
            if not self.keys:
                self.keys += repeat(None, index)
                self.tags += repeat(None, index)
            self.keys.append(message.key)
            self.tags.append(message.tag)
        if message.headers is not None:
            self.headers[index] = message.headers
        if self.deferral and message.deferral and message.deferral != self.deferral:
            if not self.times:
                self.times += repeat(self.deferral, index)
                self.deferral = _BUNDLED
            self.times.append(message.deferral)
        if message.id is not None:
            self.ids[index] = message.id
        if message.created_ms is not None:
            self.created[index] = message.created_ms
        if receipt is not None:
            self.receipts[index] = receipt

    def encode(self, codec: Codec) -> None:
        """Replace the messages by their encoding. The ids stay, for the receipts."""
        if self.keys or self.headers or self.ids or self.created:
            columns = Columns(
                self.keys or None,
                self.tags or None,
                self._dense(self.headers),
                self._dense(self.ids),
                self._dense(self.created),
            )
            self.encoded = encode_batch(self.bodies, self.id_prefix, columns, codec)
        else:
            self.encoded = encode_batch(self.bodies, self.id_prefix, codec=codec)
        self.bodies.clear()
        self.keys.clear()
        self.tags.clear()
        self.headers.clear()
        self.created.clear()
        self.caller_token = _NOBODY
        self.caller_coroutine = NEVER_RUNNING

    def _dense(self, sparse: dict[int, Any]) -> list[Any] | None:
        if len(sparse) == len(self.bodies):
            return list(sparse.values())
        return list(map(sparse.get, range(len(self.bodies)))) if sparse else None

    def decode(self) -> DecodedBatch:
        return decode_batch(memoryview(b"".join(self.encoded.parts)))

    def mark_resolved(self) -> None:
        """Free the data too, since a request or a queue may refer to the batch for a while yet."""
        self.resolved = True
        self.encoded = _NOT_ENCODED
        self.receipts.clear()
        self.owners.clear()

    def unawaited_messages(self, error: KeelError) -> dict[Caller, list[FailedMessage]]:
        """List the messages whose failure no caller is waiting to hear of, by owner."""
        awaited = {index for index, receipt in self.receipts.items() if not receipt.done()}
        deferral = self.deferral or DeferralFields()
        # Nobody expects the delivery of a transaction that never began.
        if (self.atomic and awaited) or deferral.transaction:
            return {}
        decoded = self.decode()
        columns = decoded.columns
        by_owner: dict[Caller, list[FailedMessage]] = {}
        owner = None
        for index, body in enumerate(decoded.bodies):
            owner = self.owners.get(index, owner)
            if index in awaited:
                continue
            waits = self.times[index] if self.times else deferral
            created_ms = cell(columns.created, index)
            message = FailedMessage(
                topic=self.queue.topic,
                body=body,
                key=cell(columns.keys, index),
                tag=cell(columns.tags, index),
                headers=dict(cell(columns.headers, index) or ()),
                id=cell(columns.ids, index) or default_id(self.id_prefix, index),
                error=error,
                delay=waits.delay_ms / 1000 or None,
                deliver_at=as_time(waits.at_ms) if waits.at_ms else None,
                created_at=None if created_ms is None else as_nearest_time(created_ms),
            )
            # A send notes no owner, so one that was cancelled has none.
            by_owner.setdefault(None if index in self.receipts else owner, []).append(message)
        return by_owner


class QueueBatches:
    """The batches for one queue, in order.

    The accumulator writes the two open batches, the senders write `sealed`, and admission writes
    `suspended`. Only the first `DEDUPLICATION_WINDOW` sealed batches may be transmitted, because
    the broker recognises a repeat of no more than that many.
    """

    __slots__ = (
        "broker_group",
        "open",
        "open_unkeyed",
        "queue_id",
        "sealed",
        "suspended",
        "topic",
        "topic_id",
    )

    def __init__(self, topic: str, topic_id: int, queue_id: int, broker_group: str) -> None:
        self.topic = topic
        self.topic_id = topic_id
        self.queue_id = queue_id
        self.broker_group = broker_group
        self.open: OutgoingBatch | None = None
        # Where a topic spans broker groups, unkeyed messages are kept apart so that they can move.
        self.open_unkeyed: OutgoingBatch | None = None
        # This starts at the oldest unresolved batch. Later resolved ones count toward the window.
        self.sealed: deque[OutgoingBatch] = deque()
        self.suspended = False  # Nothing is transmitted while the topic is being looked up.

    def unresolved(self) -> list[OutgoingBatch]:
        return [batch for batch in self.sealed if not batch.resolved]

    def window(self) -> list[OutgoingBatch]:
        """List the unresolved batches that may be on the wire."""
        return [batch for batch in islice(self.sealed, DEDUPLICATION_WINDOW) if not batch.resolved]

    def trim(self) -> None:
        while self.sealed and self.sealed[0].resolved:
            self.sealed.popleft()


# This stands where no batch is open, so that the fast paths need no test for None.
NO_ROOM = OutgoingBatch(QueueBatches("", 0, 0, ""), 0, b"", -1)
