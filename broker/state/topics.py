"""Topics, and the range of offsets that each of their queues holds."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from keelmq.broker.state.changes import Snapshot, TopicChanged
from keelmq.protocol.commands.topics import QueueKey as QueueKey
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.journal import Journal
from keelmq.protocol.packing import digest, pack
from keelmq.protocol.retention import DEFAULT_RETENTION
from keelmq.protocol.units import MIB

# These keep a snapshot's first record, which lists them all, under the size limit of a record.
MAX_TOPICS = 20_000
MAX_QUEUES = 200_000
MAX_TOPICS_BYTES = 11 * MIB

# A layout that was made up after damage has this version, so any other copy outranks it.
GUESSED = 0


def snapshot_bytes_of(layout: TopicLayout) -> int:
    """Return the most room that a topic can take in a snapshot, however far its offsets grow."""
    return len(pack(layout)) + 7 + 18 * layout.queues


@dataclass(slots=True)
class Topic:
    """A layout, with the first offset and the next offset of each of its queues.

    A queue starts before its `log_starts` if the archive has more of it, and after them if the
    topic's retention is the shorter.
    """

    layout: TopicLayout
    starts: list[int] = field(default_factory=list)
    log_starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)


class Topics:
    """Owns the topics. Their ids are unique, and so are their names, ignoring case."""

    def __init__(self) -> None:
        self.by_id: dict[int, Topic] = {}
        self.removed: list[Topic] = []  # They wait here for the store to drop their indexes.
        self.queue_count = 0
        self.snapshot_bytes = 0
        self.digest = 0  # It stands for all the layouts, whatever their order.
        self.catalog: str | None = None
        self.catalog_version = 0
        self.changes = Journal[tuple[int, str]]()  # A key is a topic's id and name.
        self._by_folded_name: dict[str, Topic] = {}
        self._names: list[str] = []  # sorted
        self._versions: list[tuple[int, int]] = []  # each topic's version and id, sorted

    def named(self, name: str) -> Topic | None:
        topic = self.named_ignoring_case(name)
        return topic if topic is not None and topic.layout.name == name else None

    def named_ignoring_case(self, name: str) -> Topic | None:
        return self._by_folded_name.get(name.lower())

    def layouts_by_name(self, after: str) -> Iterator[TopicLayout]:
        for index in range(bisect_right(self._names, after), len(self._names)):
            yield self._by_folded_name[self._names[index].lower()].layout

    def layouts_by_version(self, after: int) -> Iterator[TopicLayout]:
        for index in range(bisect_left(self._versions, (after + 1, 0)), len(self._versions)):
            _version, topic_id = self._versions[index]
            yield self.by_id[topic_id].layout

    def start_of(self, key: QueueKey) -> int | None:
        topic_id, queue = key
        topic = self.by_id.get(topic_id)
        return topic.starts[queue] if topic and queue < len(topic.starts) else None

    def apply(self, change: TopicChanged) -> None:
        self.catalog = change.catalog
        self.catalog_version = change.catalog_version
        if change.layout is None:
            self.remove(change.topic_id)
        else:
            self.put(change.layout)

    def restore(self, snapshot: Snapshot) -> None:
        self.catalog = snapshot.catalog
        self.catalog_version = snapshot.catalog_version
        for topic_id in self.by_id.keys() - {layout.topic_id for layout, _, _ in snapshot.topics}:
            self.remove(topic_id)
        for layout, starts, ends in snapshot.topics:
            topic = self.put(layout)
            topic.starts = starts.copy()
            topic.log_starts = starts
            topic.ends = ends

    def put(self, layout: TopicLayout) -> Topic:
        topic = self.by_id.get(layout.topic_id)
        if topic is None:
            if namesake := self.named_ignoring_case(layout.name):
                self.remove(namesake.layout.topic_id)
            topic = self.by_id[layout.topic_id] = Topic(layout)
        else:
            self._unlist(topic.layout)
            topic.layout = layout
        self._list(topic)
        added = [0] * (layout.queues - len(topic.ends))
        topic.starts += added
        topic.log_starts += added
        topic.ends += added
        self.queue_count += len(added)
        return topic

    def remove(self, topic_id: int) -> None:
        if topic := self.by_id.pop(topic_id, None):
            self._unlist(topic.layout)
            self.queue_count -= len(topic.ends)
            self.removed.append(topic)

    def adopt(self, topic_id: int, queue: int, broker_group: str) -> Topic:
        """Make room for messages whose topic record was lost to damage and repaired over."""
        known = self.by_id.get(topic_id)
        owners = [known.layout.broker_of(at) for at in range(len(known.ends))] if known else []
        owners += [broker_group] * (queue + 1 - len(owners))
        brokers = sorted(set(owners))
        return self.put(
            TopicLayout(
                name=known.layout.name if known else f"recovered-{topic_id:016x}",
                topic_id=topic_id,
                version=GUESSED,
                brokers=brokers,
                placement=list(map(brokers.index, owners)),
                retention_ms=known.layout.retention_ms if known else DEFAULT_RETENTION,
            )
        )

    def _list(self, topic: Topic) -> None:
        layout = topic.layout
        self._by_folded_name[layout.name.lower()] = topic
        insort(self._names, layout.name)
        insort(self._versions, (layout.version, layout.topic_id))
        self.snapshot_bytes += snapshot_bytes_of(layout)
        self.digest ^= digest(layout)
        self.changes.note((layout.topic_id, layout.name))

    def _unlist(self, layout: TopicLayout) -> None:
        del self._by_folded_name[layout.name.lower()]
        del self._names[bisect_left(self._names, layout.name)]
        del self._versions[bisect_left(self._versions, (layout.version, layout.topic_id))]
        self.snapshot_bytes -= snapshot_bytes_of(layout)
        self.digest ^= digest(layout)
        self.changes.note((layout.topic_id, layout.name))
