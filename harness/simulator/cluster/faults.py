"""The faults. Each breaks something, waits, and mends it, and tells `Excuses` what it did."""

import asyncio
import math
from contextlib import contextmanager
from operator import attrgetter

from keelmq.client import KeelError, WouldLoseData
from simulator.cluster.excuses import SETTLE_S, Span
from simulator.cluster.hosts import Disk, Host, run_namesrv
from simulator.cluster.world import NARROW_S_PER_BYTE

_MONTH_S = 30 * 86_400
_WHOLE_PATIENCE_S = 3
_REGISTER_S = 1  # A broker that can reach a NameServer has registered within this time.


class Faults:
    """Owns what the operator knows of the harm done, so that it risks no undeclared loss.

    A broker group has one fault at a time that destroys data or changes its master, and only when
    `cluster status` shows it whole. Other faults overlap freely.
    """

    def __init__(self, world, changes):
        self._world = world
        self._changes = changes
        self._kernel = world.kernel
        self._random = world.kernel.random
        self._excuses = world.excuses
        self._namesrvs_learn_until = 0.0
        self._busy = set()  # the names of the broker groups that have such a fault now
        self._held_down = set()  # the names of the hosts that only such a fault may start

    async def kill_broker(self):
        group = self._any_group()
        host = self._random.choice(group.hosts)
        with self._disturbing(group, "killing %s", host):
            host.kill()
            await self._wait()
            self._start(host)

    async def restart_broker(self):
        group = self._any_group()
        host = self._random.choice(group.hosts)
        with self._disturbing(group, "restarting %s", host):
            await self._terminate(host)
            self._start(host)

    async def cut_power(self):
        group = self._any_group()
        await self._cut_power(group, [self._random.choice(group.hosts)])

    async def blackout(self):
        group = self._any_group()
        await self._cut_power(group, group.hosts)

    async def _cut_power(self, group, hosts):
        if group.flush == "async":
            await self._destroy(group, hosts, Host.cut_power)
            return
        with self._disturbing(group, "cutting the power of %s", hosts):
            for host in hosts:
                host.cut_power()
            await self._wait()
            self._start(*hosts)

    async def wipe_replica(self):
        def wipe(host):
            host.kill()
            host.disk = Disk()

        group = self._any_group("raft", "sync", "async")
        await self._destroy(group, [self._random.choice(group.hosts)], wipe)

    async def _destroy(self, group, hosts, harm):
        if not await self._reserve(group):
            return
        has_all_copies = len(hosts) >= group.copies
        if group.mode == "async":
            has_all_copies = group.hosts[group.master] in hosts
        loss = self._risk(group) if has_all_copies else None
        with self._disturbing(group, "%s on %s", harm.__name__, hosts):
            for host in hosts:
                harm(host)
            if loss:
                self._excuses.end(loss)
            await self._wait()
            self._start(*hosts)
        self._busy.remove(group.name)

    async def pause_broker(self):
        group = self._any_group()
        host = self._random.choice(group.hosts)
        with self._disturbing(group, "pausing %s", host), self._excuses.silencing(group.name):
            await self._pause(host)

    async def isolate_leader(self):
        """Clients still reach it, so it goes on appending what it cannot commit."""
        group = self._any_group("raft", "sync", "async")
        host = await self._leader_of(group)
        with self._disturbing(group, "cutting %s off from its peers", host):
            cut = self._world.network.cut([host], group.hosts)
            await self._wait(2, 4.5)
            await self._maybe_crash_consumer()
            self._world.network.heal(cut)

    async def lose_followers(self):
        """The leader stands in, and is then away itself while the others come back."""
        group = self._any_group("raft", "sync")
        leader = await self._leader_of(group)
        followers = [host for host in group.hosts if host is not leader]
        with self._disturbing(group, "killing the followers of %s", leader):
            for host in followers:
                host.kill()
            await self._wait(1, 4.5)
            await self._maybe_crash_consumer()
            if group.mode == "raft" and self._random.random() < 0.6:
                leader.kill()
                self._start(*followers)
                await self._wait(1.5, 2.5)
            self._start(*group.hosts)

    async def partition(self):
        world = self._world
        brokers = [host for group in world.broker_groups for host in group.hosts]
        hosts = [*brokers, *world.namesrvs, *world.producers, *world.consumers]
        side = self._random.sample(hosts, self._random.choice([1, 1, 2, len(hosts) // 2]))
        others = [host for host in hosts if host not in side]
        if self._random.random() < 0.5:
            side, others = others, side
        both_ways = self._random.random() < 0.6
        with self._disturbing(
            None, "cutting %s off from %s, both ways %s", side, others, both_ways
        ):
            cut = world.network.cut(side, others, both_ways=both_ways)
            for host, reader in world.consumers.items():
                reader.vanished(host)
            daemons = {*brokers, *world.namesrvs}
            cut_off = [
                host.name
                for host in world.consumers
                if daemons.intersection(others if host in side else side)
            ]
            with self._excuses.silencing(*cut_off):
                await self._wait()
            world.network.heal(cut)

    async def slow_link(self):
        world = self._world
        host = self._random.choice([*self._any_group().hosts, *world.producers, *world.consumers])
        with self._disturbing(None, "slowing the link of %s", host):
            host.latency_s = self._random.choice([0.03, 0.15])
            host.s_per_byte += NARROW_S_PER_BYTE
            await self._wait(1, 3)
            host.latency_s = world.plan.latency_s
            host.s_per_byte = max(0.0, host.s_per_byte - NARROW_S_PER_BYTE)

    async def slow_disk(self):
        group = self._any_group()
        host = self._random.choice(group.hosts)
        with self._disturbing(group, "slowing the disk of %s", host):
            host.disk_latency_s = 0.4
            await self._wait(1, 3)
            host.disk_latency_s = self._world.plan.disk_latency_s
            await asyncio.sleep(0.5)

    async def restart_namesrv(self):
        namesrvs = self._world.namesrvs
        hosts = self._random.choice([namesrvs, namesrvs[:1]])
        self._world.note("killing %s", hosts)
        self._namesrvs_learn_until = math.inf
        for host in hosts:
            host.kill()
        await self._wait()
        self._start(*hosts)
        self._namesrvs_learn_until = self._kernel.now + _REGISTER_S

    async def promote(self):
        await self._replace_master(self._any_group("sync"), force=False)

    async def lose_tail(self):
        await self._replace_master(self._any_group("async"), force=True)

    async def _replace_master(self, group, *, force):
        if not await self._reserve(group):
            return
        master = group.hosts[group.master]
        successor = (group.master + 1) % len(group.hosts)
        loss = self._risk(group) if force else None
        with self._disturbing(group, "replacing the master %s", master):
            # The slave then has a message, but not what its consumer makes of it.
            await self._world.next_acknowledgement()
            await asyncio.sleep(3 * self._world.plan.latency_s)
            cut = self._world.network.cut([master], group.hosts)
            await self._wait(0.2, 1.5)
            self._held_down.add(master.name)
            master.kill()
            self._world.network.heal(cut)
            if loss:
                self._excuses.end(loss)
            await self._wait(0.1, 1)
            # The outcome must be known before the old master is back, or both might lead.
            while group.master != successor:
                async with self._world.admin() as admin:
                    try:
                        await admin.promote(group.name, successor, force=force)
                        group.master = successor
                    except WouldLoseData:  # It has been refused, and asks for the other replicas.
                        self._held_down.discard(master.name)
                        self._start(master)
                await asyncio.sleep(0.2)
            await self._wait(0.1, 1)
            self._held_down.discard(master.name)
            self._start(master)
        self._busy.remove(group.name)

    async def restore_backup(self):
        """Follow `docs/operations.md`, which has the clients stopped too."""
        world = self._world
        group = self._any_group()
        if not await self._reserve(group):
            return
        loss = self._risk(group)
        world.note("backing up %s", group.name)
        backup = self._random.choice(group.hosts).disk.copy("commitlog/")
        root = f"{group.name}-"
        archived = {name: it for name, it in world.archive.files.items() if name.startswith(root)}
        if "recreate_topic" in world.plan.faults:
            await self._changes.recreate_topic()
        await self._wait(0.3, 2)
        stopped = [host for host in (*world.producers, *world.consumers) if host.process]
        names = {host.name for host in (*stopped, *group.hosts)}
        with self._disturbing(group, "restoring %s", group.name):
            self._held_down |= names
            for host in stopped:
                self._kill_client(host)
            for host in group.hosts:
                host.kill()
                host.disk = Disk()
            group.hosts[0].disk = backup
            world.archive.restore(archived)
            group.master = 0
            await asyncio.sleep(0.1)
            self._excuses.end(loss)
            self._held_down -= names
            self._start(*group.hosts)
            await self._wait(0.5, 1)
            self._start(*stopped)
        self._busy.remove(group.name)

    async def jump_clock(self):
        """Timers follow the wall clock, so with them a jump is small enough to wait out."""
        plan = self._world.plan
        group = self._any_group()
        hosts = self._random.choice([group.hosts, [self._random.choice(group.hosts)]])
        step_s = self._random.choice([-1, 1])
        if plan.has_timers:
            self._excuses.clock_steps_s += 1
        else:
            step_s *= self._random.choice([600, _MONTH_S, _MONTH_S])
        self._world.note("the clocks of %s step by %d s", hosts, step_s)
        for host in hosts:
            host.clock_error_s += step_s
        await self._wait(0.3, 2.5)
        for host in hosts:
            host.clock_error_s -= step_s

    async def store_down(self):
        await self._fail_store("down")

    async def store_full(self):
        await self._fail_store("full")

    async def store_drops(self):
        await self._fail_store("drops")

    async def store_garbles(self):
        await self._fail_store("garbles")

    async def store_late(self):
        await self._fail_store("late")

    async def store_misreads(self):
        span = Span(self._kernel.now)
        self._excuses.misreads.append(span)
        await self._fail_store("misreads")
        self._excuses.end(span)

    async def _fail_store(self, fault):
        faults = self._world.archive.faults
        self._world.note("the store has the fault %r", fault)
        faults[fault] += 1
        await self._wait(0.5, 3)
        faults[fault] -= 1
        self._world.note("the end of the store's fault %r", fault)

    async def store_slow(self):
        archive = self._world.archive
        self._world.note("the store is slow")
        archive.latency_s = self._random.choice([0.2, 1.5])
        await self._wait(1, 4)
        archive.latency_s = archive.LATENCY_S

    async def forget_caches(self):
        """What the brokers have loaded would hide what the archive has lost since."""
        for group in self._world.broker_groups:
            with self._disturbing(group, "killing all of %s", group.name):
                for host in group.hosts:
                    host.kill()
                self._start(*group.hosts)

    async def stray_broker(self):
        """A test broker, with a topic of the same name, is pointed at the wrong NameServers."""
        world = self._world
        name = self._random.choice(["broker-a", "broker-z", self._any_group().name])
        namesrv = Host(world, "stray-namesrv", run_namesrv)
        host = Host(world, "stray", world.broker_program(name=name, namesrv=[namesrv.address]))
        self._start(namesrv, host)
        await asyncio.sleep(0.3)
        async with await world.connect([namesrv]) as mq:
            for n in range(self._random.choice([0, 5])):  # Its catalog may be the busier.
                await mq.admin.create_topic(f"test-{n}", queues=1)
            await mq.admin.create_topic("orders", queues=self._random.choice([1, 4]))
        host.kill()
        namesrv.kill()
        host.program = world.broker_program(name=name)
        await self._let_stray(host)

    async def copied_broker(self):
        original = self._random.choice(self._any_group().hosts)
        if not original.up:  # The copy would then be a move to another machine, which is allowed.
            return
        host = Host(self._world, f"copy-of-{original.name}", original.program)
        host.disk = original.disk.copy()
        await self._let_stray(host)

    async def usurper(self):
        """A replacement is started with the group's name, but without its other settings."""
        group = self._any_group()
        program = self._world.broker_program(
            name=group.name, id=self._random.choice([0, 2]), auto_create_topics=True
        )
        straying = self._let_stray(Host(self._world, "usurper", program))
        # An empty broker in the place of a lone one that has stopped passes for its new disk.
        await (straying if group.mode == "none" else self._maybe_in_outage(group, straying))

    async def add_broker_group(self):
        # At a NameServer that knows nobody yet, a new broker can only found a cluster of its own.
        while self._kernel.now < self._namesrvs_learn_until:
            await asyncio.sleep(0.1)
        catalog = min(self._world.broker_groups, key=lambda group: group.name)
        adding = self._maybe_in_outage(catalog, self._changes.start_broker_group())
        await asyncio.gather(adding, self.kill_producer())

    async def _maybe_in_outage(self, group, work):
        working = asyncio.create_task(work)
        if self._random.random() < 0.5:
            with self._disturbing(group, "killing all of %s", group.name):
                for host in group.hosts:
                    host.kill()
                await self._wait(0.5, 3)
                self._start(*group.hosts)
        await working

    async def _let_stray(self, host):
        self._world.note("starting %s", host)
        host.is_stray = True
        host.start()
        began_at = self._kernel.now
        newcomer = asyncio.create_task(self.kill_producer())  # A new client knows no better.
        ends_at = began_at + self._random.uniform(0.5, 3)
        losses = []
        while self._kernel.now < ends_at:
            # A NameServer that has just started takes whoever comes first.
            if not losses and self._namesrvs_learn_until > began_at:
                names = [group.name for group in self._world.broker_groups]
                losses = [self._excuses.risk(began_at, broker_group=name) for name in names]
            await asyncio.sleep(0.05)
        host.kill()
        for loss in losses:
            self._excuses.end(loss)
        await newcomer

    async def kill_consumer(self):
        host = self._random.choice(list(self._world.consumers))
        if host.up:
            self._kill_client(host)
            await self._wait(0.05, 1)
            self._start(host)

    async def kill_in_a_row(self):
        """Workers die one after another for reasons of their own, as when memory runs out."""
        reader = self._random.choice(self._world.readers)
        hosts = [host for host, its in self._world.consumers.items() if its is reader]
        row = next(self._kernel.serials)
        for _ in range(7):
            for host in filter(attrgetter("up"), hosts):
                self._kill_client(host, row)
                self._start(host)
            await self._wait(0.15, 0.25)

    async def without_consumers(self, fault):
        stopped = [host for host in self._world.consumers if host.up]
        for host in stopped:
            self._kill_client(host)
        await fault()
        await self._wait(0.2, 1)
        self._start(*stopped)

    async def restart_consumer(self):
        host = self._random.choice(list(self._world.consumers))
        if host.up:
            self._world.note("restarting %s", host)
            await self._terminate(host)
            await self._wait(0.05, 1)
            self._start(host)

    async def kill_producer(self):
        host = self._random.choice(self._world.producers)
        self._kill_client(host)
        await self._wait(0.05, 1)
        self._start(host)

    async def pause_client(self):
        world = self._world
        host = self._random.choice([*world.producers, *world.consumers])
        world.note("pausing %s", host)
        if host in world.consumers:
            world.consumers[host].vanished(host)
        with self._excuses.silencing(host.name):
            await self._pause(host)

    async def _maybe_crash_consumer(self):
        """A member that knows nothing yet then asks a broker that is in trouble."""
        if self._random.random() < 0.5:
            await self.kill_consumer()
            await self._wait(0.3, 1)

    def _kill_client(self, host, row=None):
        self._world.note("killing %s", host)
        if host.up and host in self._world.consumers:
            self._world.consumers[host].vanished(host, row)
        host.kill()

    async def _terminate(self, host):
        process = host.process
        host.terminate()
        while process.alive:
            await asyncio.sleep(0.05)

    async def _pause(self, host):
        if host.up:
            process = host.process
            process.pause()
            await self._wait()
            process.resume()

    def _start(self, *hosts):
        for host in hosts:
            if host.name not in self._held_down:
                self._world.note("starting %s", host)
                host.start()

    async def _wait(self, least_s=None, most_s=None):
        if least_s is None:
            least_s = 0.05
            most_s = self._random.choices([0.5, 2, 4, 13], [8, 8, 3, 1])[0]
        await asyncio.sleep(self._random.uniform(least_s, most_s))

    def _any_group(self, *modes):
        groups = self._world.broker_groups
        return self._random.choice([it for it in groups if not modes or it.mode in modes])

    @contextmanager
    def _disturbing(self, group, text, *arguments):
        """With no broker group, it disturbs them all."""
        self._world.note(text, *arguments)
        groups = [group] if group else self._world.broker_groups
        spans = [self._excuses.disturb(each.name) for each in groups]
        yield
        self._world.note("the end of: " + text, *arguments)
        for span in spans:
            self._excuses.end(span)

    def _risk(self, group):
        return self._excuses.risk(self._excuses.safe_before(group.name), broker_group=group.name)

    async def _status_of(self, group):
        async with await self._world.connect() as mq:
            try:
                status = await mq.admin.cluster_status(timeout=0.3)
            except KeelError:
                return []
        return [broker for broker in status.brokers if broker.name == group.name]

    async def _leader_of(self, group):
        leaders = [broker.id for broker in await self._status_of(group) if broker.leader]
        return group.hosts[leaders[0] if leaders else group.master]

    async def _reserve(self, group):
        """Wait a while for the group to be whole, with its topics safe. Return whether it is."""
        deadline = self._kernel.now + _WHOLE_PATIENCE_S
        while self._kernel.now < deadline:
            if self._is_free(group):
                brokers = await self._status_of(group)
                sound = [it for it in brokers if it.role in ("leader", "follower") and it.in_sync]
                if len(sound) == len(group.hosts) and self._is_free(group):
                    self._busy.add(group.name)
                    return True
            await asyncio.sleep(SETTLE_S / 2)
        return False

    def _is_free(self, group):
        return (
            group.name not in self._busy
            and all(host.up for host in group.hosts)
            and self._excuses.safe_before(group.name) > self._world.topics_made_at
        )
