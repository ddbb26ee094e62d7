"""A data folder's contents as plain values, ready to print. The rows' keys are a public format."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from keelmq.broker.state.epochs import show_epoch
from keelmq.broker.state.machine import State
from keelmq.broker.store import consumequeue
from keelmq.broker.store.bundles import batch_of, row_sizes, rows_in
from keelmq.broker.store.consumequeue import ENTRIES_PER_FILE, ENTRY, Entry, QueueName
from keelmq.broker.store.disk import numbers_in
from keelmq.broker.store.scan import Damage, Record
from keelmq.broker.tools.archive_rows import archive_rows
from keelmq.broker.tools.folder import data_folder, replay_whole_log, unrecovered_store
from keelmq.broker.tools.pending_rows import Row, pending_rows
from keelmq.protocol.batch import decode_batch, default_id, read_head
from keelmq.protocol.compression import Codec
from keelmq.protocol.packing import peek, unpack
from keelmq.protocol.record import BATCH_KINDS, Kind


def dump_log(path: Path, *, start: int, topic: str | None, payloads: bool) -> Iterator[Row]:
    """Yield a row for each record or damaged span from `start` on. `payloads` adds the contents."""
    store = unrecovered_store(data_folder(path, read_only=True))
    state = State(store.options.broker_group)
    for found in replay_whole_log(store, state, lambda done, total: None):
        if isinstance(found, Damage):
            if found.end > start:
                where = store.log.describe_position(found.position)
                size = found.end - found.position
                yield {"type": "damage", "place": where, "size": size, "reason": found.reason}
            continue
        header = found.header
        name = state.topics.by_id[header.topic_id].layout.name if header.topic_id else None
        if header.position < start:
            continue
        rows = [*_offset_rows(found), *pending_rows(found), *archive_rows(found)]
        rows = [_with_topic(row, state) for row in rows]
        rows = [row for row in rows if topic in (None, name, row.get("topic"))]
        if topic in (None, name) or rows:
            yield _record_row(found, name, payloads and not rows)
            if payloads:
                yield from rows
                if header.kind in BATCH_KINDS:
                    yield from _message_rows(found)


def _with_topic(row: Row, state: State) -> Row:
    """Replace a topic's id with its name, and keep the order of the keys."""

    def shown(field: str) -> tuple[str, object]:
        if field != "topic_id":
            return field, row[field]
        topic = state.topics.by_id.get(row[field])
        return "topic", topic.layout.name if topic else f"{row[field]:016x}"

    return dict(map(shown, row))


def _offset_rows(record: Record) -> Iterator[Row]:
    """Yield the consumer groups' offsets in a record, which is a change or a snapshot's part."""
    rows = []
    if record.header.kind == Kind.GROUP:
        change = unpack(record.payload)
        rows = [(change["group"], *stored) for stored in change["places"] or ()]
    elif record.header.kind == Kind.SNAPSHOT_PART and peek(record.payload, "table") == "offsets":
        rows = unpack(record.payload)["rows"]
    for group, topic_id, queue, offset, epoch, grant, *_rest in rows:
        yield {
            "type": "offset",
            "group": group,
            "topic_id": topic_id,
            "queue": queue,
            "offset": offset,
            "epoch": show_epoch(epoch),
            "grant": f"{grant:016x}" if grant else None,
        }


def _record_row(record: Record, topic: str | None, with_payload: bool) -> Row:
    header = record.header
    row: Row = {
        "type": "record",
        "position": header.position,
        "size": header.size,
        "kind": Kind(header.kind).name.lower(),
        "epoch": show_epoch(header.epoch),
        "time_ms": header.time_ms,
        "steady_ms": header.steady_ms,
        "crc": f"{header.crc:08x}",
    }
    if header.kind == Kind.SNAPSHOT_PART:
        row["table"] = peek(record.payload, "table")
    if topic is not None:
        count = header.messages
        codec = header.codec
        if sizes := row_sizes(header):
            count = len(sizes)
        elif header.kind == Kind.HELD:
            head = read_head(record.payload)
            count = head.messages
            codec = head.codec
        row |= {
            "topic": topic,
            "queue": header.queue,
            "first_offset": header.first_offset if header.messages else None,
            "count": count,
            "compression": Codec(codec).name.lower(),
            "producer": f"{header.producer_id:016x}",
            "sequence": header.sequence,
        }
    elif with_payload and header.kind != Kind.FILLER:
        row["payload"] = unpack(record.payload)
    return row


def _message_rows(record: Record) -> Iterator[Row]:
    batch = record.payload
    if sizes := row_sizes(record.header):
        joined, _crc = batch_of(rows_in(batch, sizes))
        batch = memoryview(joined)
    head, columns, bodies = decode_batch(batch)
    for index, body in enumerate(bodies):
        key, tag, headers, given_id, created, kafka = (
            column[index] if isinstance(column, list) else column for column in columns
        )
        optional = {"created": created, "kafka": kafka}
        yield {
            "type": "message",
            "offset": record.header.first_offset + index if record.header.messages else None,
            "id": given_id or default_id(head.id_prefix, index),
            "key": key,
            "tag": tag,
            "headers": headers,
            **{name: value for name, value in optional.items() if value is not None},
            "body": body,
        }


def dump_indexes(path: Path, *, start: int, topic: str | None) -> Iterator[Row]:
    """Yield a row for each run of equal entries, which is a batch."""
    disk = data_folder(path, read_only=True)
    for topic_name in disk.names_in(consumequeue.FOLDER):
        if topic not in (None, topic_name):
            continue
        folders = disk.names_in(f"{consumequeue.FOLDER}/{topic_name}")
        for queue in sorted(int(folder) for folder in folders if folder.isdecimal()):
            name = QueueName(topic_name, queue)
            for offset in numbers_in(disk, name.folder):
                data = disk.open(name.path_of(offset)).read(0, ENTRIES_PER_FILE * ENTRY.size)
                whole = data[: len(data) - len(data) % ENTRY.size]
                for fields, run in groupby(ENTRY.iter_unpack(whole)):
                    entry = Entry._make(fields)
                    count = len(list(run))
                    if entry.position >= start and any(entry):  # A hole reads as zeros.
                        yield {
                            "type": "index",
                            "topic": topic_name,
                            "queue": queue,
                            "first_offset": offset,
                            "count": count,
                            "position": entry.position,
                            "size": entry.size,
                            "tag_bits": f"{entry.tag_bits:016x}",
                        }
                    offset += count
