"""What the log says of its archive's objects and of its queues' starts, as rows of a dump."""

from collections.abc import Iterator

from keelmq.broker.state.archive import ArchivedQueue
from keelmq.broker.state.changes import ArchiveChanged, ArchivedObject
from keelmq.broker.store.scan import Record
from keelmq.broker.tools.pending_rows import Row
from keelmq.protocol.packing import peek, unpack
from keelmq.protocol.record import Kind


def archive_rows(record: Record) -> Iterator[Row]:
    header, payload = record
    if header.kind == Kind.ARCHIVE:
        change = ArchiveChanged.from_payload(payload)
        for topic_id, queue, start, archived in change.added:
            yield _start_row(topic_id, queue, start)
            yield _object_row(topic_id, queue, archived)
        yield from (_start_row(*moved) for moved in change.starts)
    elif header.kind == Kind.SNAPSHOT_PART and peek(payload, "table") == "archive":
        for topic_id, queue, start, packed, *_rest in unpack(payload)["rows"]:
            yield _start_row(topic_id, queue, start)
            objects = ArchivedQueue()
            objects.put(packed)
            yield from (_object_row(topic_id, queue, archived) for archived in objects)


def _start_row(topic_id: int, queue: int, start: int) -> Row:
    return {"type": "start", "topic_id": topic_id, "queue": queue, "offset": start}


def _object_row(topic_id: int, queue: int, archived: ArchivedObject) -> Row:
    return {
        "type": "object",
        "topic_id": topic_id,
        "queue": queue,
        "first_offset": archived.first,
        "next_offset": archived.end,
        "id": f"{archived.id:016x}",
        "size": archived.size,
    }
