"""One queue's parked messages, as its owner knows them, and the requests that change them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Literal

from keelmq.client._aio import log
from keelmq.client._consumer.group.owned_queue import OwnedQueue
from keelmq.client._consumer.retries.sender import OnAnswer, SettlementSender
from keelmq.client._message import Message, encode_single, time_ms_of
from keelmq.protocol.commands.pending import FIRST_KEY_LINE, QUEUE_LINE, Settlement
from keelmq.protocol.dead_letters import DeadLetterInfo
from keelmq.protocol.errors import AssignmentLost, Closed, KeelError

# The lines of keys and of the whole queue, which later messages must join or wait for. Each has the
# offsets that must leave before it ends: the last that the broker listed, and those parked since.
RetryLines = dict[int, set[int]]


@dataclass(eq=False)
class DueRetries:
    """The first messages of one line, fetched because they are due. Their `retries` writes it."""

    retries: "QueueRetries"
    line: int
    messages: deque[Message] = field(default_factory=deque)  # These are yet to be handed out.
    size_bytes: int = 0
    unsettled: int = 0  # These are handed out, and the broker has not confirmed their outcome.


class QueueRetries:
    """Owns the retry state of one queue, for as long as one grant lasts.

    A fetched retry stays parked at the broker. It is handed out, and then acknowledged, postponed,
    dead-lettered or given back. Its line is not fetched again until the broker has confirmed the
    outcome of all that was handed out from it.

    `unsettled` counts the retries that are handed out, and the requests that are unanswered. The
    queue should not be given back until it is 0.
    """

    def __init__(
        self,
        owned: OwnedQueue,
        group: str,
        sender: SettlementSender,
        on_change: Callable[["QueueRetries", int], object],
    ) -> None:
        """`on_change` is called when lines or counts change, with the bytes that this freed."""
        self.owned = owned
        self.lines: RetryLines | None = {}  # It is None until the broker has listed them.
        self.due: dict[int, DueRetries] = {}  # by line
        self.fetch_at: float | None = None  # A line may be due from then on.
        self.failure: KeelError | None = None  # This is a refusal that no retry can help.
        self.unsettled = 0
        self.requests_sent = 0
        self._requests_answered = 0
        self._group = group
        self._sender = sender
        self._on_change = on_change

    @property
    def all_answered(self) -> bool:
        return self._requests_answered == self.requests_sent

    # Messages that fail at their first delivery

    def park(
        self, message: Message, line: int, attempts: int, delay_ms: int, on_answer: OnAnswer
    ) -> None:
        self._add_to_line(line, message)

        def on_parked(error: KeelError | None) -> None:
            self._add_to_line(line, message)  # An earlier copy may have left the line meanwhile.
            self.schedule_fetch(delay_ms / 1000)
            on_answer(error)

        self._submit("park", message, on_parked, line=line, attempts=attempts, delay_ms=delay_ms)

    def dead_letter(
        self, message: Message, attempts: int, reason: str, on_answer: OnAnswer, traceback: str = ""
    ) -> None:
        """For a retry, `on_answer` must call `on_left_line`."""
        time_ms = time_ms_of(message)
        info = DeadLetterInfo(
            message.topic, message.queue, message.offset, time_ms, attempts, reason, traceback
        )
        self._submit("bury", message, on_answer, info=info)

    # Fetching

    def schedule_fetch(self, delay_s: float) -> None:
        fetch_at = monotonic() + delay_s
        self.fetch_at = fetch_at if self.fetch_at is None else min(self.fetch_at, fetch_at)

    def start_fetch(self) -> None:
        self.fetch_at = None

    def forget_lines(self) -> None:
        """An earlier owner has parked messages, so nothing may be handled until they are listed."""
        self.lines = None

    def set_lines(self, lines: RetryLines) -> None:
        self.lines = lines
        self._on_change(self, 0)

    def add_due(self, line: int, message: Message, size_bytes: int) -> DueRetries | None:
        """Keep a fetched message. If it is the first of its line, return the new `DueRetries`."""
        is_first = line not in self.due
        if is_first:
            self.due[line] = DueRetries(self, line)
        due = self.due[line]
        due.messages.append(message)
        due.size_bytes += size_bytes
        return due if is_first else None

    def drop_due(self) -> int:
        """Forget all that was fetched, because the queue is gone. Return the bytes freed."""
        size_bytes = sum(due.size_bytes for due in self.due.values())
        self.due.clear()
        return size_bytes

    # Retries that were fetched

    def hand_out(self, due: DueRetries) -> Message:
        due.unsettled += 1
        self.unsettled += 1
        return due.messages.popleft()

    def acknowledge(self, due: DueRetries, message: Message) -> None:
        self._submit("finish", message, partial(self.on_left_line, due, message))

    def postpone(self, due: DueRetries, message: Message, delay_ms: int) -> None:
        """The retry has failed again, so the messages behind it are no longer due either."""
        due.messages.clear()
        self._submit(
            "postpone",
            message,
            lambda error: self._count_settled(due),
            line=due.line,
            attempts=message.attempt,
            delay_ms=delay_ms,
        )

    def give_back(self, due: DueRetries) -> None:
        """A retry that was handed out is not done. It will be fetched again, with those behind."""
        due.messages.clear()
        self._count_settled(due)

    def discard_rest(self, due: DueRetries) -> None:
        """Drop the messages that were not handed out. They will be fetched again."""
        due.messages.clear()
        self._free_if_finished(due)

    def on_left_line(self, due: DueRetries, message: Message, error: KeelError | None) -> None:
        """The broker has answered the acknowledgement or the dead letter of a retry."""
        if error is None and self.lines and (offsets := self.lines.get(due.line)):
            offsets.discard(message.offset)
            if not offsets:
                del self.lines[due.line]
        self._count_settled(due)

    def reset(self) -> None:
        """Discard the retries that were not handed out, and forget any failure."""
        self.failure = None
        for due in list(self.due.values()):
            self.discard_rest(due)

    def _add_to_line(self, line: int, message: Message) -> None:
        assert self.lines is not None
        if line == QUEUE_LINE or line >= FIRST_KEY_LINE:
            self.lines.setdefault(line, set()).add(message.offset)

    def _count_settled(self, due: DueRetries) -> None:
        due.unsettled -= 1
        self.unsettled -= 1
        self._free_if_finished(due)

    def _free_if_finished(self, due: DueRetries) -> None:
        if not due.messages and not due.unsettled and self.due.get(due.line) is due:
            del self.due[due.line]
            self.schedule_fetch(0)
            self._on_change(self, due.size_bytes)

    def _submit(
        self,
        action: Literal["park", "postpone", "finish", "bury"],
        message: Message,
        on_answer: OnAnswer,
        *,
        line: int = 0,
        attempts: int = 0,
        delay_ms: int = 0,
        info: DeadLetterInfo | None = None,
    ) -> None:
        """On the wire, "finish" acknowledges a message and "bury" dead-letters it."""

        def answered(error: KeelError | None) -> None:
            self.unsettled -= 1
            self._requests_answered += 1
            if error is not None and not isinstance(error, AssignmentLost | Closed):
                log.error("cannot %s %r for group %r: %s", action, message, self._group, error)
                self.failure = error
            if error is None and action in ("park", "bury"):
                self.owned.on_settled(*self._sender.answered_at)
            on_answer(error)
            self._on_change(self, 0)

        payload: tuple[bytes, ...] = ()
        size = crc = 0
        if action in ("park", "bury"):
            headers = info.added_to(message.headers) if info else message.headers
            batch = encode_single(message, headers)
            payload = batch.parts
            size = batch.size
            crc = batch.crc
        topic_id, queue, grant = self.owned.grant_key
        time_ms = time_ms_of(message)
        settlement = Settlement(
            action,
            topic_id,
            queue,
            grant,
            message.offset,
            line,
            attempts,
            delay_ms,
            time_ms,
            size,
            crc,
        )
        self.unsettled += 1
        self.requests_sent += 1
        self._sender.submit(settlement, payload, answered)
