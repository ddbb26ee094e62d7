"""Looking up topics, and the queues of them that this broker group stores."""

from keelmq.broker.state.topics import Topic
from keelmq.broker.store.store import Store
from keelmq.protocol.commands.topics import QueueKey, TopicLayout
from keelmq.protocol.errors import UnknownTopic


class TopicLookup:
    """It reads the store's state afresh at each call, because a replay replaces that state."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._broker_group = store.options.broker_group

    def with_id(self, topic_id: int) -> Topic:
        topic = self._store.state.topics.by_id.get(topic_id)
        if topic is None:
            raise UnknownTopic(f"no topic has the id {topic_id}: it may have been deleted")
        return topic

    def with_queue(self, topic_id: int, queue: int) -> Topic:
        """Return the topic, or raise `UnknownTopic` unless this broker group stores that queue."""
        topic = self._store.state.topics.by_id.get(topic_id) or self.with_id(topic_id)
        if queue >= len(topic.ends) or topic.layout.broker_of(queue) != self._broker_group:
            raise UnknownTopic(
                f"topic {topic.layout.name!r} has no queue {queue} on {self._broker_group!r}"
            )
        return topic

    def local_queues(self, layout: TopicLayout) -> list[int]:
        queues = range(layout.queues)
        return [queue for queue in queues if layout.broker_of(queue) == self._broker_group]

    def first_local_queue(self, name: str) -> QueueKey | None:
        topic = self._store.state.topics.named(name)
        if topic is None or not (queues := self.local_queues(topic.layout)):
            return None
        return topic.layout.topic_id, queues[0]

    # The authorizer calls these two, for requests that give no topic's name.

    def topic_name(self, topic_id: int) -> str | None:
        return self._store.state.topic_name(topic_id)

    def topics_of_group(self, group: str) -> set[int]:
        return self._store.state.topics_of_group(group)
