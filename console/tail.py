"""The call behind the live tail. The page keeps the cursor, so the console keeps nothing."""

from typing import Annotated, Any

from pydantic import Field

from keelmq.client import InvalidArgument, QueueInfo, StoredMessage
from keelmq.console.calls import PAGE_SIZE, ApiCall
from keelmq.console.content import SHOWN_BODY_BYTES, message_json
from keelmq.console.survey import ask_each
from keelmq.console.viewers import Viewer

# The cursor has an offset for each queue, and must fit in a request line.
MAX_QUEUES = 256
_UNKNOWN = "x"


class Tail(ApiCall):
    """Gives what has been written since `cursor`, or else the latest of each queue.

    Of more than `PAGE_SIZE` messages it gives each queue's newest, and counts the rest as skipped.
    """

    topic: str
    queue: Annotated[int, Field(ge=0)] | None = None
    cursor: Annotated[str, Field(pattern=r"^(x|[0-9]{1,19})(\.(x|[0-9]{1,19}))*$")] | None = None

    async def answer(self, viewer: Viewer) -> Any:
        admin = viewer.mq.admin
        topic = await admin.describe_topic(self.topic, partial=True)
        numbers = self._followed(len(topic.queues) + len(topic.unreachable))
        # A queue that was added since the last call is read from its start.
        marks = dict.fromkeys(numbers, "0" if self.cursor else _UNKNOWN)
        if self.cursor:
            marks.update(zip(numbers, self.cursor.split("."), strict=False))
        queues = [queue for queue in topic.queues if queue.queue in marks]
        unseen = {queue.queue: _unseen(queue, marks[queue.queue]) for queue in queues}
        shares = _share_out(unseen, PAGE_SIZE)

        async def read(queue: QueueInfo) -> list[StoredMessage]:
            share = shares[queue.queue]
            found = await admin.browse_messages(
                self.topic,
                queue.queue,
                queue.end_offset - share,
                limit=share,
                max_body_bytes=SHOWN_BODY_BYTES,
            )
            # Retention may have moved the start, and what lies past the end is for the next call.
            return [it for it in found if (it.offset or 0) < queue.end_offset]

        parts = await ask_each(read, [queue for queue in queues if shares[queue.queue]])
        messages = sorted((it for part in parts for it in part), key=lambda it: it.timestamp)
        skipped = sum(unseen[it] - shares[it] for it in unseen if marks[it] != _UNKNOWN)
        marks.update((queue.queue, str(queue.end_offset)) for queue in queues)
        return {
            "messages": list(map(message_json, messages)),
            "skipped": skipped,
            "unreachable": len(numbers) - len(queues),
            "cursor": ".".join(marks.values()),
        }

    def _followed(self, queues: int) -> range:
        if self.queue is None:
            if queues > MAX_QUEUES:
                raise InvalidArgument(f"a tail follows at most {MAX_QUEUES} queues: choose one")
            return range(queues)
        if self.queue >= queues:
            raise InvalidArgument(f"topic {self.topic!r} has only the queues 0 to {queues - 1}")
        return range(self.queue, self.queue + 1)


def _unseen(queue: QueueInfo, mark: str) -> int:
    first = 0 if mark == _UNKNOWN else int(mark)
    return max(0, queue.end_offset - max(first, queue.start_offset))


def _share_out(wanted: dict[int, int], total: int) -> dict[int, int]:
    """Share `total` evenly, and give what a quiet queue leaves to the busy ones."""
    shares: dict[int, int] = {}
    for queue in sorted(wanted, key=wanted.__getitem__):
        shares[queue] = min(wanted[queue], total // (len(wanted) - len(shares)))
        total -= shares[queue]
    return shares
