"""Commands that find messages, and tell what became of them."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from keelmq.protocol.commands.waiting import NextAttempt
from keelmq.protocol.features import RETENTION
from keelmq.protocol.limits import MAX_ID_BYTES, MAX_KEY_BYTES
from keelmq.protocol.names import GroupName
from keelmq.protocol.wire_model import U32, U64, Request, WireModel

MAX_FOUND = 1000

MessageState = Literal["queued", "delayed", "held", "cancelled"]


class Hit(NamedTuple):
    """Describes the next `size` bytes of the payload: a whole record."""

    topic: str
    state: MessageState
    due_ms: U64 | None  # Only a delayed or cancelled batch has this.
    indexes: list[U32]  # These messages of its batch match, in rising order.
    size: U32


class Search(Request):
    """Asks for the messages that meet every condition."""

    cancellable = True
    topic_id: U64 | None  # None stands for all topics.
    # Text is given as UTF-8, and matches a key of either type.
    key: Annotated[bytes, Field(max_length=MAX_KEY_BYTES)] | None = None
    message_id: Annotated[str, Field(min_length=1, max_length=MAX_ID_BYTES)] | None = None
    since_ms: U64 = 0
    until_ms: U64 | None = None  # Both times are inclusive.
    limit: Annotated[int, Field(ge=1, le=MAX_FOUND)]


class FindMessages(Search):
    """Search a part of the log, from new to old."""

    op = "find_messages"
    before: U64 | None = None  # This comes from the reply for the previous part.
    with_cancelled: bool = False  # A broker that ignores this has cancelled nothing.

    class Reply(WireModel):
        hits: list[Hit]  # The newest comes first.
        before: U64 | None  # It is None when there is no more to search.
        damaged: U32  # So many stretches of the log could not be read.
        # The last reply has this if the archive may have more, from before this position.
        archived_before: U64 | None = None


class ArchiveCursor(NamedTuple):
    """A client only passes this back. See `broker/lookup/archive_search.py`."""

    from_ms: U64
    to_ms: U64
    topic_id: U64
    queue: U32
    offset: U64


class FindArchived(Search):
    """Search a part of the archive, only roughly from new to old.

    To get the newest, a client keeps those that it has, and raises `since_ms` once it has enough.
    """

    op = "find_archived"
    needs: ClassVar[Mapping[str, str]] = {"op": RETENTION}
    before: U64  # This is the `archived_before` that ended the search of the log.
    cursor: ArchiveCursor | None = None  # This comes from the reply for the previous part.

    class Reply(WireModel):
        hits: list[Hit]  # Within each queue, the newest comes first.
        cursor: ArchiveCursor | None  # It is None when there is no more to search.
        damage: str | None  # This names a damaged or missing object, if any was passed over.


class GroupProgress(NamedTuple):
    group: GroupName
    committed: U64
    parked: list[U64]  # It has parked these of the offsets.


class GetProgress(Request):
    """List one page of the groups that have an offset in a queue, in name order, after `after`."""

    op = "get_progress"
    cancellable = True
    topic_id: U64
    queue: U32
    offsets: Annotated[list[U64], Field(max_length=MAX_FOUND)]
    after: str = ""

    class Reply(WireModel):
        groups: list[GroupProgress]
        more: bool
        # A shared group may also have finished some of the offsets after its committed one.
        finished: dict[str, list[U64]] = Field(default={})
        attempts: dict[str, list[NextAttempt]] = Field(default={})  # These are of the parked.
        # These groups have dead letters here. An earlier release does not tell.
        with_dead_letters: list[GroupName] | None = None
