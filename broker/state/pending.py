"""The messages that are in the log but in no queue, and the *steps* that change what they wait for.

A step is a list that begins with its name. It is stored in the header of the record that adds or
releases a pending message, so that the two are one event, or else in a `steps` record. A step that
adds a message points its row at that record, so the same step on a copy relocates the message.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from keelmq.broker.state.cancellations import Cancellations
from keelmq.broker.state.letter_offsets import LetterOffsets
from keelmq.broker.state.parking import Parked, Parking
from keelmq.broker.state.rows import add_to_count, newer_release
from keelmq.broker.state.timers import TIMER_BYTES, Timer, Timers, timers_of_bundle
from keelmq.broker.state.transactions import Decisions, Outcome, Transaction, Transactions
from keelmq.protocol.record import RecordHeader

Step = Sequence[Any]
PendingMessage = Timer | Transaction | Parked

_TYPICAL_ROW_BYTES = 64
# `open` and `park` have their row's fields, but for the record's own position and size.
_OPEN_FIELDS = len(Transaction._fields) - 2
_PARK_FIELDS = len(Parked._fields) - 2


def step_to_add(message: PendingMessage) -> Step:
    """Give the step that makes this message pending, at whatever record carries the step."""
    *fields, _position, _size = message
    if isinstance(message, Timer):
        return "delay", *fields
    return "open" if isinstance(message, Transaction) else "park", *fields


class Pending:
    """Owns the tables of pending messages. Only steps, deletions and snapshots change them."""

    def __init__(self) -> None:
        self.timers = Timers()
        # A timer does not name its topic, and snapshots do not carry these counts. So they leave
        # out what was set before the replay began, and serve only to share out room.
        self.timers_by_topic: Counter[int] = Counter()
        self.cancellations = Cancellations(self.timers)
        self.transactions = Transactions()
        self.decisions = Decisions()
        self.parking = Parking()
        self.resent = LetterOffsets()  # A dismissed letter is here too, since it waits no more.
        self.dismissed = LetterOffsets()
        self.ahead_ms = 0  # Only a test moves the clock of pending messages ahead.

    @property
    def record_bytes(self) -> int:
        return self.timers.record_bytes + self.transactions.record_bytes + self.parking.record_bytes

    @property
    def snapshot_bytes(self) -> int:
        """An estimate of what these tables add to a snapshot."""
        rows = len(self.transactions.open) + len(self.decisions) + self.parking.count
        return (
            self.timers.count + len(self.cancellations)
        ) * TIMER_BYTES + rows * _TYPICAL_ROW_BYTES

    def runs(self) -> Iterator[Iterable[PendingMessage]]:
        """Yield all that stays pending meanwhile, each run as it stands when it is asked for."""
        yield from self.timers.runs()
        yield from self.transactions.parts(0)
        yield from self.parking.parts(0)

    def find(self, message: PendingMessage) -> PendingMessage | None:
        """Look up the same message's row as it is now."""
        if isinstance(message, Timer):
            return self.timers.get(message.due_ms, message.id)
        if isinstance(message, Transaction):
            return self.transactions.open.get(message.id)
        return self.parking.get(message.key, message.offset)

    def drop_unlisted(self, listed: "Pending", before: int) -> None:
        """Forget what was stored before a position, and is not in the snapshot that began there."""
        for message in chain.from_iterable(self.runs()):
            if message.position >= before or listed.find(message):
                continue
            if isinstance(message, Timer):
                self.timers.remove(message.due_ms, message.id)
            elif isinstance(message, Transaction):
                self.transactions.remove(message.id)
            else:
                self.parking.remove(message.key, message.offset)

    def apply(self, step: Step, header: RecordHeader, elapsed_ms: int) -> None:
        """A replay that began at a snapshot may meet a step before the row that it is about."""
        here = header.position, header.size
        match step:
            case "delay", due_ms, timer_id:
                self.timers.put(Timer(due_ms, timer_id or header.position, *here))
                if not timer_id:
                    add_to_count(self.timers_by_topic, header.topic_id, 1)
            case "delay_each", due_times, sizes:
                for timer in timers_of_bundle(header, due_times, sizes):
                    self.timers.put(timer)
                add_to_count(self.timers_by_topic, header.topic_id, len(sizes))
            case "fire", due_ms, timer_id:
                self.timers.remove(due_ms, timer_id)
                add_to_count(self.timers_by_topic, header.topic_id, -1)
            case "fire_each", due_times, timer_ids:
                self.timers.remove_each(due_times, timer_ids)
                add_to_count(self.timers_by_topic, header.topic_id, -len(timer_ids))
            case "drop", due_ms, timer_id, topic_id:
                self.timers.remove(due_ms, timer_id)
                add_to_count(self.timers_by_topic, topic_id, -1)
            case "cancel", due_ms, timer_id, index:
                self.cancellations.add(due_ms, timer_id, index, header.time_ms + self.ahead_ms)
            case "open", *fields if len(fields) == _OPEN_FIELDS:
                self.transactions.put(Transaction._make((*fields, *here)))
            case "check", transaction_id, checks, check_at_ms:
                if known := self.transactions.open.get(transaction_id):
                    self.transactions.put(known._replace(checks=checks, check_at_ms=check_at_ms))
            case "end", transaction_id, outcome:
                self.transactions.remove(transaction_id)
                offset = header.first_offset if header.messages else None
                if outcome == Outcome.DELAYED:
                    offset = header.position
                self.decisions.add(transaction_id, outcome, offset, elapsed_ms)
            case "park", *fields if len(fields) == _PARK_FIELDS:
                self.parking.put(Parked._make((*fields, *here)))
            case "postpone", group, topic_id, queue, offset, attempts, due_ms:
                if parked := self.parking.get((group, topic_id, queue), offset):
                    self.parking.put(parked._replace(attempts=attempts, due_ms=due_ms))
            case "unpark", group, topic_id, queue, offset:
                self.parking.remove((group, topic_id, queue), offset)
            case "unpark_from", group, topic_id, queue, offset:
                self.parking.remove_from((group, topic_id, queue), offset)
            case "resend", topic_id, queue, offset:
                self.resent.add((topic_id, queue), offset, offset + 1)
                self.dismissed.of((topic_id, queue)).remove(offset, offset + 1)
            case "dismiss", topic_id, queue, first, end:
                self.resent.add((topic_id, queue), first, end)
                self.dismissed.add((topic_id, queue), first, end)
            case "advance", by_ms:
                self.ahead_ms += by_ms
            case _:
                name, *fields = step
                raise newer_release(
                    f"the record at position {header.position} has a step {name!r} with "
                    f"{len(fields)} fields"
                )

    def forget_topic(self, topic_id: int) -> None:
        """The topic's timers stay, and are dropped as they come due."""
        self.transactions.forget_topic(topic_id)
        self.parking.forget_topic(topic_id)
        del self.timers_by_topic[topic_id]
