"""Random faults. Data is destroyed only on as many replicas as the mode is meant to outlast."""

import contextlib
from functools import partial

from keelmq.broker.replication.config import ReplicationConfig
from keelmq.broker.state.epochs import term_of
from keelmq.broker.store.options import StoreOptions
from keelmq.protocol.errors import KeelError
from simulator import members
from simulator.world import World

_FAULT_STEPS = 14


def world_for(seed, mode, choose):
    spares = 0
    if mode == "members":
        size = choose([1, 3, 3, 3, 4, 5])
        spares = max(1, 5 - size)
        mode = "raft" if size > 1 else "none"
    else:
        size = choose([3, 3, 3, 5] if mode == "raft" else [2, 3, 3, 4])
    config = ReplicationConfig(
        mode,
        min_in_sync=choose([2, 2, min(3, size)]),
        max_lag_ms=choose([600, 2000]),
        preferred=choose([None, None, 1]) if mode == "raft" else None,
    )
    options = StoreOptions(
        sync_flush=choose([True, True, False]),
        segment_bytes=choose([4096, 16_384, 1 << 20]),
        retention_bytes=choose([None, 16_384]),
        snapshot_every_records=choose([30 if spares else 10, 1000]),
    )
    world = World(
        seed,
        size,
        config,
        options,
        send_every_ms=choose([150, 400] if spares else [60, 200]),
        spares=spares,
    )
    if mode == "none":
        world.grow_into_raft()
    return world


class Faults:
    """Injects faults, and keeps track of which ones the broker group can still survive."""

    def __init__(self, world):
        self._world = world
        self._random = world.random
        self._network = world.network
        self._risky_promotion = False  # One was made, and not every replica has heard of it yet.
        self._fewest_in_sync = world.config.min_in_sync
        self._is_over = False

    def run(self, only=()):
        """`only` names the kinds of fault to use. By default, a few are drawn at random."""
        world = self._world
        random = self._random
        kinds = [self.kill, self.power_cut, self.blackout, self.pause, self.stall, self.wipe]
        kinds += [self.flip_bit, self.isolate, self.cut_link, self.split, self.spoil_network]
        kinds += [self.reconnect, self.step_clock, self.steer, self.steer, self.stop_cleanly]
        kinds += [self.fill_disk]
        # A run with few kinds of fault drives each of them deeper.
        chosen = [kind for kind in kinds if kind.__name__ in only]
        chosen = chosen or random.sample(kinds, random.randint(2, 8))
        if len(world.machines) > len(world.founders):
            self._change_members_now_and_then()
        world.clock.run(random.choice([0, 200, 800, 800]))
        for _ in range(_FAULT_STEPS):
            fault = random.choice([*chosen, *[self.revive] * 2, world.heal])
            world.fault_times_ms.append(world.clock.now_ms)
            if fault == world.heal:
                fault()
            else:
                machine = random.choice([world.leader(), None]) or random.choice(world.others())
                world.note(f"{fault.__name__} {machine.id}")
                fault(machine)
            world.clock.run(random.choice([5, 50, 300, 600, 2000]) * random.uniform(0.5, 1.5))
        self._is_over = True

    def _change_members_now_and_then(self):
        """It runs beside the other faults, and often just after a new leader has come."""
        world = self._world
        random = self._random
        if self._is_over:
            return
        world.clock.after(random.choice([1, 30, 300, 900]), self._change_members_now_and_then)
        target = random.choice(world.others())
        action = random.choice(["add", "add", "add", "remove", "remove", "move"])
        world.note(f"{action} {target.id}")
        if action == "move":
            target.address = f"host-{target.id}:{random.randrange(2, 60_000)}"
        for machine in world.others():  # A deposed leader is asked too.
            if action == "remove":
                members.remove(world, machine, target.id)
            else:
                members.add(world, machine, target.id)

    def revive(self, machine):
        for each in self._world.others():
            if self._random.random() < 0.7:
                each.resume() if each.running else each.start()

    def kill(self, machine):
        machine.kill()
        if self._random.random() < 0.5:
            machine.start()

    def stop_cleanly(self, machine):
        machine.call(lambda replica: replica.begin_shutdown())
        self._world.clock.run(self._random.uniform(1, 200))
        machine.call(lambda replica: replica.stop())
        self._world.clock.run(1)
        machine.kill()

    def power_cut(self, machine):
        if self._world.options.sync_flush:  # The cut comes amid a later disk operation.
            machine.disk.cut_power_after = self._random.randrange(12)
        elif self._may_destroy(machine):
            machine.lose_power()

    def blackout(self, machine):
        for each in self._world.others():
            self.stall(each)
        self._world.clock.run(self._random.uniform(0, 300))
        for each in self._world.others():
            each.lose_power() if self._world.options.sync_flush else each.kill()
        self.revive(machine)

    def pause(self, machine):
        machine.pause()

    def stall(self, machine):
        if machine.running:
            machine.scheduler.flush_delay_ms = self._random.choice([40, 400, 4000])

    def fill_disk(self, machine):
        """Act as another program, which may also take the reserve when the broker frees that."""
        disk = machine.disk
        disk.capacity = disk.used_bytes() + self._random.choice([0, 300, 20_000])
        if self._random.random() < 0.3:
            disk.capacity = 0

    def wipe(self, machine):
        if self._may_destroy(machine):
            machine.wipe()
            if len(self._world.members.committed) > 1:  # A founder may keep its stale --peers.
                machine.joins |= len(self._world.founders) == 1 or self._random.random() < 0.5
            machine.start()

    def flip_bit(self, machine):
        has_log = machine.running and machine.store.stable_position > machine.store.log.start
        # Under async replication the damaged record may have no other copy.
        replicated = self._world.config.mode != "async" and not self._world.checker.forgiven_below
        if has_log and replicated and not machine.flipped and self._may_destroy(machine):
            machine.flip_bit()
            machine.start()

    def isolate(self, machine):
        sides = self._random.sample([[machine.id], list(self._world.machines)], 2)
        self._network.part(*sides, both_ways=self._random.random() < 0.6)

    def cut_link(self, machine):
        other = self._random.choice(self._world.others(machine))
        self._network.part([machine.id], [other.id], both_ways=self._random.random() < 0.5)

    def split(self, machine):
        ids = self._random.sample(list(self._world.machines), len(self._world.machines))
        self._network.cut.clear()
        self._network.part(ids[: len(ids) // 2], ids[len(ids) // 2 :])

    def spoil_network(self, machine):
        self._network.loss = self._random.choice([0, 0.05, 0.4])
        self._network.disorder = self._random.choice([0, 0.1])
        self._network.slowest_ms = self._random.choice([3, 60, 400])

    def reconnect(self, machine):
        for other in self._world.others(machine):
            self._network.close(machine.id, other.id, lose_unread=True)

    def step_clock(self, machine):
        self._world.has_clock_faults = True
        machine.clock_error_ms = self._random.randint(-3_600_000, 3_600_000)
        machine.scheduler.clock_error_ms = machine.clock_error_ms

    def steer(self, machine):
        """Act as an operator, who transfers a Raft leadership or promotes a slave."""
        world = self._world
        target = self._random.choice(self._world.others())
        if world.config.is_raft:
            machine.call(partial(_transfer, target.id))
        elif not self._is_risky_promotion_open():
            force = self._random.random() < 0.2 and not any(each.flipped for each in world.others())
            # An empty replica would start an unrelated log, which the others rightly never join.
            force &= target.running and bool(target.replica.node.log_id)
            lowers = world.config.mode == "sync" and self._random.random() < 0.2
            lowers &= not any(each.may_lack_data for each in world.others())
            if not self._knows_the_last_promotion(target):
                force = lowers = False
            self._risky_promotion = force or lowers
            self._fewest_in_sync = 1 if lowers else self._fewest_in_sync
            world.promote(target, force=force, min_in_sync=1 if lowers else None)

    def _knows_the_last_promotion(self, machine):
        last = max(self._world.checker.leaders, default=0)
        return machine.running and term_of(machine.replica.node.epoch) >= term_of(last)

    def _is_risky_promotion_open(self):
        """Two promotions that know nothing of each other guarantee nothing, so a second waits."""
        if self._risky_promotion and self._world.checker.has_converged():
            machines = self._world.others()
            replicas = [machine.replica for machine in machines]
            epochs = {replica.node.epoch for replica in replicas}
            epochs |= {machine.store.state.epochs.last for machine in machines}
            self._risky_promotion = len(epochs) > 1 or any(
                replica.campaigning for replica in replicas
            )
        return self._risky_promotion

    def _may_destroy(self, machine):
        config = self._world.config
        count = self._world.members.fewest_voters
        spare = {"raft": (count - 1) // 2, "sync": self._fewest_in_sync - 1, "async": 1}[
            config.mode
        ]
        lacking = sum(other.may_lack_data for other in self._world.others(machine))
        return lacking < spare and not self._is_risky_promotion_open()


def _transfer(target, replica):
    with contextlib.suppress(KeelError):
        replica.transfer_leadership(target, lambda error: None)
