"""Timers in a lone store on a fake disk: power cuts, retention, a full disk and damage."""

import pytest

from keelmq.broker.pending.deferral import held_draft
from keelmq.broker.pending.timers import TimerService
from keelmq.broker.state import timers
from keelmq.broker.store import pending_records
from keelmq.broker.store.pending_records import AddressedBatch
from keelmq.protocol.batch import encode_batch
from keelmq.protocol.commands.pending import Deferral
from keelmq.protocol.record import BatchFields
from keelmq.protocol.units import KIB
from support.fake_disk import PowerCut
from support.lone_store import LoneStore, topic_change

DAY_MS = 86_400_000


class TimedStore(LoneStore):
    def start(self):
        self.firing = None
        super().start()
        self.firing = TimerService(self.replica, self.scheduler)

    def _tick(self):
        super()._tick()
        if self.firing:
            self.firing.tick()

    @property
    def timers(self):
        return self.store.state.pending.timers

    def delay(self, bodies, delay_ms=DAY_MS, topic_id=1):
        step = "delay", self.store.due_in(delay_ms), 0
        batches = [encode_batch([body], bytes(14)) for body in bodies]
        drafts = [
            AddressedBatch(topic_id, 0, b"".join(it.parts), it.crc).pending_draft([step])
            for it in batches
        ]
        assert self.replica.writer().append_batches(drafts) == len(drafts)

    def bundle(self, bodies, delay_ms=DAY_MS):
        encoded = encode_batch(bodies, bytes(14))
        deferral = Deferral(times=[(delay_ms, 0)] * len(bodies))
        fields = BatchFields(topic_id=1, messages=len(bodies))
        draft = held_draft(self.store, deferral, b"".join(encoded.parts), encoded.crc, fields)
        assert self.replica.writer().append_batches([draft])

    def advance(self, by_ms=DAY_MS):
        self.replica.writer().append_steps([("advance", by_ms)])
        self.clock.run(300)

    def bodies(self, topic_id=1):
        return list(self.read(topic_id).values())


def numbered(count, first=0):
    return [b"<%d>" % number for number in range(first, first + count)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_power_cuts_amid_snapshots_and_carrying_lose_and_double_nothing(seed, monkeypatch):
    monkeypatch.setattr(timers, "_CHUNK_BYTES", 2 * timers.TIMER_BYTES)  # so, many parts
    lone = TimedStore(seed, segment_bytes=4 * KIB, retention_ms=400, snapshot_every_records=15)
    lone.create(1)
    lone.clock.run(50)
    acknowledged, sent = set(), 0
    for _ in range(6):
        lone.disk.cut_power_after = lone.random.randrange(1200)
        with pytest.raises(PowerCut):
            while True:
                bodies, sent = numbered(2, sent), sent + 2
                (lone.bundle if seed % 2 else lone.delay)(bodies)
                lone.replica.when_committed(
                    lambda error, it=bodies: error or acknowledged.update(it)
                )
                lone.delay([b"soon"], lone.random.randrange(300))
                lone.clock.run(lone.random.choice([0.2, 1, 700]))
        lone.disk.cut_power_after = None
        lone.disk.lose_power(lone.random)
        lone.start()
        lone.clock.run(100)
    assert lone.store.log.start > 0
    lone.options = type(lone.options)()
    lone.start()
    lone.clock.run(100)
    lone.advance()
    arrived = [body for body in lone.bodies() if body != b"soon"]
    assert len(arrived) == len(set(arrived)) and set(arrived) >= acknowledged != set()
    assert lone.timers.count == 0


def test_a_pending_message_does_not_keep_retention_from_freeing_a_full_disk():
    lone = TimedStore(segment_bytes=64 * KIB, retention_ms=5000)
    lone.create(1)
    lone.create(2)
    for body in numbered(20):
        lone.delay([body])
        lone.send(2, 0, [bytes(40 * KIB)])
    lone.clock.run(1000)
    end = lone.store.log.end
    while lone.store.log.start < end - 64 * KIB:
        assert lone.clock.now_ms < 60_000
        lone.disk.capacity = lone.disk.used_bytes()  # another program takes what is freed
        lone.clock.run(50)
    lone.disk.capacity = None
    lone.advance()
    lone.clock.run(600)
    assert lone.bodies() == numbered(20)


@pytest.mark.slow
def test_timers_wait_out_a_full_disk_and_their_snapshot_spares_its_reserve():
    lone = TimedStore(retention_ms=40_000, snapshot_every_records=10**6)
    lone.create(1)
    lone.delay(numbered(10_000))
    lone.clock.run(1000)
    lone.disk.capacity = lone.disk.used_bytes()
    lone.clock.run(11_000)  # past the time for a roll
    lone.advance()
    assert lone.timers.count == 10_000
    assert lone.disk.size_of("reserve") > 8000 * KIB
    lone.disk.capacity = None
    lone.clock.run(1000)
    assert lone.bodies() == numbered(10_000)


def test_a_deleted_topics_timers_are_not_carried():
    lone = TimedStore(retention_ms=1000)
    lone.create(1)
    lone.create(2)
    lone.delay([b"kept"])
    lone.delay([b"dropped"], topic_id=2)
    lone.replica.writer().append(topic_change(2, 0))
    lone.clock.run(4000)
    assert (lone.timers.count, list(lone.store.state.topics.by_id)) == (1, [1])


def test_damaged_timers_hold_up_no_other_and_are_not_read_at_every_tick(monkeypatch):
    lone = TimedStore()
    lone.create(1)
    lone.delay([b"first", *[b"<damaged>"] * 500, b"last"])
    lone.clock.run(100)
    (file,) = lone.segment_files()
    file.data[:] = file.data.replace(b"<damaged>", b"<damaGed>")
    reads, decode = [], pending_records.decode_header
    monkeypatch.setattr(
        pending_records, "decode_header", lambda data: reads.append(1) or decode(data)
    )
    lone.advance()
    lone.delay([b"later"], 100)
    lone.clock.run(300)
    assert lone.bodies() == [b"first", b"last", b"later"]
    assert len(reads) < 2 * 500

    file.data[:] = file.data.replace(b"<damaGed>", b"<damaged>")  # as a replica would mend it
    lone.clock.run(1500)
    assert lone.bodies()[3:] == [b"<damaged>"] * 500


def test_a_damaged_row_holds_up_no_other_of_its_bundle():
    lone = TimedStore()
    lone.create(1)
    lone.clock.run(100)
    lone.bundle([b"first", b"<damaged>", b"last"])
    lone.clock.run(100)
    (file,) = lone.segment_files()
    file.data[:] = file.data.replace(b"<damaged>", b"<damaGed>")
    lone.advance(DAY_MS + 1)
    assert lone.bodies() == [b"first", b"last"]

    file.data[:] = file.data.replace(b"<damaGed>", b"<damaged>")
    lone.clock.run(1500)
    assert lone.bodies() == [b"first", b"last", b"<damaged>"]
