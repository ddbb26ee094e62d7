"""One broker, across its crashes."""

from collections import deque
from dataclasses import replace
from types import SimpleNamespace

from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.store.housekeeping import TICK_MS
from keelmq.broker.wiring import BrokerCore
from keelmq.protocol.errors import DiskFull
from keelmq.protocol.record import Kind
from simulator.coroutines import SchedulerLoop, run_handler
from simulator.network import Port
from support.fake_disk import FakeDisk, FakeScheduler, PowerCut


class Machine:
    """Owns a disk, and the broker's process while there is one.

    It is down, running or paused. Each start brings a new core and a new scheduler, and the events
    of the old ones never run. The checker looks at the machine after every event.
    """

    def __init__(self, world, node_id):
        self.id = node_id
        self.address = f"host-{node_id}:1"
        self.joins = node_id not in world.founders
        self.disk = FakeDisk()
        self.core = None
        self.scheduler = None
        self._loop = None
        self.may_lack_data = False  # A fault destroyed data here, and it has not recovered yet.
        self.was_harmed = False  # Such a fault has struck it at some time.
        self.flipped = None  # the damaged file, the index in it, and the byte that belongs there
        self.applied = deque()  # The checker has yet to see these headers committed.
        self.clock_error_ms = 0
        self._world = world
        self._paused_events = None  # These wait for `resume`. It is None unless paused.

    @property
    def running(self):
        return self.core is not None

    @property
    def replica(self):
        return self.core and self.core.replica

    @property
    def store(self):
        return self.core.store

    def start(self):
        world = self._world
        self.scheduler = FakeScheduler(world.clock, world.random, self._run)
        self.scheduler.clock_error_ms = self.clock_error_ms
        loop = self._loop = SchedulerLoop(self.scheduler)
        replication = replace(
            world.config,
            me=self.id,
            peers=tuple(set(world.founders) - {self.id}),
            addresses={each: f"host-{each}:1" for each in world.founders},
        )
        if self.joins:
            replication = replace(replication, mode="raft", peers=(), addresses={}, joins=True)
        config = BrokerConfig(replication, world.options)
        port = Port(world.network, self.id)
        core = BrokerCore(
            config, self.disk, self.scheduler, network=port, dialer=port, random=world.random
        )
        self._watch(core.store)
        try:
            core.open(new_node_id=1)
        except PowerCut:
            self.lose_power()
            return
        except (DiskFull, OSError):
            if self.disk.capacity is None:
                raise
            self.kill()
            return
        self.core = core

        def tick():
            self.scheduler.after(TICK_MS + world.random.random(), tick)
            loop.run(core.tick)

        self.scheduler.after(0, tick)

    def serve(self, request, payload, on_reply):
        """Give a request to its handler, which must not be a coroutine. A failure is dropped."""
        call = SimpleNamespace(
            connection=SimpleNamespace(address="client:0", peer=None),
            payload=memoryview(payload),
            reply=on_reply,
            fail=lambda error: None,
        )
        for _step in self.core.handlers[type(request)](call, request) or ():
            pass  # A handler that works in steps takes them all at once here.

    def serve_awaiting(self, request, on_answer):
        """Give a request to a handler that is a coroutine. The answer is a reply or an error."""
        run_handler(self.scheduler, self.core.handlers[type(request)](None, request), on_answer)

    def call(self, action, delay_ms=0):
        """Run `action(replica)` in this process, if it is still alive by then."""
        if replica := self.replica:
            self.scheduler.after(delay_ms, lambda: action(replica))

    def kill(self, *, noticed=True):
        if self.scheduler is not None:
            self.scheduler.alive = False
            self._loop.close()
        was_running = self.running
        self.core = None
        self._paused_events = None
        for peer in self._world.machines:
            if was_running and noticed and peer != self.id:
                self._world.network.close(self.id, peer, lose_unread=False)

    def lose_power(self):
        self.kill(noticed=False)
        self.disk.lose_power(self._world.random)
        self.may_lack_data |= not self._world.options.sync_flush

    def wipe(self):
        self.kill()
        self.disk = FakeDisk()
        self.flipped = None
        self.may_lack_data = True
        self.was_harmed = True

    def flip_bit(self):
        """This kills the broker too, because only a start reads the log through."""
        random = self._world.random
        store = self.store
        position = random.randrange(store.log.start, store.stable_position)
        segment = store.log.segment_at(position)
        file = self.disk.files[segment.path]
        at = position - segment.start
        self.flipped = segment.path, at, file.data[at]
        self.may_lack_data = True
        self.was_harmed = True
        file.data[at] = file.durable[at] = file.data[at] ^ 1 << random.randrange(8)
        self.kill()

    def pause(self):
        if self.running and self._paused_events is None:
            self._paused_events = []

    def resume(self):
        events = self._paused_events
        self._paused_events = None
        for callback in events or ():
            if self.running:
                self._run(callback)

    def log_bytes(self, start):
        log = self.store.log
        whole = b"".join(self.disk.files[segment.path].data for segment in log.segments())
        return whole[start - log.start :]

    def _run(self, callback):
        if self._paused_events is not None:
            self._paused_events.append(callback)
            return
        try:
            callback()
        except PowerCut:
            self.lose_power()
        if self.running:
            self._world.checker.after_event(self)
            if self.may_lack_data and self._has_recovered():
                self.may_lack_data = False
                self.flipped = None

    def _has_recovered(self):
        node = self.replica.node
        if self.flipped is not None:
            path, at, byte = self.flipped
            file = self.disk.files.get(path)
            if file is not None and at < len(file.data) and file.data[at] != byte:
                return False
        return node.hard_state.intact and node.persisted

    def _watch(self, store):
        """Note each applied record for the checker, and let a failure of the store end the run."""
        apply = store.apply
        truncate = store.truncate
        self.applied.clear()

        def watched_apply(header, payload):
            while self.applied and self.applied[-1].position >= header.position:
                self.applied.pop()
            self.applied.append(header)
            if header.kind == Kind.CONFIGURATION:
                self._world.members.note_appended(header, payload)
            apply(header, payload)

        def watched_truncate(position, **options):
            self.applied.clear()  # The replay that follows applies what is left.
            truncate(position, **options)

        def fail(error):
            raise error

        store.apply = watched_apply
        store.truncate = watched_truncate
        store.fail = fail
