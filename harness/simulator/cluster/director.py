"""The course of a seed: start the cluster, work under faults, and then see that it drains."""

import asyncio
import math
from datetime import UTC, datetime

from keelmq.client import CorruptData, KeelError, UnknownGroup, UnknownTopic, UnsupportedVersion
from keelmq.protocol.limits import MAX_CHECKS
from simulator.cluster.archive_model import leftovers
from simulator.cluster.changes import Changes
from simulator.cluster.producers import PRODUCER_GROUP

_START_LIMIT_S = 20
_FAULTS_LIMIT_S = 120
_DRAIN_LIMIT_S = 60
_PENDING_LIMIT_S = 15
_COLLECT_LIMIT_S = 40
_EXPIRY_LIMIT_S = 8
_POLL_S = 0.2
_CLOCK_GRAIN_S = 0.01


class Director:
    """Owns the phases of one run. Each has a time limit, beyond which the cluster is stuck."""

    def __init__(self, world, faults):
        self._world = world
        self._plan = world.plan
        self._kernel = world.kernel
        self._model = world.model
        self._changes = Changes(world)
        self._faults = faults(world, self._changes)
        self._unstruck = list(world.plan.faults)
        self._awaited = ""
        self._limit = None

    async def run(self, _host):
        self._allow(_START_LIMIT_S, "the cluster's start")
        await self._start()
        self._allow(_FAULTS_LIMIT_S, "the operator's commands")
        ends_at = self._kernel.now + self._plan.duration_s
        await asyncio.gather(*(self._strike(ends_at) for _ in range(self._plan.faults_at_once)))
        self._allow(self._drain_limit_s(), "the last sends")
        await self._drain()
        self._model.check_order()
        for reader in self._world.readers:
            reader.check_order()
        if self._plan.has_archive:
            self._allow(2 * _COLLECT_LIMIT_S, "the operator's last commands")
            await self._check_archive()
        self._kernel.stopped = True

    def _drain_limit_s(self):
        """After each crash a consumer fetches anew, which on a narrow link may take 17 s."""
        is_slow = self._plan.narrow_link and "crash" in self._plan.fates
        return _DRAIN_LIMIT_S * (5 if is_slow else 1)

    def _allow(self, limit_s, awaited):
        def give_up():
            self._kernel.fail("stuck", f"{limit_s} s passed in waiting for {self._awaited}")

        self._world.note("waiting for %s", awaited)
        if self._limit is not None:
            self._limit.cancel()
        self._awaited = awaited
        self._limit = self._kernel.running.call_later(limit_s, give_up)

    async def _start(self):
        world = self._world
        for host in world.namesrvs:
            host.start()
        for group in world.broker_groups:
            for host in group.hosts:
                host.start()
        await asyncio.sleep(0.1)
        async with await world.connect() as mq:
            while await self._count_leaders(mq.admin) < len(world.broker_groups):
                await asyncio.sleep(0.1)
            for topic in self._plan.topics:
                await self._create(mq.admin, topic)
                await world.learn_homes(mq.admin, topic)
        world.topics_made_at = self._kernel.now
        for host in world.producers:
            host.start()
        for host, reader in world.consumers.items():
            self._kernel.running.call_later(reader.plan.joins_after_s, host.start)

    async def _create(self, admin, topic):
        """A retention is refused until the NameServers know that each broker group can keep it."""
        while True:
            try:
                return await self._changes.create(admin, topic)
            except UnsupportedVersion:
                await asyncio.sleep(0.1)

    async def _count_leaders(self, admin):
        try:
            return sum(broker.leader for broker in await admin.brokers())
        except KeelError:
            return 0

    async def _strike(self, ends_at):
        random = self._kernel.random
        await asyncio.sleep(random.uniform(0.1, 1))
        while self._unstruck or self._kernel.now < ends_at:
            name = self._unstruck.pop(0) if self._unstruck else random.choice(self._plan.faults)
            if random.random() < 0.5:
                await self._world.next_acknowledgement()
            fault = getattr(self._faults, name, None) or getattr(self._changes, name)
            # What a member remembers may hide what a broker has lost or wrongly stored.
            kills_consumers = "kill_consumer" in self._plan.faults and "consumer" not in name
            if kills_consumers and random.random() < 0.25:
                await self._faults.without_consumers(fault)
            else:
                await fault()
                if kills_consumers and random.random() < 0.5:
                    await asyncio.sleep(random.uniform(0, 0.2))
                    await self._faults.kill_consumer()
            await asyncio.sleep(random.uniform(0.05, 0.7))

    async def _drain(self):
        world = self._world
        world.sending = False
        while not all(host.process in world.done_sending for host in world.producers):
            await asyncio.sleep(0.05)
        if world.excuses.losses:
            self._awaited = "the changes to topics that may be lost to be made again"
            await self._changes.repeat_lost_changes()
        # A cancel that did not work shows only once its message is due.
        if due_at := [sent.due_at for sent in self._model.messages if sent.cancelled]:
            await asyncio.sleep(max(due_at) + _POLL_S - self._kernel.now)
        if self._plan.has_archive:
            await self._leave_all_to_the_archive()
        async with await world.connect() as mq:
            last = await self._send_to_every_queue(mq)
            auditor = mq.consumer(world.topics)
            auditing = asyncio.create_task(self._audit(auditor))
            await self._await_messages(mq.admin, last)
            if "jump_clock" in self._plan.faults and not self._plan.has_timers:
                await self._search_by_time(mq.admin)
            for reader in world.readers:
                await self._await_reader(mq.admin, reader)
            auditor.stop()
            await auditing

    async def _leave_all_to_the_archive(self):
        """Let the log drop what it has, and the collector do any harm, before the final reading."""
        world = self._world
        if world.excuses.losses or "copied_broker" in self._plan.faults:
            world.archive.remove_users()
        await asyncio.sleep(self._kernel.random.choice([0, 3, 3, 7]))
        if world.excuses.misreads:
            await asyncio.sleep(3)  # The final reading takes no error, not even a remembered one.
        if self._kernel.random.random() < 0.7:
            await self._faults.forget_caches()

    async def _check_archive(self):
        """In the end it holds only what the queues need, and they have nothing that is overdue."""
        world = self._world
        for host in (*world.producers, *world.consumers):
            host.kill()
        await asyncio.sleep(max((it.when() for it in world.archive.late), default=0) - self._now)
        deadline = self._now + _COLLECT_LIMIT_S
        async with await world.connect() as mq:
            while finding := await self._first_leftover(mq.admin):
                if self._now > deadline:
                    self._kernel.fail(*finding)
                await asyncio.sleep(1)

    @property
    def _now(self):
        return self._kernel.now

    async def _first_leftover(self, admin):
        starts = {}
        starts_by_name = {}
        for layout in await admin._topics.layouts():  # noqa: SLF001  Only a layout has the id.
            for it in (await admin.describe_topic(layout.name)).queues:
                starts[layout.topic_id, it.queue] = it.start_offset
                starts_by_name[layout.name, it.queue] = it.start_offset
        for text in leftovers(self._world.archive.objects(), starts):
            return "orphan", text
        for sent in self._model.messages:
            kept_s = self._world.excuses.retention_of(sent.topic)
            is_overdue = self._now > sent.placed_at + kept_s + _EXPIRY_LIMIT_S
            is_kept = is_overdue and sent.offset >= starts_by_name.get(
                (sent.topic, sent.queue), math.inf
            )
            if is_kept and not self._model.may_have_moved(sent):
                return "kept", f"{sent} outlasts its retention of {kept_s} s"
        return None

    async def _send_to_every_queue(self, mq):
        world = self._world
        self._awaited = "a send to every queue"
        producer = mq.producer(timeout=2 * _DRAIN_LIMIT_S)

        async def send(topic, queue):
            fields = {"key": None, "tag": "red", "headers": {}, "fate": None}
            sent = self._model.begin(sender="director", topic=topic, **fields)
            receipt = await producer.send(topic, sent.body, tag=sent.tag, queue=queue)
            self._model.acknowledged(sent, receipt)
            return sent

        queues = [(topic, n) for topic in world.topics for n in world.excuses.homes[topic]]
        return await asyncio.gather(*(send(*queue) for queue in queues))

    async def _audit(self, auditor):
        try:
            async with auditor:
                async for message in auditor:
                    self._model.audit(message)
        except CorruptData as error:
            self._kernel.fail("lost", f"the final reading was told {error!r}")

    async def _await_messages(self, admin, last):
        """Once the last sends have been read, only delayed and undecided messages may yet come."""
        model = self._model
        self._awaited = "the last sends to be read"
        may_have_expired = self._world.excuses.may_have_expired  # No fault is left to lose them.
        while not all(sent in model.audited or may_have_expired(sent) for sent in last):
            await asyncio.sleep(0.05)
        ends = {(sent.topic, sent.queue): sent.offset for sent in last}
        deadline = self._kernel.now + _PENDING_LIMIT_S
        while missing := model.missing():
            for sent in missing:
                is_placed = sent.offset is not None and not model.may_have_moved(sent)
                if sent.is_plain or (is_placed and sent.offset < ends[sent.topic, sent.queue]):
                    self._kernel.fail("lost", f"{sent} is gone from its queue")
            if self._kernel.now > deadline:
                self._kernel.fail("lost", f"{missing[0]} never came into its queue")
            await asyncio.sleep(_POLL_S)
            if any(sent.is_transaction for sent in model.missing()):
                await self._check_given_up(admin)

    async def _search_by_time(self, admin):
        """A search for the true time at which a message was sent must not pass over it."""
        excuses = self._world.excuses
        messages = list(self._model.audited)
        for sent in self._kernel.random.sample(messages, min(6, len(messages))):
            # A broker cannot see that its clock is behind for the whole of a leadership.
            if excuses.was_disturbed(excuses.homes[sent.topic][sent.queue], 0):
                continue
            age_s = self._kernel.now - sent.begun_at + _CLOCK_GRAIN_S
            since = datetime.fromtimestamp(self._kernel.running.wall_time() - age_s, UTC)
            found = await admin.browse_messages(sent.topic, sent.queue, since, limit=1)
            if not (found and found[0].offset <= sent.offset) and not self._model.is_excused(sent):
                self._kernel.fail("hidden", f"a search by time passed over {sent}")

    async def _check_given_up(self, admin):
        for letter in await self._dead_letters(admin, PRODUCER_GROUP):
            sent = self._model.sent_as(letter.body)
            if sent.checks < MAX_CHECKS:
                self._kernel.fail("miscounted", f"{sent} was given up after {sent.checks} checks")
            sent.outcome = None

    async def _await_reader(self, admin, reader):
        name = reader.plan.name
        while True:
            outstanding = reader.outstanding()
            is_idle = reader.plan.style == "alone" or await self._is_idle(admin, name)
            if is_idle and reader.plan.style != "alone":
                for letter in await self._dead_letters(admin, name):
                    reader.dead_lettered(letter)
                for sent in set(outstanding).intersection(reader.outstanding()):
                    text = f"{name} ({reader.plan.style}) has no lag, but never finished {sent}"
                    self._kernel.fail("skipped", text)
            if is_idle and not reader.outstanding():
                return
            self._awaited = f"{name} ({reader.plan.style}) to commit all"
            if outstanding:
                self._awaited = f"{name} ({reader.plan.style}) to finish {outstanding[0]}"
            await asyncio.sleep(_POLL_S)

    async def _is_idle(self, admin, name):
        """Whether the group has committed every queue to its end, and has nothing parked."""
        try:
            queues = (await admin.describe_group(name)).queues
        except KeelError as error:
            self._world.expect(error, also={UnknownGroup.code})
            return False
        self._world.note("%s", [(it.committed_offset, it.end_offset, it.parked) for it in queues])
        homes = self._world.excuses.homes
        has_all = len(queues) == sum(len(homes[topic]) for topic in self._world.topics)
        return has_all and not any(it.lag or it.parked for it in queues)

    async def _dead_letters(self, admin, name):
        try:
            return (await admin.list_dead_letters(name, include_resent=True, limit=1000)).letters
        except (UnknownTopic, UnknownGroup):
            return []
