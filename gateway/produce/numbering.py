"""Gives batches the sequences by which a broker drops their repeats. It does no I/O.

A broker stores a batch if and only if `previous <= last < sequence`. See `BatchEntry`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from kafka.errors import InvalidProducerEpochError, OutOfOrderSequenceNumberError

from keelmq.gateway.kafka.produced import Numbered, ProducedBatch
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import DeadlineExceeded, OutOfSequence
from keelmq.protocol.packing import digest

_LAP = 1 << 31  # Kafka's sequences start again from 0 after so many records.
_EPOCH_SHIFT = 48


@dataclass(eq=False)
class Numbers:
    """One batch's numbers. Only its `Numbering` writes them."""

    sequence: int = 0
    previous: int = 0
    follows_nothing: bool = False


class Numbering(Protocol):
    """Numbers one stream's batches."""

    producer_id: int

    def number(self, batch: ProducedBatch, numbers: Numbers, before: Numbers | None) -> None:
        """Number a batch for an attempt. `before` is of the batch before it in that attempt."""

    def recover(self, batch: ProducedBatch, numbers: Numbers, error: OutOfSequence) -> None:
        """Prepare another attempt at a batch that was out of sequence, or raise the refusal."""

    def resolved(self, numbers: Numbers, *, stored: bool) -> None: ...


class OwnNumbering:
    """For a client without idempotence, so that the gateway's own retries repeat nothing."""

    def __init__(self, producer_id: int, sequences: Iterator[int]) -> None:
        self.producer_id = producer_id
        self._sequences = sequences

    def number(self, batch: ProducedBatch, numbers: Numbers, before: Numbers | None) -> None:
        numbers.sequence = numbers.sequence or next(self._sequences)
        numbers.previous = before.sequence if before else 0

    def recover(self, batch: ProducedBatch, numbers: Numbers, error: OutOfSequence) -> None:
        raise DeadlineExceeded(str(error), outcome_unknown=True)

    def resolved(self, numbers: Numbers, *, stored: bool) -> None:
        pass


class ClientNumbering:
    """For an idempotent client. Every gateway gives one batch the same numbers.

    Kafka counts the records of each partition, so each partition has a producer id of its own. A
    sequence is the epoch, and below it the count of records up to the batch's end. A new epoch thus
    fences the older ones.

    The lap that Kafka's count is in is a guess until the broker has answered. A wrong guess is
    never stored: it is either behind the broker's last sequence, or leaves a gap after it.
    """

    def __init__(self, numbered: Numbered, key: QueueKey) -> None:
        self.producer_id = digest((numbered.producer_id, *key)) + 1
        self._epoch = numbered.epoch
        self._near = 0  # The next batch begins within half a lap of this count.
        self._failed: int | None = None  # No batch may be stored before this one.

    def number(self, batch: ProducedBatch, numbers: Numbers, before: Numbers | None) -> None:
        first = self._first_count(batch)
        start = self._epoch << _EPOCH_SHIFT | first
        numbers.sequence = start + batch.messages
        numbers.previous = start if first and not numbers.follows_nothing else 0

    def recover(self, batch: ProducedBatch, numbers: Numbers, error: OutOfSequence) -> None:
        last = error.details.get("last")
        if last == 0 and not numbers.follows_nothing:
            # The broker forgets a producer that is idle, and Kafka then takes any sequence.
            numbers.follows_nothing = self._failed is None or numbers.sequence <= self._failed
            if numbers.follows_nothing:
                return
        elif last:
            epoch, count = divmod(last, 1 << _EPOCH_SHIFT)
            if epoch > self._epoch:
                raise InvalidProducerEpochError("the producer has begun a later epoch")
            guess = self._first_count(batch)
            self._near = count if epoch == self._epoch else 0
            if self._first_count(batch) != guess:
                return
        raise OutOfOrderSequenceNumberError("the batch does not follow the last that was stored")

    def resolved(self, numbers: Numbers, *, stored: bool) -> None:
        if stored:
            self._near = numbers.sequence % (1 << _EPOCH_SHIFT)
            self._failed = None
        elif numbers.sequence:
            self._failed = min(numbers.sequence, self._failed or numbers.sequence)

    def _first_count(self, batch: ProducedBatch) -> int:
        assert batch.numbered is not None
        first = batch.numbered.first_sequence
        return first + _LAP * max(0, round((self._near - first) / _LAP))
