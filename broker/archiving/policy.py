"""How long each topic is kept. It does no I/O."""

import math

from keelmq.broker.state.archive import FROM_LEVEL
from keelmq.broker.store.store import Store
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.dead_letters import is_dead_letter_topic
from keelmq.protocol.retention import FOREVER

DEAD_LETTER_RETENTION_MS = 30 * 86_400_000


class Policy:
    """A retention is in ms, and may be infinite. None means that a topic follows the log."""

    def __init__(self, store: Store, topic_retention_ms: int | None) -> None:
        """Without `topic_retention_ms`, that which the log has noted holds."""
        self._store = store
        self._topic_retention_ms = topic_retention_ms
        self._retained: dict[int, float] = {}
        self._retained_for: object = None

    @property
    def may_write(self) -> bool:
        return self._store.state.feature_level.level >= FROM_LEVEL

    @property
    def has_archive(self) -> bool:
        """A broker that has lost its flag must not take the archive for gone."""
        store = self._store
        return self.may_write and (
            store.archive.backend is not None or store.state.archive.has_objects
        )

    @property
    def default_ms(self) -> int:
        if self._topic_retention_ms is None:
            return self._store.state.archive.settings.topic_retention_ms
        return self._topic_retention_ms

    def retention_of(self, layout: TopicLayout) -> float | None:
        retention_ms = layout.retention_ms or self.default_ms
        kept_ms = math.inf if retention_ms == FOREVER else retention_ms or None
        if is_dead_letter_topic(layout.name) and not layout.retention_ms and self.has_archive:
            return max(DEAD_LETTER_RETENTION_MS, kept_ms or self._store.options.retention_ms)
        return kept_ms

    def retained(self) -> dict[int, float]:
        """Return the retention of each topic that does not follow the log, by id."""
        topics = self._store.state.topics
        inputs = topics, topics.changes.revision, self.default_ms, self.has_archive
        if inputs != self._retained_for:
            self._retained_for = inputs
            kept = ((key, self.retention_of(it.layout)) for key, it in topics.by_id.items())
            self._retained = {topic_id: ms for topic_id, ms in kept if ms is not None}
        return self._retained

    def outliving(self, age_ms: int | None) -> list[int]:
        """List the topics whose messages of this age must be archived before the log drops them.

        Without an archive, the log's size limit wins over a retention that the log could keep.
        """
        shortest_ms = age_ms or 0
        if not self.has_archive:
            shortest_ms = max(shortest_ms, self._store.options.retention_ms)
        return [topic_id for topic_id, ms in self.retained().items() if ms > shortest_ms]
