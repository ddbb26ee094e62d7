"""What a newer release wrote is refused by name, and never mistaken for damage and cut.

The bytes are forged from the tables in docs/protocol.md and docs/storage.md.
"""

import json
import shutil
import struct
from pathlib import Path
from zlib import crc32

import msgpack
import pytest

from keelmq.broker.tools.dump import dump_log
from keelmq.broker.tools.repair import repair
from keelmq.broker.tools.verify import verify
from keelmq.client import KeelError, connect
from keelmq.protocol.errors import UnsupportedVersion
from support.archives import objects_in, read_numbers
from support.wire import batch_of

SAMPLE = Path(__file__).parent / "samples/0.1/data"
FOR_EVER = "36500d"
MESSAGES, SNAPSHOT, SNAPSHOT_PART, SNAPSHOT_END, EPOCH, STEPS = 1, 2, 3, 4, 5, 12
LOG_START, GROUP, FEATURE_LEVEL = 7, 9, 13
AN_EPOCH = msgpack.packb({"leader_id": 0})


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "data")


@pytest.fixture
async def start(empty_cluster, data):
    await empty_cluster.add_namesrv()
    return lambda: empty_cluster.add_broker(data=data, retention_time=FOR_EVER)


def contents(data):
    return {path: path.is_file() and path.read_bytes() for path in data.rglob("*")}


def records(data):
    return list(dump_log(data, start=0, topic=None, payloads=True))


def append(data, kind, payload, *, version=1, extensions=b"", batch=(0, 0, 0, 0)):
    """Add a record past the flushed position, where damage would be cut. Returns its position."""
    segment = max((data / "commitlog").iterdir())
    log, last, at = segment.read_bytes(), 0, 0
    while at < len(log):
        last, at = at, at + int.from_bytes(log[at + 12 : at + 16])
    previous_crc, epoch, time_ms = struct.unpack_from(">4xI16xQ8xQ", log, last)
    position, length = int(segment.name) + len(log), 110 + len(extensions)
    fields = struct.pack(">HBBIQQ", length, version, kind, length + len(payload), position, epoch)
    fields += struct.pack(">IIQQIQI30xQ", previous_crc, crc32(payload), time_ms, *batch, time_ms)
    fields += extensions
    segment.write_bytes(log + b"KEEL" + crc32(fields).to_bytes(4) + fields + payload)
    return position


def write_checkpoint(data, snapshot, format=1):
    segment = max((data / "commitlog").iterdir())
    end = int(segment.name) + segment.stat().st_size
    fields = struct.pack(">4sIQQQ", b"KCKP", format, end, end, snapshot)
    (data / "checkpoint").write_bytes(fields + crc32(fields).to_bytes(4))


def write_identity(data, format=1):
    fields = json.loads((data / "identity.json").read_text()) | {"format": format}
    del fields["crc"]
    crc = crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
    (data / "identity.json").write_text(json.dumps(fields | {"crc": crc}))


def append_snapshot(data, *, format=1, table="producers", rows=(), topics=None, checkpointed=True):
    last = [row["payload"] for row in records(data) if row.get("kind") == "snapshot"][-1]
    if topics:
        last["topics"] = list(map(topics, last["topics"]))
    began_at = append(data, SNAPSHOT, msgpack.packb(last | {"format": format}))
    append(data, SNAPSHOT_PART, msgpack.packb({"table": table, "rows": rows}))
    append(data, SNAPSHOT_END, msgpack.packb({"began_at": began_at}))
    if checkpointed:
        write_checkpoint(data, began_at)


def append_step(data, name, *, in_header):
    steps = [[name, 1]]
    if not in_header:
        return append(data, STEPS, msgpack.packb({"steps": steps}))
    packed = msgpack.packb(steps)
    return append(data, EPOCH, AN_EPOCH, extensions=struct.pack(">HH", 1, len(packed)) + packed)


def change(kind, **fields):
    return lambda data: append(data, kind, msgpack.packb(fields))


NEWER = {
    "step": (lambda data: append_step(data, "later", in_header=False), "step 'later'"),
    "step in a header": (lambda data: append_step(data, "later", in_header=True), "step 'later'"),
    "identity": (lambda data: write_identity(data, format=2), "data folder .* has format 2"),
    "checkpoint": (lambda data: write_checkpoint(data, 0, format=2), "checkpoint has format 2"),
    "record version": (lambda data: append(data, EPOCH, AN_EPOCH, version=2), "uses format 2"),
    "record kind": (lambda data: append(data, 200, b""), "kind 200"),
    "extension": (
        lambda data: append(data, EPOCH, AN_EPOCH, extensions=b"\xff\x01\x00\x02hi"),
        "extension 0xff01",
    ),
    "snapshot format": (lambda data: append_snapshot(data, format=2), "snapshot has format 2"),
    "snapshot table": (lambda data: append_snapshot(data, table="later"), "table 'later'"),
    "feature level": (change(FEATURE_LEVEL, level=200), "feature level 200"),
    "longer offset": (change(GROUP, group="g", places=[[1] * 11]), "offsets has 12 fields"),
    "longer start": (change(LOG_START, position=0, starts=[[1, [0], 1]]), "longer row"),
    "longer step": (change(STEPS, steps=[["advance", 1, 1]]), "step 'advance' with 2"),
    "longer park": (change(STEPS, steps=[["park", "g", *[1] * 8]]), "step 'park' with 9"),
    "longer open": (change(STEPS, steps=[["open", 1, "g", *[1] * 8]]), "step 'open' with 10"),
}

NEWER_ROWS = {
    "feature_level": [200],
    "offsets": ["g", *[1] * 11],
    "deletions": [1] * 3,
    "transactions": [1, "g", *[1] * 10],
    "decisions": [1] * 5,
    "parked": ["g", *[1] * 10],
    "resent": [1] * 5,
    "dismissed": [1] * 5,
}


@pytest.mark.parametrize("table", [*NEWER_ROWS, "topics"])
async def test_a_broker_refuses_a_snapshot_whose_rows_it_would_cut(start, data, table):
    if table == "topics":
        append_snapshot(data, topics=lambda row: [*row, "later"])
    else:
        append_snapshot(data, table=table, rows=[NEWER_ROWS[table]])
    before = contents(data)
    with pytest.raises(UnsupportedVersion, match="newer release: upgrade KeelMQ"):
        await start()
    assert contents(data) == before


@pytest.mark.parametrize("case", NEWER)
async def test_a_broker_refuses_and_changes_nothing(start, data, case):
    forge, cause = NEWER[case]
    forge(data)
    before = contents(data)
    with pytest.raises(UnsupportedVersion, match=f"{cause}.*upgrade KeelMQ"):
        await start()
    assert contents(data) == before


@pytest.mark.parametrize("newer", [{"format": 2}, {"table": "later"}], ids=["format", "table"])
async def test_a_broker_refuses_a_snapshot_that_a_crash_left_past_the_checkpoint(
    start, data, newer
):
    append_snapshot(data, checkpointed=False, **newer)
    before = contents(data)
    with pytest.raises(UnsupportedVersion, match=r"snapshot has .*upgrade KeelMQ"):
        await start()
    assert contents(data) == before


@pytest.mark.parametrize("case", NEWER)
@pytest.mark.parametrize("tool", [verify, repair])
def test_a_tool_refuses_and_changes_nothing(data, tool, case):
    forge, cause = NEWER[case]
    forge(data)
    before = contents(data)
    with pytest.raises(UnsupportedVersion, match=f"{cause}.*upgrade KeelMQ"):
        tool(data, lambda done, total: None)
    assert contents(data) == before


def test_the_command_line_says_so_without_a_traceback(processes, data):
    append(data, 200, b"")
    before = contents(data)
    flags = f"--data={data}", "--listen=127.0.0.1:0", f"--namesrv={processes.dead_address}"
    assert "upgrade KeelMQ" in processes.fails("broker", *flags)
    assert "upgrade KeelMQ" in processes.fails("store", "dump", data)
    assert contents(data) == before


async def test_the_same_forgeries_pass_in_the_current_format(start, data):
    write_identity(data)
    append_snapshot(data)
    append_step(data, "advance", in_header=False)
    append_step(data, "advance", in_header=True)
    position = append(data, EPOCH, AN_EPOCH, extensions=b"\x7f\x01\x00\x02hi")
    await start()
    (kept,) = (row for row in records(data) if row.get("position") == position)
    assert kept["size"] == 110 + 6 + len(AN_EPOCH)


async def test_a_stored_batch_of_a_newer_version_is_kept_and_stops_its_reader(
    start, data, empty_cluster
):
    snapshot = [row["payload"] for row in records(data) if row.get("kind") == "snapshot"][-1]
    ((layout, _, (end,)),) = (row for row in snapshot["topics"] if row[0]["name"] == "retried")
    append(data, MESSAGES, b"\x02" + batch_of(b"x")[1:], batch=(layout["topic_id"], 0, end, 1))
    segment = max((data / "commitlog").iterdir())
    before = segment.read_bytes()
    await start()
    offsets = []
    async with connect(empty_cluster.address) as mq, mq.consumer("retried") as consumer:
        with pytest.raises(KeelError, match=r"batch has format 2.*upgrade KeelMQ"):
            async for message in consumer:
                offsets.append(message.offset)
    assert offsets == list(range(end))
    assert segment.read_bytes().startswith(before)


async def test_a_newer_object_is_kept_and_stops_its_reader_and_verify(empty_cluster, tmp_path):
    data = shutil.copytree(SAMPLE.parents[1] / "0.2/data", tmp_path / "archived")
    for path in objects_in(data / "archive"):
        path.write_bytes(b"KEELARCH" + (2).to_bytes(2) + path.read_bytes()[10:])
    before = {path: path.read_bytes() for path in objects_in(data / "archive")}
    with pytest.raises(UnsupportedVersion, match=r"object .* has format 2.*upgrade KeelMQ"):
        verify(data, lambda done, total: None)
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(data=data, retention_time=FOR_EVER)
    async with connect(empty_cluster.address) as mq:
        with pytest.raises(KeelError, match=r"object .* has format 2.*upgrade KeelMQ"):
            await read_numbers(mq, "audit", 1)
    assert before == {path: path.read_bytes() for path in objects_in(data / "archive")}
