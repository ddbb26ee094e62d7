"""A broker group, its network and its clients."""

from dataclasses import replace
from random import Random

from keelmq.broker.replication.config import ReplicationConfig
from keelmq.broker.replication.master.promotion import PromotionRequest
from keelmq.broker.store.options import StoreOptions
from simulator.checker import Checker, require
from simulator.machine import Machine
from simulator.members import MemberModel
from simulator.network import SimNetwork
from simulator.pending_checker import check_pending
from simulator.pending_client import PendingClient
from simulator.producer import Producer
from simulator.retention import RetentionModel
from support.fake_disk import Clock


class World:
    """Owns the one clock and the one random generator that all its parts use."""

    def __init__(self, seed=0, size=3, config=None, options=None, send_every_ms=100, spares=0):
        """`size` machines found the group. The spares start with `--join`."""
        self.random = Random(seed)
        self.clock = Clock()
        self.config = config or ReplicationConfig("raft")
        self.options = options or StoreOptions()
        self.send_every_ms = send_every_ms
        self.story = []
        self.fault_times_ms = []
        self.has_clock_faults = False
        self.forced = set()  # The operator has forced the promotion of these machines.
        self.retention = RetentionModel(self)
        self.founders = list(range(size))
        self.members = MemberModel(self.founders)
        self.machines = {node_id: Machine(self, node_id) for node_id in range(size + spares)}
        self.network = SimNetwork(self.clock, self.random, self.machines)
        self.checker = Checker(self)
        self.producers = [Producer(self, queue) for queue in range(2)]
        self.pending_client = PendingClient(self)
        for machine in self.machines.values():
            machine.start()

    def note(self, event):
        self.story.append(f"{self.clock.now_ms:9.1f} {event}")

    def leaders(self):
        return [each for each in self.machines.values() if each.running and each.replica.leading]

    def leader(self):
        return max(self.leaders(), key=lambda machine: machine.replica.node.epoch, default=None)

    def others(self, *machines):
        return [machine for machine in self.machines.values() if machine not in machines]

    def voters(self):
        """Return the machines of the last committed configuration."""
        return [
            self.machines[each] for each in sorted(self.members.voters[self.members.committed[-1]])
        ]

    def grow_into_raft(self):
        """Restart a lone broker as a Raft group of one."""
        self.progress()
        self.config = replace(self.config, mode="raft")
        self.machines[0].kill()
        self.machines[0].start()

    @property
    def acknowledged(self):
        return sum(len(producer.acknowledged) for producer in self.producers)

    def run_until(self, condition, what, within_ms=30_000):
        deadline_ms = self.clock.now_ms + within_ms
        while not (outcome := condition()):
            require(self.clock.now_ms < deadline_ms, f"{what} did not happen in {within_ms} ms")
            self.clock.run(20)
        return outcome

    def progress(self, count=4, within_ms=30_000):
        """Run until each producer has had more sends acknowledged. Return the leader."""
        goals = {producer: producer.sequence + count for producer in self.producers}
        self.run_until(
            lambda: all(producer.sequence >= goal for producer, goal in goals.items()),
            "progress",
            within_ms,
        )
        return self.leader()

    def promote(self, machine, *, force=False, min_in_sync=None):
        """Return a list that gets the error, or None, when the promotion is over."""
        if force:
            self.forced.add(machine.id)
        outcome = []
        request = PromotionRequest(
            force, min_in_sync, lambda promotion, error: outcome.append(error)
        )
        machine.call(lambda replica: replica.promote(request))
        return outcome

    def heal(self):
        self.note("heal")
        self.network.heal()
        for machine in self.machines.values():
            machine.disk.cut_power_after = machine.disk.capacity = None
            machine.resume()
            if not machine.running:
                machine.start()
            machine.scheduler.flush_delay_ms = 0

    def finish(self):
        """End the faults, and check that the brokers recover with all that they acknowledged."""
        self.heal()
        self.progress(2)
        for producer in *self.producers, self.pending_client:
            producer.sending = False
        self.run_until(self._has_come_to_rest, "convergence")
        self.checker.at_the_end()
        for machine in self.voters():
            check_pending(self, machine)

    def _has_come_to_rest(self):
        if not self.checker.has_converged() or (leader := self.leader()) is None:
            return False
        due_ms = leader.store.state.next_timer_due_ms
        return due_ms is None or due_ms > leader.store.pending_clock_ms()
