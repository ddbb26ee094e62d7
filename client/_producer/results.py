"""The results of sends: receipts, failed messages and `FlushError`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, overload

from keelmq.client._handles import TimerPlace, handle_of
from keelmq.client._message import cell
from keelmq.protocol.batch import Headers, Key, default_id
from keelmq.protocol.errors import KeelError


class Receipt:
    """Where an acknowledged message is stored. A delayed one has no offset yet."""

    __slots__ = ("_id", "_index", "_timer", "offset", "queue", "topic")

    def __init__(
        self,
        topic: str,
        queue: int,
        offset: int | None,
        id: str | bytes,
        index: int,
        timer: TimerPlace | None = None,
    ) -> None:
        self.topic = topic
        self.queue = queue
        self.offset = offset
        self._id = id  # Bytes are the batch's prefix, from which the id is made on demand.
        self._index = index
        self._timer = timer

    @property
    def id(self) -> str:
        return self._id if isinstance(self._id, str) else default_id(self._id, self._index)

    @property
    def handle(self) -> str | None:
        """For a delayed message, a short string by which `producer.cancel` finds it."""
        return None if self._timer is None else handle_of(self._timer, self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return Receipt, (self.topic, self.queue, self.offset, self._id, self._index, self._timer)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Receipt) and _fields(self) == _fields(other)

    def __hash__(self) -> int:
        return hash(_fields(self))

    def __repr__(self) -> str:
        return "Receipt(id={!r}, topic={!r}, queue={}, offset={})".format(*_fields(self))


def _fields(receipt: Receipt) -> tuple[str, str, int, int | None]:
    return receipt.id, receipt.topic, receipt.queue, receipt.offset


class Receipts(Sequence[Receipt]):
    """The receipts of one batch, each made when it is asked for."""

    def __init__(
        self, first: Receipt, count: int, ids: list[str | None] | str | None, id_prefix: bytes
    ) -> None:
        self._first = first
        self._indexes = range(count)
        self._ids = ids
        self._id_prefix = id_prefix

    def _make(self, index: int) -> Receipt:
        first = self._first
        offset = None if first.offset is None else first.offset + index
        message_id = cell(self._ids, index) or self._id_prefix
        timer = first._timer and first._timer._replace(index_in_batch=index)  # noqa: SLF001
        return Receipt(first.topic, first.queue, offset, message_id, index, timer)

    def __len__(self) -> int:
        return len(self._indexes)

    @overload
    def __getitem__(self, index: int) -> Receipt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Receipt]: ...
    def __getitem__(self, index: int | slice) -> Receipt | list[Receipt]:
        if isinstance(index, slice):
            return list(map(self._make, self._indexes[index]))
        return self._make(self._indexes[index])

    def __repr__(self) -> str:
        return f"<{len(self)} receipts from {self[0]!r}>"


@dataclass(frozen=True, slots=True)
class FailedMessage:
    """An enqueued message that was not acknowledged, with all that is needed to send it again."""

    topic: str
    body: bytes = field(repr=False)
    key: Key | None
    tag: str | None
    headers: Headers
    id: str
    error: KeelError
    delay: float | None = None
    deliver_at: datetime | None = None
    created_at: datetime | None = None


ErrorCallback = Callable[[FailedMessage], object]


class FlushError(KeelError):
    """Enqueued messages failed. `failed` lists them, and `omitted` counts any that did not fit."""

    code = "flush_failed"

    def __init__(
        self,
        message: str,
        *,
        outcome_unknown: bool = False,
        details: dict[str, Any] | None = None,
        failed: Sequence[FailedMessage] = (),
        omitted: int = 0,
    ) -> None:
        super().__init__(message, outcome_unknown=outcome_unknown, details=details)
        self.failed = list(failed)
        self.omitted = omitted


def flush_error(
    cause: object, failed: list[FailedMessage], omitted: int, outcome_unknown: bool
) -> FlushError:
    count = len(failed) + omitted
    error = FlushError(
        f"{count} enqueued {'message' if count == 1 else 'messages'} failed: {cause}",
        outcome_unknown=outcome_unknown,
        failed=failed,
        omitted=omitted,
    )
    error.retriable = bool(failed) and all(message.error.retriable for message in failed)
    return error


def merge_flush_errors(errors: list[FlushError]) -> FlushError:
    failed = [message for error in errors for message in error.failed]
    return flush_error(
        failed[0].error if failed else errors[0],
        failed,
        sum(error.omitted for error in errors),
        any(error.outcome_unknown for error in errors),
    )
