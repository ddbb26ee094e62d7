"""`produce --json` and `produce --kcat`."""

import asyncio
import json
import shutil
from codecs import BOM_UTF8
from datetime import UTC, datetime

import pytest

from keelmq.cli.commands.produce.json_lines import KcatLine, KeelLine, LineDecoder
from keelmq.client import InvalidArgument
from keelmq.protocol.limits import MAX_BODY_BYTES, MAX_HEADERS_BYTES
from support.pending import end_offset

TIME = datetime(2023, 11, 14, 22, 13, 20, 123_000, UTC)
TIME_MS = 1_700_000_000_123


@pytest.fixture
def run(cluster, processes):
    def run(*arguments, how=processes.run, **options):
        return asyncio.to_thread(how, *arguments, "--namesrv", cluster.address, **options)

    return run


def by_key(messages):
    fields = {}
    for it in messages:
        fields.setdefault(it.key, []).append((it.body, it.tag, it.headers, it.id, it.created_at))
    return fields


async def test_a_topic_is_copied_into_fewer_queues_or_queue_for_queue(mq, run, take):
    for name, queues in ("t", 5), ("fewer", 2), ("same", 5):
        await mq.admin.create_topic(name, queues=queues)
    producer = mq.producer(partitioner="murmur2")
    await producer.send("t", b"\xff\n", key=b"\xfe", tag="a", headers={"h": b"\xfd", "é": ""})
    await producer.send("t", b"", created_at=TIME, id="mine")
    for number in range(100):
        await producer.enqueue("t", f"é\r\n{number}", key=f"k{number % 9}")
    await producer.flush()

    lines = (await run("consume", "t", "--json", "--exit-at-end")).stdout
    await run("produce", "fewer", "--json", input=lines)
    await run("produce", "same", "--json", "--keep-queues", input=lines)
    original, fewer, same = [await take(mq.consumer(name), 102) for name in ("t", "fewer", "same")]
    assert by_key(fewer) == by_key(original)
    assert {it.id: (it.queue, it.offset) for it in same} == {
        it.id: (it.queue, it.offset) for it in original
    }


async def test_a_saved_file_is_sent_with_the_flags_up_to_its_bad_line(mq, run, processes, take):
    lines = [
        BOM_UTF8 + b'{"body": "x"}',
        b"",
        b" \t",
        BOM_UTF8 + b'{"body": "y", "key": "own", "tag": "own", "headers": {"a": "1", "b": "2"}}',
        b'{"body": "z", "timestamp": "2023-11-14T22:13:20.123Z"}',
        b'{"body": "", "created_at": "1969-01-01T00:00:00Z"}',
        b'{"body": "after"}',
    ]
    options = "produce", "t", "--json", "--key=k", "--header=b=flag"
    error = await run(*options, input=b"\r\n".join(lines), how=processes.fails)
    assert "line 6: created_at is 1969" in error
    assert "acknowledged up to line 5" in error
    assert await end_offset(mq) == 3
    messages = await take(mq.consumer("t"), 3)
    assert [(it.body, it.key, it.tag, it.headers) for it in messages] == [
        (b"x", "k", None, {"b": "flag"}),
        (b"y", "k", "own", {"a": "1", "b": "flag"}),
        (b"z", "k", None, {"b": "flag"}),
    ]
    assert messages[2].created_at == TIME


@pytest.mark.slow
async def test_the_largest_message_fits_a_line_however_it_is_escaped(mq, run, processes, take):
    body, headers = "\0" * MAX_BODY_BYTES, {"h": "\0" * (MAX_HEADERS_BYTES - 1)}
    lines = [json.dumps({"body": it, "headers": headers}) for it in (body, body + "x")]
    error = await run(
        "produce", "t", "--json", input="\n".join(lines).encode(), how=processes.fails
    )
    assert "line 2: the body has" in error
    (message,) = await take(mq.consumer("t"), 1)
    assert (message.text() == body, message.headers == headers) == (True, True)
    assert "line 1 is longer" in await run(
        "produce", "t", "--json", "/dev/zero", how=processes.fails
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("kcat"), reason="kcat is not installed")
async def test_what_kcat_prints_is_copied_byte_for_byte_or_with_a_warning(mq, run, processes, take):
    from confluent_kafka import Producer

    kafka = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = kafka.list_topics(timeout=30).brokers.values()
    binary = bytes(range(256)) + "é😀".encode() + b"\xc3"
    kafka.produce("t", binary, binary, partition=2, timestamp=TIME_MS, headers=[("é", binary)])
    kafka.produce("t", b"", None, partition=2, timestamp=-1)
    for _ in range(2):
        headers = [("a", b"1"), ("a", b"2"), ("n", None)]
        kafka.produce("t", None, b"", partition=2, timestamp=TIME_MS * 10**6, headers=headers)
    assert kafka.flush(30) == 0
    command = f"kcat -C -b {broker.host}:{broker.port} -t t -o beginning -e -q -J"
    lines, _ = processes.popen(command.split()).communicate(timeout=60)

    warnings = (await run("produce", "t", "--kcat", "--keep-queues", input=lines)).stderr
    assert warnings.count("warning") == warnings.count("warning: line 3:") == 4
    messages = await take(mq.consumer("t"), 4)
    assert [(it.queue, it.body, it.key, it.headers) for it in messages] == [
        (2, binary, binary, {"é": binary}),
        (2, b"", None, {}),
        *[(2, b"", b"", {"a": b"2", "n": b""})] * 2,
    ]
    assert [it.created_at for it in messages] == [TIME, *(it.timestamp for it in messages[1:])]


def test_kcats_raw_bytes_are_kept():
    line = (
        b'{"partition":2,"ts":%d,"headers":["h","\xfe"],"key":null,"payload":"\xff\\u0000\xc3\xa9"}'
    )
    assert LineDecoder(KcatLine, {}, keep_queues=True).decode(line % TIME_MS, 1) == {
        "body": b"\xff\0\xc3\xa9",
        "key": None,
        "headers": {"h": b"\xfe"},
        "created_at": TIME,
        "queue": 2,
    }


@pytest.mark.parametrize(
    ("model", "line", "message"),
    [
        (KeelLine, b'{"bdy": "x"}', "'bdy' is unknown: use only body, key"),
        (KeelLine, b"{}", "'body' is missing"),
        (KeelLine, b'{"body": {"total": 3}}', "'body': give a string"),
        (KeelLine, b'{"body": "", "headers": {"h": {"base64": "/w=!="}}}', "'headers.h'.*base64"),
        (KeelLine, b'{"body": "", "created_at": "20260131"}', "'created_at'.*with its zone"),
        (KeelLine, b'{"body": ""}', "'queue' is missing"),
        (KeelLine, b'{"partition": 0, "payload": ""}', "give --kcat"),
        (KeelLine, b"{", r"not valid JSON \(.* at column 1\)"),
        (KeelLine, b"[]", "not a JSON object"),
        (KeelLine, '{"body": ""}'.encode("utf-16"), "UTF-16"),
        (KcatLine, b'{"partition": 0, "payload": "", "headers": ["h"]}', "'headers'"),
        (KcatLine, b'{"partition": 0, "payload": "", "headers": ["\xff", ""]}', "not UTF-8"),
        (KcatLine, b'{"partition": 0, "payload": null, "payload_error": ""}', "'payload_error'"),
        (KcatLine, b"% Reached end of topic", "not valid JSON"),
    ],
)
def test_a_bad_line_is_explained(model, line, message):
    with pytest.raises(InvalidArgument, match=message):
        LineDecoder(model, {}, keep_queues=True).decode(line, 1)
