"""The list of objects, as a replay finds it."""

from random import Random

import pytest

from keelmq.broker.state import archive as archive_module
from keelmq.broker.state.archive import Archive
from keelmq.broker.state.changes import AddedObject, ArchiveChanged, ArchivedObject, QueueStart
from keelmq.broker.state.topics import Topics
from keelmq.protocol.commands.topics import TopicLayout

QUEUES = 3


def new_archive(log_starts):
    topics = Topics()
    layout = TopicLayout(name="t", topic_id=1, version=1, brokers=["a"], placement=[0] * QUEUES)
    topic = topics.put(layout)
    topic.starts[:] = topic.log_starts[:] = log_starts
    return Archive(topics), topic


class History:
    """Draws what a leader might write, and keeps in plain lists what should come of it."""

    def __init__(self, random):
        self.random = random
        self.objects = [[] for _ in range(QUEUES)]
        self.starts = [0] * QUEUES
        self.log_starts = [0] * QUEUES

    def draw(self):
        random = self.random
        queue = random.randrange(QUEUES)
        objects = self.objects[queue]
        end = objects[-1].end if objects else self.starts[queue]
        kind = random.choice(["add", "add", "add", "merge", "expire", "log"])
        if kind == "log":
            self.log_starts[queue] = end
            return list(self.log_starts)
        if kind == "expire":
            start = self.starts[queue] = random.randint(self.starts[queue], end + 3)
            objects[:] = [it for it in objects if it.end > start]
            return ArchiveChanged(starts=[QueueStart(1, queue, start)])
        first = objects.pop().first if kind == "merge" and objects else end
        size = random.randint(1, 99)
        objects.append(ArchivedObject(random.getrandbits(60), first, end + 5, size, 0, 1, 1, 1))
        return ArchiveChanged(added=[AddedObject(1, queue, self.starts[queue], objects[-1])])


def apply(change, archive, topic):
    if isinstance(change, list):
        topic.starts[:] = topic.log_starts[:] = change
        archive.log_starts_moved()
    else:
        archive.apply(change)


@pytest.mark.parametrize("seed", range(40))
def test_a_snapshot_whose_parts_lie_between_changes_gives_the_same_objects(seed, monkeypatch):
    monkeypatch.setattr(archive_module, "_OBJECTS_PER_PART", 2)
    history = History(Random(seed))
    leader = new_archive(history.log_starts)
    for _ in range(40):
        apply(history.draw(), *leader)
    replayed = new_archive(history.log_starts)
    for rows in leader[0].parts(0):
        replayed[0].restore(rows)
        for _ in range(history.random.randrange(4)):
            change = history.draw()
            apply(change, *leader)
            apply(change, *replayed)

    every = [it for objects in history.objects for it in objects]
    for archive, topic in leader, replayed:
        assert [list(archive.get((1, queue)) or ()) for queue in range(QUEUES)] == history.objects
        assert topic.starts == history.starts
        assert archive.totals() == (len(every), sum(it.size for it in every))
        archive.forget_topic(1)
        assert (archive.totals(), archive.has_objects) == ((0, 0), False)
