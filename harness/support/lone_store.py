"""A lone broker's store, without sockets, on a fake disk."""

import itertools
import random

from keelmq.broker.replication.config import ReplicationConfig
from keelmq.broker.replication.node import Node
from keelmq.broker.replication.replica import Replica
from keelmq.broker.replication.startup import open_replica
from keelmq.broker.state.changes import TopicChanged
from keelmq.broker.store.budget import Budget
from keelmq.broker.store.hard_state import HardState
from keelmq.broker.store.housekeeping import TICK_MS, Housekeeping
from keelmq.broker.store.options import StoreOptions
from keelmq.broker.store.reader import IndexMismatch, QueueReader
from keelmq.broker.store.reindex import Reindexer
from keelmq.broker.store.store import Store
from keelmq.broker.store.writer import Draft
from keelmq.protocol.batch import decode_batch, encode_batch
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.record import BatchFields, Kind, read_records
from support.fake_disk import Clock, FakeDisk, FakeScheduler


def topic_change(topic_id, queues, name=None):
    """Creates the topic, or with no queues deletes it."""
    layout = None
    if queues:
        layout = TopicLayout(
            name=name or f"topic-{topic_id}",
            topic_id=topic_id,
            version=1,
            brokers=["broker-a"],
            placement=[0] * queues,
        )
    return TopicChanged(topic_id=topic_id, layout=layout, catalog="broker-a", catalog_version=1)


def batch_draft(state, topic_id, queue, bodies, producer_id=0, sequence=0):
    batch = encode_batch(bodies, bytes(14))
    offset = state.topics.by_id[topic_id].ends[queue]
    fields = BatchFields(
        topic_id, queue, offset, len(bodies), producer_id=producer_id, sequence=sequence
    )
    return Draft(Kind.MESSAGES, b"".join(batch.parts), batch.crc, fields)


def read_queue(store, topic_id, queue):
    """Return every committed message, by offset."""
    reader = QueueReader(store, store.state.topics.by_id[topic_id], queue, may_wait=True)
    messages = {}
    offset = reader.start
    while offset < reader.end:
        run = reader.read(offset, Budget(1 << 20))
        for header, batch in read_records(memoryview(b"".join(run.records))):
            messages.update(enumerate(decode_batch(batch).bodies, header.first_offset))
        offset = run.next_offset
    return messages


class LoneStore:
    def __init__(self, seed=0, **options):
        self.random = random.Random(seed)
        self.disk = FakeDisk()
        self.clock = Clock()
        self.options = StoreOptions(**options)
        self.scheduler = None
        self.acknowledged = {}  # (topic id, queue, offset): body
        self._sequences = itertools.count(1)
        self.start()

    def start(self, clock_error_ms=0):
        """Open the store. Calling it again simulates kill -9 and a restart."""
        if self.scheduler:
            self.scheduler.alive = False
        self.scheduler = FakeScheduler(self.clock, self.random)
        self.scheduler.clock_error_ms = clock_error_ms
        self.store = Store(self.disk, self.scheduler, self.options)
        new = HardState(node_id=1, cluster="default", name="broker-a", broker_id=0)
        identity = open_replica(self.store, new, ReplicationConfig())
        self.housekeeping = Housekeeping(self.store)
        self.reindexer = Reindexer(self.store)
        self.replica = Replica(
            Node(self.store, identity, ReplicationConfig(), None, self.random), self.reindexer
        )
        self._tick()
        self.clock.run(40)

    def _tick(self):
        self.scheduler.after(TICK_MS, self._tick)
        self.housekeeping.tick()
        self.replica.tick()

    def create(self, topic_id, queues=1, name=None):
        self.replica.writer().append(topic_change(topic_id, queues, name))

    def send(self, topic_id, queue, bodies, producer_id=7):
        state = self.store.state
        draft = batch_draft(state, topic_id, queue, bodies, producer_id, next(self._sequences))
        if not self.replica.writer().append_batches([draft]):
            return False

        def acknowledge(error):
            assert error is None
            for offset, body in enumerate(bodies, draft.batch.first_offset):
                self.acknowledged[topic_id, queue, offset] = body

        self.replica.when_committed(acknowledge)
        return True

    def read(self, topic_id, queue=0):
        try:
            return read_queue(self.store, topic_id, queue)
        except IndexMismatch as mismatch:
            assert self.reindexer.report_mismatch((topic_id, queue), mismatch.offset, "a queue")
        while self.reindexer.running:
            self.clock.run(10)
        return read_queue(self.store, topic_id, queue)

    def segment_files(self):
        return [self.disk.files[segment.path] for segment in self.store.log.segments()]
