"""The rules that a broker group must keep: after every event, and once the faults have ended.

What is owed follows from what the clients sent and were told, the options and the faults. A
broker's state is only ever the answer that is judged.
"""

from itertools import pairwise

from keelmq.broker.state.epochs import show_epoch, term_of
from keelmq.broker.store.reader import IndexMismatch
from keelmq.protocol.record import Kind
from simulator.producer import Producer
from support.lone_store import read_queue


class Violation(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


class Checker:
    """Owns the history of the run: what was committed, and who led in each epoch."""

    def __init__(self, world):
        self.committed = {}  # the header at each position
        self.forgiven = set()  # These headers were committed before a promotion that may lose them.
        self.leaders = {}  # by epoch
        # A forced promotion may rightly have lost records of the epochs below this one.
        self.forgiven_below = 0
        self.excused = set()  # the queue and sequence of each send that was due when it went
        self._world = world
        self._starts = None  # The newest leader's queues last began at these offsets.
        self._terms = {}
        self._commit_end = 0

    def after_event(self, machine):
        replica = machine.replica
        applied = machine.applied
        if replica.leader is not None and replica.leader.epoch not in self.leaders:
            self._new_leader(machine, replica.leader.epoch)
        store = replica.store
        if store.replaying:
            return
        require(store.watermark.position <= store.log.end, f"{machine.id} commits past its log")
        if replica.leader is not None:
            self._check_deletions(machine)
        while applied and applied[0].position + applied[0].size <= store.watermark.position:
            header = applied.popleft()
            if store.state.epochs.last < self.forgiven_below:
                continue
            known = self.committed.get(header.position)
            may_be_new = header.position >= self._commit_end or self.forgiven_below
            require(
                known == header if known else may_be_new,
                f"{machine.id} commits another record at {header.position} than was committed",
            )
            if known is None and not self.forgiven_below:
                self._check_fsynced(machine, header)
                if header.kind == Kind.CONFIGURATION:
                    self._world.members.note_committed(header)
            self.committed[header.position] = header
            self._commit_end = max(self._commit_end, header.position + header.size)

    def _check_deletions(self, machine):
        """Judge each deletion as it is made, since by the end an early one may have come due."""
        topic = machine.store.state.topics.by_id.get(Producer.topic_id)
        if topic is None or topic.starts == self._starts:
            return
        if machine.replica.leader.epoch == max(self.leaders):
            self._starts = list(topic.starts)
            for producer in self._world.producers:
                for sequence, offset in self._owed(producer).items():
                    if offset < topic.starts[producer.queue]:
                        self._require_due(machine, producer, sequence)

    def _owed(self, producer):
        """Return the offset of each acknowledged sequence that no fault may have taken."""
        return {
            sequence: offset
            for sequence, (offset, epoch) in producer.acknowledged.items()
            if epoch >= self.forgiven_below
        }

    def _require_due(self, machine, producer, sequence):
        if (producer.queue, sequence) not in self.excused:
            offset, _epoch = producer.acknowledged[sequence]
            require(
                self._world.retention.is_due(producer.first_sent_ms[sequence]),
                f"{machine.id} lost offset {offset} before retention was due",
            )
            self.excused.add((producer.queue, sequence))

    def _check_fsynced(self, machine, header):
        world = self._world
        segment = machine.store.log.segment_at(header.position)
        at = header.position - segment.start
        crc = header.crc.to_bytes(4)

        def has_record(other):
            file = other.disk.files.get(segment.path)
            data = file.durable if file else b""
            return len(data) >= at + header.size and data[at + 4 : at + 8] == crc

        if world.options.sync_flush and not any(each.was_harmed for each in world.others()):
            voters = world.members.voters[machine.replica.node.configuration.stamp]
            copies = sum(has_record(world.machines[voter]) for voter in voters)
            quorum = machine.replica.node.hard_state.quorum
            quorum = len(voters) // 2 + 1 if world.config.is_raft else quorum
            require(copies >= quorum, f"position {header.position} is committed but not fsynced")

    def _new_leader(self, machine, epoch):
        self.leaders[epoch] = machine.id
        self._world.note(f"{machine.id} leads {show_epoch(epoch)}")
        config = self._world.config
        if config.is_raft:
            first = self._terms.setdefault(term_of(epoch), epoch)
            require(first == epoch, f"term {term_of(epoch)} has two leaders")
        is_forced = machine.store.state.forced_epoch == epoch
        require(not is_forced or machine.id in self._world.forced, "nobody forced this promotion")
        if is_forced or (config.mode == "async" and machine.may_lack_data):
            self.forgiven_below = epoch
            self._commit_end = 0
            self.forgiven.update(self.committed.values())
            self.committed.clear()

    def has_converged(self):
        machines = self._world.voters()
        if not all(machine.running and not machine.may_lack_data for machine in machines):
            return False
        stores = [machine.store for machine in machines]
        positions = {end for store in stores for end in (store.log.end, store.watermark.position)}
        return len(positions) == 1 and all(
            machine.replica.node.hard_state.intact and not machine.store.replaying
            for machine in machines
        )

    def at_the_end(self):
        first, *others = self._world.voters()
        start = max(machine.store.log.start for machine in (first, *others))
        for other in others:
            require(first.log_bytes(start) == other.log_bytes(start), f"{other.id}'s log differs")
            require(_state_of(first) == _state_of(other), f"{other.id}'s state differs")
        for producer in self._world.producers:
            self._check_offsets(producer)
            for machine in (first, *others):
                self._check_queue(machine, producer)

    def _check_offsets(self, producer):
        """A queue has one producer, so its receipts show a loss even after retention has passed."""
        owed = sorted(self._owed(producer).items())
        for (sequence, offset), (later, following) in pairwise(owed):
            # A deposed master acknowledged the sequences between, which may be stored here too.
            require(
                0 < following - offset <= later - sequence,
                f"lost or doubled: offset {following} follows {offset}",
            )

    def _check_queue(self, machine, producer):
        stored = self._read(machine, producer)
        sequences = [producer.sequence_in(body) for body in stored.values()]
        require(sequences == sorted(set(sequences)), f"stored twice or out of order: {sequences}")
        start = min(stored, default=float("inf"))
        for sequence, offset in self._owed(producer).items():
            if offset < start:
                self._require_due(machine, producer, sequence)
            else:
                found = stored.get(offset)
                require(found == producer.body_of(sequence), f"{machine.id} lost offset {offset}")

    def _read(self, machine, producer):
        key = producer.topic_id, producer.queue
        try:
            return read_queue(machine.store, *key)
        except IndexMismatch as mismatch:
            machine.core.reindexer.report_mismatch(key, mismatch.offset, "a queue")
        while machine.core.reindexer.running:
            self._world.clock.run(10)
        return read_queue(machine.store, *key)


def _state_of(machine):
    state = machine.store.state
    tables = {
        name: sorted(tuple(row) for rows in table.parts(state.elapsed_ms) for row in rows)
        for name, table in state.tables.items()
    }
    tables["timers"] = list(state.timers_in_order())
    return state.snapshot(), tables
