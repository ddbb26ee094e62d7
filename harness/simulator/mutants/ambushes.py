"""Scripted faults, for bugs that need several things to happen in a narrow order.

A bug names one in its plan's `faults`. They act as an operator and a producer would, and know
nothing of the bug, so each must also pass without it.
"""

import asyncio
from contextlib import asynccontextmanager, contextmanager

from simulator.cluster.faults import Faults
from simulator.cluster.hosts import Disk, Host

_STAND_IN_S = 5  # A Raft leader that has lost its followers stands in by then.
_FAIR_WAIT_S = 2


class Ambushes(Faults):
    async def promote_behind_a_cut(self):
        """The slave of a `sync` group has all that was acknowledged, so nothing is excused."""
        await asyncio.sleep(1)
        async with self._failing_over():
            await self._wait(0.5, 0.9)

    async def promote_behind_acks(self):
        """The slave has the messages, but not what their workers then say of them."""
        await self._send(8)
        async with self._failing_over():
            await self._wait(0.3, 0.6)

    async def nack_behind_a_cut(self):
        """The master appends nacks that it cannot confirm, and commits them after all."""
        (group,) = self._world.broker_groups
        master = group.hosts[0]
        await self._send(6, fate="fail")
        with self._disturbing(group, "cutting %s off from its peers", master):
            cut = self._world.network.cut([master], group.hosts)
            await self._wait(2, 3)
            self._world.network.heal(cut)
        await asyncio.sleep(1)

    async def send_large_jobs(self):
        """On a narrow link, these take longer to arrive than a short lease lasts."""
        await self._send(2, size=300_000)

    async def reset_before_a_restart(self):
        """A worker then claims its leases from before the reset."""
        world = self._world
        (reader,) = world.readers
        batch = await self._send(4)
        await asyncio.sleep(0.1)
        move = reader.begin_move()
        async with world.admin() as admin:
            await admin.reset_group(reader.plan.name, "earliest")
            move.until = self._kernel.now
            reader.was_reset(batch, move.since, move.until)
        await self.restart_broker()

    async def lose_parks(self):
        """The slave has the messages, but not the parks that their handlers then ask for."""
        await self._send(4, fate="fail once")
        await asyncio.sleep(0.05)
        async with self._failing_over():
            await self._wait(1, 1.5)
        await self._wait(1, 2)

    async def reuse_parked_offsets(self):
        """A key's parked messages are lost, and healthy ones of that key take their offsets."""
        async with self._failing_over():
            await self._send(8, key="k", fate="fail once")
            await self._wait(0.3, 0.6)
        await self._send(6, key="k")
        await self._wait(1, 2)

    async def reuse_offsets_in_hand(self):
        """Messages are lost while handlers have them, and both they and their successors fail."""
        async with self._failing_over():
            await self._send(4, fate="fail once")
            await asyncio.sleep(0.03)
        await self._send(4, fate="fail once")
        await self._wait(8, 9)

    async def reuse_leased_offsets(self):
        """Messages are lost while workers have them, and are acknowledged to the new leader."""
        async with self._failing_over():
            await self._send(4)
            await asyncio.sleep(0.03)
        await self._send(4)

    async def change_owner_at_a_stand_in(self):
        """Handlers fail when no park can commit, and the stand-in's log is then replaced."""
        group = self._any_group("raft")
        leader = await self._leader_of(group)
        followers = [host for host in group.hosts if host is not leader]
        await self._send(6, key="k", fate="fail once")
        await asyncio.sleep(0.05)
        with self._disturbing(group, "killing the followers of %s", leader):
            for host in followers:
                host.kill()
            await asyncio.sleep(_STAND_IN_S)
            await self.kill_consumer()
            await self._wait(1, 2)
            leader.kill()
            self._start(*followers)
            await self._wait(3, 4)
            self._start(leader)

    async def resend_backwards(self):
        """Dead letters come back one by one, the last first, and their consumer dies among them."""
        world = self._world
        (reader,) = world.readers
        name = reader.plan.name
        await self._send(6, fate="reject")
        await asyncio.sleep(6 * reader.plan.work_s + 1)
        reader.was_moved = True
        async with world.admin() as admin:
            for letter in reversed((await admin.list_dead_letters(name)).letters):
                sent = reader.dead_lettered(letter)
                began_at = self._kernel.now
                if (await admin.resend_dead_letters(name, [letter.id])).resent:
                    reader.owe_again([sent], began_at, self._kernel.now)
                await asyncio.sleep(0.05)
        await self._wait(0, 2 * reader.plan.work_s)
        await self.kill_consumer()

    async def restore_catalog(self):
        """The backup has a topic of another broker group, which is then deleted and made anew."""
        catalog = self._world.broker_groups[0]
        (host,) = catalog.hosts
        loss = self._risk(catalog)
        backup = host.disk.copy("commitlog/")
        await self._changes.recreate_topic()
        await self._wait(0.6, 1)
        acknowledged = await self._send(3, topic="audit")
        with self._disturbing(catalog, "restoring %s", catalog.name):
            host.kill()
            host.disk = backup
            self._excuses.end(loss)
            self._start(host)
            await self._wait(2, 3)
        # The final reading begins with a send, and so would only be stuck.
        async with await self._world.connect() as mq, mq.consumer("audit") as consumer:
            unread = set(acknowledged)
            while unread and (messages := await consumer.poll(timeout=10)):
                unread -= set(map(self._world.model.delivered, messages))
            for sent in unread:
                self._kernel.fail("lost", f"{sent} is gone from its topic")

    async def refuse_for_a_moment(self):
        """A slave is away for less than a producer's round trip, so only some batches fail."""
        world = self._world
        (group,) = world.broker_groups
        slave = group.hosts[1]
        async with await world.connect() as mq:
            producer = mq.producer()
            with self._disturbing(group, "restarting %s again and again", slave), self._far_away():
                for n, sent in enumerate(self._begin(80, key="k")):
                    await producer.enqueue(sent.topic, sent.body, key=sent.key)
                    if n % 20 == 10:
                        slave.kill()
                        self._start(slave)
                    await self._wait(0.1, 0.2)
                await producer.flush()

    async def send_behind_a_backlog(self):
        """Nothing is broken, so a quiet topic's message must not wait for the other's backlog."""
        (reader,) = self._world.readers
        await self._send(200)
        await self._wait(0.2, 0.5)
        (sent,) = await self._send(1, topic="audit")
        await asyncio.sleep(_FAIR_WAIT_S)
        if reader.progress[sent].first_handed_at > self._kernel.now:
            self._kernel.fail("starved", f"{sent} waited {_FAIR_WAIT_S} s behind another topic")

    async def reset_during_retention(self):
        """A parked message expires from its queue between the planning of a reset and its arrival.

        Nothing is broken, so the message must come back.
        """
        world = self._world
        (reader,) = world.readers
        (sent,) = await self._send(1, fate="fail once")
        await self._send(1, size=world.plan.segment_bytes)
        await self._send(1)
        reader.was_moved = True
        async with world.admin() as admin:
            await admin.describe_group(reader.plan.name)
            await self._wait(world.plan.retention_s - 2.5, world.plan.retention_s - 1)
            with self._far_away():
                await admin.reset_group(reader.plan.name, "earliest")
        await asyncio.sleep(reader.plan.retry_delay_s)
        progress = reader.progress[sent]
        if progress.failed_at and progress.finished_from < 0:
            self._kernel.fail("skipped", f"{sent} failed once, and never came back after a reset")

    async def let_the_log_pass(self):
        await asyncio.sleep(self._world.plan.retention_s + 2)

    async def archive_behind_a_cut(self):
        """The master replaces a small object, and its slave never hears of that."""
        await self.let_the_log_pass()
        async with self._failing_over():
            self._world.sending = False
            await asyncio.sleep(5)

    async def cut_an_upload_off(self):
        """The master is cut off just as it reads a small object, to write it again with more."""
        archive = self._world.archive
        await self._send(1)
        await self.let_the_log_pass()
        await self._wait(0, 2)  # The collector's rounds are this far apart.
        archive.latency_s = 0.05
        archive.last_read = None
        await self._send(1)
        while archive.last_read not in archive.objects():
            await asyncio.sleep(0.005)
        async with self._failing_over():
            await asyncio.sleep(3)

    async def misread_old_messages(self):
        await self.let_the_log_pass()
        await asyncio.gather(*(self.store_misreads() for _ in range(4)))

    async def copy_with_the_archive(self):
        """A copy of a broker's disk is started elsewhere, while the original restarts."""
        world = self._world
        (original,) = world.broker_groups[0].hosts
        await self._send(1)
        await self.let_the_log_pass()
        await self._send(1)
        copy = Host(world, "copy", original.program)
        copy.disk = original.disk.copy()
        copy.is_stray = True
        with self._disturbing(world.broker_groups[0], "starting %s", copy):
            original.kill()
            cut = world.network.cut([copy], list(world.network.hosts.values()))
            copy.start()
            await asyncio.sleep(4.5)
            copy.kill()
            world.network.heal(cut)
            original.start()
        world.archive.remove_users()

    @contextmanager
    def _far_away(self):
        """The operator's round trips take most of a second."""
        director = self._world.director
        director.latency_s = 0.35
        yield
        director.latency_s = self._world.plan.latency_s

    @asynccontextmanager
    async def _failing_over(self):
        """Cut the master off for the block, and then lose it, with its disk and its late bytes."""
        world = self._world
        (group,) = world.broker_groups
        master = group.hosts[0]
        force = group.mode == "async"
        loss = self._risk(group) if force else None
        with self._disturbing(group, "replacing the master %s", master):
            cut = world.network.cut([master], group.hosts)
            yield
            master.kill()
            master.disk = Disk()
            if loss:
                self._excuses.end(loss)
            while group.master != 1:
                await asyncio.sleep(0.2)
                async with world.admin() as admin:
                    await admin.promote(group.name, 1, force=force)
                    group.master = 1
            world.network.heal(cut)
            self._start(master)
        await asyncio.sleep(0.4)  # What is sent from now on has no excuse.

    async def _send(self, count, *, topic="orders", key=None, fate=None, size=0):
        """Send one batch, and return its messages once they are acknowledged."""
        world = self._world
        batch = list(self._begin(count, topic=topic, key=key, fate=fate, size=size))
        async with await world.connect() as mq:
            receipts = await mq.producer().send_batch(topic, [it.body for it in batch], key=key)
        for sent, receipt in zip(batch, receipts, strict=True):
            world.model.acknowledged(sent, receipt)
        return batch

    def _begin(self, count, **fields):
        usual = {"sender": "ambush", "topic": "orders", "tag": None, "fate": None}
        return (self._world.model.begin(headers={}, **usual | fields) for _ in range(count))
