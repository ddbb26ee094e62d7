"""What a read of a queue may take, and what it has taken, from the log or from the archive."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from keelmq.protocol.packing import Buffer


@dataclass(slots=True)
class Budget:
    """What one pull may still take, over all its queues."""

    size: int
    records: float = 400  # Skipped ones count too, which bounds the time on the loop.
    empty: bool = True  # The first record is taken whatever its size.


@dataclass(slots=True)
class ReadResult:
    offset: int  # where it begins, which is later than asked if messages were deleted or lost
    next_offset: int
    size: int = 0
    records: list[Buffer] = field(default_factory=list)  # Each has one or more whole records.

    def take(self, records: Buffer, budget: Budget) -> None:
        self.records.append(records)
        self.size += len(records)
        budget.size -= len(records)
        budget.empty = False

    def skip_lost(self, after: int) -> bool:
        """A gap can only be reported at the beginning of a result. Return whether this is there."""
        if self.offset != self.next_offset:
            return False
        self.offset = self.next_offset = after
        return True


def has_tag(wanted_bits: Sequence[int], batch_bits: int) -> bool:
    return any(batch_bits & bits == bits for bits in wanted_bits)
