"""Steps, and the tables of pending messages, as rows of a dump."""

from collections.abc import Iterator, Sequence
from typing import Any

from keelmq.broker.state.timers import unpacked
from keelmq.broker.state.transactions import Outcome
from keelmq.broker.store.scan import Record
from keelmq.protocol.packing import peek, unpack
from keelmq.protocol.record import Kind, steps_of

Row = dict[str, Any]

# These are the keys of `keelmq store dump --json`, in the order in which the values are stored.
# They are written out here so that renaming a field of the state cannot change them.
_RECORD = "position", "size"
_MESSAGE = "topic_id", "queue", "offset"
_GROUP_MESSAGE = "group", *_MESSAGE
_TIMER = "due_ms", "id", *_RECORD
_PARKED = *_GROUP_MESSAGE, "line", "time_ms", "attempts", "due_ms", *_RECORD
_TRANSACTION = (
    "transaction",
    "group",
    "topic_id",
    "time_ms",
    "delay_ms",
    "at_ms",
    "check_every_ms",
    "checks",
    "check_at_ms",
    *_RECORD,
)
STEP_FIELDS = {
    "delay": _TIMER,
    "fire": _TIMER,
    "delay_each": ("due_times", "sizes"),
    "fire_each": ("due_times", "ids"),
    "open": _TRANSACTION,
    "check": ("transaction", "checks", "check_at_ms"),
    "end": ("transaction", "outcome"),
    "park": _PARKED,
    "postpone": (*_GROUP_MESSAGE, "attempts", "due_ms"),
    "unpark": _GROUP_MESSAGE,
    "unpark_from": _GROUP_MESSAGE,
    "resend": _MESSAGE,
    "dismiss": ("topic_id", "queue", "first_offset", "next_offset"),
    "advance": ("by_ms",),
    "drop": ("due_ms", "id", "topic_id"),
    "cancel": ("due_ms", "id", "index"),
    "share": _GROUP_MESSAGE,
    "done": ("group", "topic_id", "queue", "first_offset", "next_offset"),
    "crashes": (*_GROUP_MESSAGE, "crashes"),
    "join": ("group", "member_id"),
    "leave": ("group", "member_ids"),
}
# Each table of a snapshot has the `type` and the keys of its rows here.
_TABLE_ROWS = {
    "timers": ("timer", _TIMER),
    "transactions": ("transaction", _TRANSACTION),
    "decisions": ("decision", ("transaction", "outcome", "offset", "elapsed_ms")),
    "parked": ("parked", _PARKED),
    "resent": ("resent", ("topic_id", "queue", "first_offset", "next_offset")),
    "dismissed": ("dismissed", ("topic_id", "queue", "first_offset", "next_offset")),
    "shares": ("share", ("group", "topic_id", "queue", "generation", "done", "crashes")),
    "rosters": ("member", ("group", "member_id")),
}


def pending_rows(record: Record) -> Iterator[Row]:
    header, payload = record
    steps = unpack(payload)["steps"] if header.kind == Kind.STEPS else steps_of(header)
    for name, *values in steps:
        row = {"type": "step", "step": name} | _named(STEP_FIELDS[name], values)
        if row.get("id") == 0:  # A new timer's id is the position of its record.
            row["id"] = header.position
        yield row
    if header.kind == Kind.SNAPSHOT_PART and (table := peek(payload, "table")) in _TABLE_ROWS:
        kind, fields = _TABLE_ROWS[table]
        for stored in unpack(payload)["rows"]:
            for each in unpacked(stored) if table == "timers" else [stored]:
                yield {"type": kind} | _named(fields, each)


def _named(fields: Sequence[str], values: Sequence[Any]) -> Row:
    # A step lacks the last two fields of its row, since those are its own record's.
    row: Row = dict(zip(fields, values, strict=False))
    if "outcome" in row:
        row["outcome"] = Outcome(row["outcome"]).name.lower()
    return row | {name: f"{row[name]:016x}" for name in ("transaction", "line") if name in row}
