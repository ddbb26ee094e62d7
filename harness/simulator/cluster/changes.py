"""What an operator changes while the cluster runs. Each tells the model what it was told."""

import asyncio
import math

from simulator.cluster.plan import BrokerGroupPlan

_MAX_QUEUES = 6


class Changes:
    """Makes one change to the topics at a time, and repeats it until it is acknowledged."""

    def __init__(self, world):
        self._world = world
        self._kernel = world.kernel
        self._random = world.kernel.random
        self._queues = dict(world.plan.topics)
        self._retained = {}  # the latest retention of each topic whose first has been changed
        self._changing_topics = asyncio.Lock()
        self._changing_groups = asyncio.Lock()

    async def drain(self):
        name = self._random.choice(self._world.broker_groups).name
        async with self._changing_topics:
            self._world.note("draining %s", name)
            async with self._world.admin() as admin:
                await admin.drain(name)
            await asyncio.sleep(self._random.uniform(0.3, 1.5))
            await self._undrain(name)

    async def _undrain(self, name):
        await self._until_done(lambda admin: admin.drain(name, undo=True))

    async def grow_topic(self):
        async with self._changing_topics:
            if self._queues["orders"] < _MAX_QUEUES:
                self._queues["orders"] += self._random.choice([1, 2])
                queues = self._queues["orders"]
                self._world.note("growing the topic to %d queues", queues)
                await self._change(
                    "orders", lambda admin: admin.update_topic("orders", queues=queues)
                )

    async def delete_topic(self):
        world = self._world
        async with self._changing_topics:
            if "audit" in world.topics:
                world.note("deleting a topic for good")
                world.topics.remove("audit")
                world.excuses.risk(-math.inf, topic="audit")
                await self._until_done(_delete)

    async def recreate_topic(self):
        world = self._world
        async with self._changing_topics:
            if "audit" not in world.topics:
                return
            world.note("deleting a topic")
            loss = world.excuses.risk(-math.inf, topic="audit")
            world.topics_made_at = math.inf
            await self._until_done(_delete)
            await asyncio.sleep(self._random.uniform(0, 2))
            world.note("making the topic again")
            await self._change("audit", lambda admin: self.create(admin, "audit"))
            await self._until_all_know()
            world.excuses.end(loss)

    async def start_broker_group(self):
        """Deployment scripts create their topics again each time, which must do no harm."""
        world = self._world
        if any(group.name == "broker-a" for group in world.broker_groups):
            return
        world.note("adding a broker group")
        group = world.add_broker_group(BrokerGroupPlan("broker-a", "none", 1, "sync"))
        group.hosts[0].start()
        await asyncio.sleep(0.3)
        async with self._changing_topics, world.admin() as admin:
            await self.create(admin, "orders")
        await self.grow_topic()

    async def create(self, admin, topic):
        plan = self._world.plan
        is_pinned = plan.last_topic_on_last_group and topic == list(plan.topics)[-1]
        brokers = [plan.broker_groups[-1].name] if is_pinned else None
        # A script that runs again must not undo a change of retention.
        retention = None if topic in self._retained else plan.retentions_s.get(topic)
        await admin.create_topic(topic, self._queues[topic], brokers, retention=retention)

    async def change_retention(self):
        world = self._world
        async with self._changing_topics:
            await self._retain(self._random.choice(world.plan.later_retentions_s))

    async def _retain(self, kept_s):
        world = self._world
        world.note("setting the retention to %s", kept_s)
        self._retained["orders"] = kept_s
        earlier = world.excuses.retain("orders", kept_s)
        retention = kept_s or "default"
        await self._change(
            "orders", lambda admin: admin.update_topic("orders", retention=retention)
        )
        await self._until_all_know()
        for span in earlier:
            world.excuses.end(span)

    async def _until_all_know(self):
        """A broker group that is out of touch keeps the old topic until it reaches the catalog."""
        world = self._world
        while any(
            world.excuses.was_disturbed(group.name, self._kernel.now - 1)
            for group in world.broker_groups
        ):
            await asyncio.sleep(0.2)

    async def repeat_lost_changes(self):
        """The catalog's lost tail may have had some. Repeating one that stands does no harm."""
        if "drain" in self._world.plan.faults:
            for group in self._world.broker_groups:
                await self._undrain(group.name)
        queues = self._queues["orders"]
        await self._change("orders", lambda admin: admin.update_topic("orders", queues=queues))
        if self._retained:
            await self._retain(self._retained["orders"])
        if "audit" in self._world.topics:
            await self._change("audit", lambda admin: self.create(admin, "audit"))
        else:
            await self._until_done(_delete)

    async def reset_group(self):
        reader = self._random.choice(self._world.readers)
        if reader.plan.style == "alone":
            return
        model = self._world.model
        to = self._random.choice(["earliest", "earliest", "latest"])
        async with self._changing_groups:
            self._world.note("resetting %s to %s", reader.plan.name, to)
            move = reader.begin_move()
            began_at = move.since
            async with self._world.admin() as admin:
                changes = await admin.reset_group(reader.plan.name, to)
                move.until = self._kernel.now
                self._world.note("the reset is done: %s", changes)
                if to == "earliest":
                    moved = {(change.topic, change.queue) for change in changes}
                    again = [it for it in model.messages if it.placed_at < began_at]
                    again = [it for it in again if (it.topic, it.queue) in moved]
                    reader.was_reset(again, began_at, self._kernel.now)
            if to == "latest":
                reader.waive(model.messages)

    async def resend_dead_letters(self):
        reader = self._random.choice(self._world.readers)
        name = reader.plan.name
        async with self._changing_groups, self._world.admin() as admin:
            letters = (await admin.list_dead_letters(name)).letters
            for letter in self._random.sample(letters, min(4, len(letters))):
                sent = reader.dead_lettered(letter)
                self._world.note("resending %s to %s", sent, name)
                move = reader.begin_move(sent)
                if (await admin.resend_dead_letters(name, [letter.id])).resent:
                    move.until = self._kernel.now
                    reader.owe_again([sent], move.since, move.until)

    async def _change(self, topic, command):
        world = self._world
        world.topics_made_at = math.inf
        await self._until_done(command)
        await self._until_done(lambda admin: world.learn_homes(admin, topic))
        world.topics_made_at = self._kernel.now

    async def _until_done(self, command):
        while True:
            async with self._world.admin() as admin:
                await command(admin)
                return
            await asyncio.sleep(0.2)


async def _delete(admin):
    if any(topic.name == "audit" for topic in await admin.list_topics()):
        await admin.delete_topic("audit")
