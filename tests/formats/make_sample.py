"""Has real brokers write small data folders, for later releases to prove that they can read.

    PYTHONPATH=harness .venv/bin/python tests/formats/make_sample.py tests/formats/samples/NAME

Add a sample when a release writes something new. Never remake one that has been released.
`data` is a lone broker's folder, and `replica` that of id 0 in a Raft group. `grown` is that of a
lone broker that has become a Raft group, and has changed its members.
`expected.txt` is a Python literal of what was sent and acknowledged, not of what was read back.
"""

import asyncio
import pprint
import shutil
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from zlib import crc32

from keelmq.broker.state.changes import ProducersForgotten, Trim
from keelmq.broker.tools.repair import repair
from keelmq.client import connect
from keelmq.protocol.commands.groups import (
    CommitOffsets,
    DeleteGroup,
    JoinGroup,
    LeaveGroup,
    OffsetCommit,
    ResetOffsets,
    Subscribed,
)
from keelmq.protocol.commands.messages import BatchEntry, CloseProducer, Pull, Send
from keelmq.protocol.commands.pending import (
    AdvanceClock,
    AwaitChecks,
    Deferral,
    EndTransaction,
    Letter,
    Resend,
    Settle,
    Settlement,
    own_line,
)
from keelmq.protocol.commands.share import (
    FailedAttempt,
    JoinShare,
    Nack,
    RankedTopic,
    Receive,
    Span,
    UpdateLeases,
)
from keelmq.protocol.commands.topics import GetTopic
from keelmq.protocol.commands.waiting import Dismiss
from keelmq.protocol.record import read_records
from support import Cluster, eventually
from support.disk_faults import flip_bit
from support.groups import free_address
from support.wire import Wire, batch_of

DAY_MS = 86_400_000
PRODUCER_ID = 0x0123_4567_89AB_CDEF
INTO_THE_HEADER = -60  # from the body of a batch without metadata


class Sender:
    """Notes each message that is meant to stay."""

    def __init__(self, mq):
        self.mq = mq
        self.kept = []

    async def send(self, topic, queue, bodies, compression=None, **columns):
        producer = self.mq.producer(compression=compression)
        receipts = await producer.send_batch(topic, bodies, queue=queue, **columns)
        for index, (body, receipt) in enumerate(zip(bodies, receipts, strict=True)):
            cells = {
                name: column[index] if isinstance(column, list) else column
                for name, column in columns.items()
            }
            self.note(topic, queue, receipt.offset, body, **{"id": receipt.id} | cells)

    def note(self, topic, queue, offset, body, *, id, key=None, tag=None, headers=None):
        self.kept.append((topic, queue, offset, id, key, tag, headers or {}, body))


async def move_the_log_start(cluster, data):
    await cluster.add_broker(data=data, test_clock=True, segment_size=4096, retention_time="1s")
    async with connect(cluster.address) as mq:
        await mq.admin.create_topic("orders", 1)
        await mq.producer().send_batch("orders", [b"expired"] * 3)

        async def has_expired():
            (queue,) = (await mq.admin.describe_topic("orders")).queues
            return queue.start_offset == 3

        await eventually(has_expired)
    await eventually(lambda: len(list((data / "commitlog").iterdir())) == 1)


async def archive_a_topic(cluster):
    """Returns each queue, offset and body of `audit`, which is mostly archived, and of `clicks`.

    The trim leaves nothing else in the log, so this comes first.
    """
    bodies = [b"archived", b"archived too", b"archived later", b"in the log"]
    async with connect(cluster.address) as mq:
        producer = mq.producer()
        await mq.admin.create_topic("audit", 2, retention="forever")
        await producer.send_batch("audit", bodies[:2], queue=0, key="k")
        await producer.send("audit", bodies[2], queue=0, tag="late")
        await producer.send("audit", b"in another object", queue=1)
        await mq.admin.trim("broker-a", to_size=1)
        await producer.send("audit", bodies[3], queue=0)

        await mq.admin.create_topic("clicks", 1, retention=0.2)
        await producer.send_batch("clicks", [b"expired, but in the log"] * 2)

        async def has_expired():
            (queue,) = (await mq.admin.describe_topic("clicks")).queues
            return queue.start_offset == 2

        await eventually(has_expired)
        await mq.admin.update_topic("clicks", retention="1h")
        await producer.send("clicks", b"young")
    return {
        "audit": [*((0, *it) for it in enumerate(bodies)), (1, 0, b"in another object")],
        "clicks": [(0, 2, b"young")],
    }


async def forget_producers(wire, broker, topic_id):
    """One closes, and one is trimmed as it would be in a full table."""
    await wire.send(topic_id, b"closed")
    await wire.call(CloseProducer(producer_id=wire.producer_id))
    wire.producer_id = PRODUCER_ID + 1
    await wire.send(topic_id, b"trimmed", sequence=7)
    trim = Trim(wire.producer_id, broker.core.store.state.elapsed_ms, floor=7)
    broker.core.replica.writer().append(ProducersForgotten(trims=[trim]))


async def delete_a_topic(mq, broker):
    """Returns its id."""
    wire = await Wire.to(broker)
    topic_id = await wire.create("deleted")
    await forget_producers(wire, broker, topic_id)
    wire.connection.close()
    await mq.producer().send("deleted", b"gone with its topic")
    await mq.admin.delete_topic("deleted")
    return topic_id


async def send_every_shape(sender):
    admin = sender.mq.admin
    await admin.update_topic("orders", queues=2)
    await admin.drain("broker-a")
    await admin.drain("broker-a", undo=True)

    await sender.send("orders", 0, [b"", b"\x00\xff", "größer".encode()])
    await sender.mq.producer().send("orders", b"<payload to damage>", queue=0)
    await sender.send("orders", 0, [b"one", b"two"], key="k", tag="paid", headers={"v": "1"})
    await sender.mq.producer().send("orders", b"<header to damage>", queue=0)
    await sender.send(
        "orders",
        0,
        [b"a", b"bb", b"ccc"],
        key=["clé", b"\xff", None],
        tag=["paid", None, "sent"],
        headers=[None, {"text": "é", "raw": b"\x00"}, {"v": "2"}],
        id=["id-1", "id-2", "id-3"],
    )
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        await sender.send("orders", 1, [codec.encode() * 20, codec.encode() * 25], codec, tag=codec)


async def leave_a_window_open(sender, broker):
    """Returns batches whose acknowledgements their producer may never have seen."""
    wire = await Wire.to(broker)
    wire.producer_id = PRODUCER_ID
    topic_id = await wire.create("retried")
    window, previous = [], 0
    for sequence in (3, 4, 9):
        offset = await wire.send(topic_id, b"once", sequence=sequence, previous=previous)
        sender.note("retried", 0, offset, b"once", id="0" * 32)
        window.append((sequence, previous, offset))
        previous = sequence
    wire.connection.close()
    return {"producer_id": PRODUCER_ID, "topic_id": topic_id, "batches": window}


async def leave_groups_behind(mq, broker):
    """Returns their offsets, and a grant whose holder may yet come back."""
    for group in "billing", "deleted":
        async with mq.consumer("orders", group=group, auto_commit=False) as consumer:
            await consumer.commit({("orders", 0): 5, ("orders", 1): 2})
    wire = await Wire.to(broker)
    await wire.call(DeleteGroup(group="deleted"))
    topic_id = (await wire.call(GetTopic(name="retried"))).layout.topic_id
    join = JoinGroup(
        group="held",
        member_id=1,
        topics=[Subscribed(topic_id, 1)],
        tags=["paid"],
        session_timeout_ms=60_000,
        release_timeout_ms=60_000,
    )
    (granted,) = (await wire.call(join)).queues
    await wire.call(CommitOffsets(group="held", offsets=[OffsetCommit(*granted[:3], 1, 0, False)]))
    wire.connection.close()
    return {
        "offsets": [
            ("billing", "orders", 0, 5),
            ("billing", "orders", 1, 2),
            ("held", "retried", 0, 1),
        ],
        "claim": granted[:3],
    }


async def leave_timers_and_transactions(wire, topic_id):
    await wire.send(topic_id, b"fired", hold=Deferral(delay_ms=DAY_MS))
    await wire.send(topic_id, b"delayed", hold=Deferral(delay_ms=365 * DAY_MS))
    for number, body in enumerate([b"committed", b"rolled back", b"open"], 1):
        hold = Deferral(transaction=number, group="shop", check_after_ms=DAY_MS)
        await wire.send(topic_id, body, hold=hold)
    for number, commit in (1, True), (2, False):
        await wire.call(EndTransaction(transaction=number, topic_id=topic_id, commit=commit))
    await wire.call(AdvanceClock(by_ms=2 * DAY_MS))
    assert len((await wire.call(AwaitChecks(group="shop", wait_ms=0))).checks) == 1


async def leave_retries(wire, topic_id):
    """Of four parked messages the first stays, the second is resent, and the third dismissed."""
    await wire.send(topic_id, *[b"failed"] * 4)
    timeouts = {"session_timeout_ms": 60_000, "release_timeout_ms": 60_000}
    join = JoinGroup(group="retrier", member_id=1, topics=[Subscribed(topic_id, 1)], **timeouts)
    place = (await wire.call(join)).queues[0][:3]
    batch = batch_of(b"failed")
    sized = {"size": len(batch), "crc": crc32(batch)}
    settlements = [
        *(Settlement("park", *place, at, own_line(at), 1, DAY_MS, **sized) for at in range(2, 6)),
        Settlement("postpone", *place, 2, attempts=2, delay_ms=DAY_MS),
        Settlement("bury", *place, 3, **sized),
        Settlement("bury", *place, 4, **sized),
    ]
    settle = Settle(group="retrier", sender_id=1, first_number=1, settlements=settlements)
    assert not any((await wire.connection.request(settle, [batch] * 6))[0].results)
    await wire.call(LeaveGroup())
    await wire.call(ResetOffsets(group="retrier", topic_id=topic_id, offsets=[(0, 5)]))
    letters_id = (await wire.call(GetTopic(name="retrier.dlq"))).layout.topic_id
    _, payload = await wire.connection.request(Pull(cursors=[(topic_id, 0, 3, 0)], max_bytes=1))
    origin, _ = next(read_records(payload))
    letter = Letter(0, topic_id, 0, 3, origin.time_ms, **sized)
    resend = Resend(group="retrier", topic_id=letters_id, queue=0, letters=[letter])
    assert (await wire.connection.request(resend, [batch]))[0].results == [True]
    dismiss = Dismiss(group="retrier", topic_id=letters_id, queue=0, spans=[(1, 2)])
    assert (await wire.call(dismiss)).count == 1
    return letters_id


async def leave_a_bundle(wire, topic_id):
    """Two of its messages are enqueued with one record, and the third waits."""
    enqueued = [b"bundled", b"bundled too"]
    waiting = [b"bundled for later"]
    end = (await wire.offsets(topic_id)).end
    hold = Deferral(times=[(365 * DAY_MS, 0), (0, 1), (0, 1)])
    await wire.send(topic_id, *waiting, *enqueued, tags=["a", None, "b"], hold=hold)
    await wire.pull(topic_id, end, wait_ms=10_000)
    return enqueued, waiting


async def leave_messages_pending(broker):
    wire = await Wire.to(broker)
    topic_id = await wire.create("pending")
    await leave_timers_and_transactions(wire, topic_id)
    letters_id = await leave_retries(wire, topic_id)
    bundle = await leave_a_bundle(wire, topic_id)
    wire.connection.close()
    return {"topic_id": topic_id, "letters_id": letters_id, "bundle": bundle}


async def leave_cancellations(mq, broker):
    """Returns each message's handle or timer. Those whose bodies say so are cancelled."""
    wire = await Wire.to(broker)
    topic_id = await wire.create("reminders")
    producer = mq.producer()
    bodies = [b"first", b"cancelled in a batch", b"last"]
    receipts = await producer.send_batch("reminders", bodies, delay=timedelta(days=363))
    handles = {body: receipt.handle for body, receipt in zip(bodies, receipts, strict=True)}
    alone = await producer.send("reminders", b"cancelled alone", delay=timedelta(days=363))
    handles[b"cancelled alone"] = alone.handle
    for body in b"cancelled in a batch", b"cancelled alone":
        assert await producer.cancel(handles[body])

    hold = Deferral(transaction=4, group="mail", check_after_ms=DAY_MS, delay_ms=364 * DAY_MS)
    await wire.send(topic_id, b"committed for later", hold=hold)
    ended = await wire.call(EndTransaction(transaction=4, topic_id=topic_id, commit=True))

    batch = batch_of(b"sent twice")
    send = Send(
        producer_id=wire.producer_id,
        batches=[BatchEntry(topic_id, 0, 2, 0, len(batch), crc32(batch))],
        holds=[Deferral(delay_ms=365 * DAY_MS)],
        name_timers=True,
    )
    ((timer,),) = (await wire.connection.request(send, [batch]))[0].timers
    wire.connection.close()
    return {
        "topic_id": topic_id,
        "handles": handles,
        "transaction_timer": tuple(ended.timer),
        "producer_id": wire.producer_id,
        "send_timer": tuple(timer),
    }


async def leave_a_shared_group(staying, broker):
    """Of seven jobs, 0, 4 and 5 are done, 1 is parked, and 6 is unread.

    Member 1, on the connection `staying`, still holds job 2. Member 2 has died with job 3.
    """
    dying = await Wire.to(broker)
    topic_id = await staying.create("jobs")
    await staying.send(topic_id, *[b"job %d" % offset for offset in range(7)])
    settings = {"topics": [RankedTopic(topic_id, 1, 0)], "lease_ms": 60_000, "max_attempts": 17}
    for member_id, wire in enumerate([staying, dying], 1):
        await wire.call(JoinShare(group="workers", member_id=member_id, **settings))
    for wire, count in (staying, 3), (dying, 1), (staying, 2):
        received = await wire.call(Receive(max_messages=count, wait_ms=10_000))
    queue = topic_id, 0, received.batches[0].generation
    updated = await staying.call(UpdateLeases(done=[Span(*queue, 0, 1), Span(*queue, 4, 6)]))
    nacked = await staying.call(Nack(failures=[FailedAttempt(*queue, 1, 1, 365 * DAY_MS, "")]))
    assert (updated.lost, nacked.results) == ([], [None])
    dying.connection.close()
    await eventually(lambda: not broker.core.store.state.shares.rosters.has("workers", 2))
    return {"queue": queue, "epoch": received.epoch}


async def make_replica(scratch):
    """A message under each of three leaders, and then a drain. Returns what to expect."""
    cluster, peers = Cluster(scratch), {at: free_address() for at in range(3)}
    bodies = []
    try:
        await cluster.add_namesrv()
        for at, address in peers.items():
            await cluster.add_broker(
                name="broker-a", id=at, listen=address, replication="raft", peers=peers
            )
        async with connect(cluster.address) as mq:
            await mq.admin.create_topic("orders", 1)
            for leader in peers:
                await mq.admin.transfer_leader("broker-a", leader)
                bodies.append(b"led by %d" % leader)
                await mq.producer().send("orders", bodies[-1])
            await mq.admin.drain("broker-a")

            async def caught_up():
                follower, _, leader = (await mq.admin.cluster_status()).brokers
                return follower.committed == leader.log_end and follower

            follower = await eventually(caught_up)
        await cluster.stop(cluster.broker)
    finally:
        await cluster.close()
    # The client's closing may have added a record since that status.
    log_end = sum(path.stat().st_size for path in (scratch / "broker-0/commitlog").iterdir())
    return {"bodies": bodies, "epoch": follower.epoch, "log_end": log_end}


async def make_grown(scratch):
    """Two brokers are added and one is removed, before a snapshot. Returns the members."""
    cluster, addresses = Cluster(scratch), [free_address() for _ in range(3)]
    shared = {"name": "broker-a", "segment_size": 4096}
    try:
        await cluster.add_namesrv()
        lone = await cluster.add_broker(listen=addresses[0], **shared)
        async with connect(cluster.address) as mq:
            await mq.admin.create_topic("orders", 1)
            await cluster.restart(lone, replication="raft", peers={0: addresses[0]})
            for at in 1, 2:
                await cluster.add_broker(
                    id=at, listen=addresses[at], replication="raft", join=True, **shared
                )
                await mq.admin.add_replica("broker-a", at, addresses[at])
            await mq.admin.remove_replica("broker-a", 1)
            for _ in range(3):
                await mq.producer().send("orders", bytes(2000))
        await cluster.stop(cluster.broker)
    finally:
        await cluster.close()
    return [(at, addresses[at], "voter") for at in (0, 2)]


async def make(scratch, target):
    data, cluster = scratch / "data", Cluster(scratch)
    began = time.time()
    try:
        await cluster.add_namesrv()
        await move_the_log_start(cluster, data)
        broker = await cluster.restart(cluster.broker, retention_time="168h")
        retained = await archive_a_topic(cluster)
        async with connect(cluster.address) as mq:
            sender = Sender(mq)
            deleted_topic_id = await delete_a_topic(mq, broker)
            await send_every_shape(sender)
            window = await leave_a_window_open(sender, broker)
            groups = await leave_groups_behind(mq, broker)
            pending = await leave_messages_pending(broker)
            groups["offsets"].append(("retrier", "pending", 0, 5))
            cancellations = await leave_cancellations(mq, broker)
        member = await Wire.to(broker)
        shared = await leave_a_shared_group(member, broker)
        await cluster.stop(broker)
        member.connection.close()  # Any earlier, this would have taken it off the roster.
        flip_bit(data, b"<payload to damage>")
        flip_bit(data, b"<header to damage>", shift=INTO_THE_HEADER)
        repair(data, lambda done, total: None)
        await cluster.restart(broker)
    finally:
        await cluster.close()

    expected = {
        "messages": sorted(sender.kept),
        "stored_between": (int(began), int(time.time()) + 1),
        "window": window,
        "groups": groups,
        "pending": pending,
        "cancellations": cancellations,
        "shared": shared,
        "retained": retained,
        "deleted_topic_id": deleted_topic_id,
        "replica": await make_replica(scratch / "raft"),
        "members": await make_grown(scratch / "grown"),
    }
    replicas = {"replica": scratch / "raft/broker-0", "grown": scratch / "grown/broker-0"}
    for name, folder in ({"data": data} | replicas).items():
        shutil.copytree(folder, target / name, ignore=shutil.ignore_patterns("reserve", "trash"))
    text = pprint.pformat(expected, width=200) + "\n"
    (target / "expected.txt").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("name one folder that does not exist yet")
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(make(Path(scratch), Path(sys.argv[1])))
