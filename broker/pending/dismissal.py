"""Dismissing dead letters. They stay in their topic, but no longer wait for anybody."""

from collections.abc import Iterator
from itertools import islice

from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.replication.replica import Replica
from keelmq.protocol.commands.waiting import Dismiss
from keelmq.protocol.dead_letters import dead_letter_topic
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.ranges import Ranges
from keelmq.protocol.rpc.connection import Call

_FROM_LEVEL = 2
_STEPS_PER_REQUEST = 500


def _gaps(closed: Ranges, wanted: Ranges) -> Iterator[range]:
    for first, end in wanted:
        while gap := closed.first_gap(first, end):
            yield gap
            first = gap.stop


class DismissHandler:
    def __init__(self, replica: Replica, topics: TopicLookup, writes: Writes) -> None:
        self._replica = replica
        self._topics = topics
        self._writes = writes

    def dismiss(self, call: Call, request: Dismiss) -> None:
        self._replica.check_feature_level(_FROM_LEVEL, "dismissing dead letters")
        key = request.topic_id, request.queue
        topic = self._topics.with_queue(*key)
        if topic.layout.name != dead_letter_topic(request.group):
            raise InvalidArgument(f"{topic.layout.name!r} is not the group's dead-letter topic")
        wanted = Ranges()
        for first, end in request.spans:
            wanted.add(max(first, topic.starts[request.queue]), min(end, topic.ends[request.queue]))
        gaps = _gaps(self._replica.store.state.pending.resent.of(key), wanted)
        page = list(islice(gaps, _STEPS_PER_REQUEST))
        reply = Dismiss.Reply(count=sum(map(len, page)), more=next(gaps, None) is not None)
        self._replica.writer().append_steps([("dismiss", *key, it.start, it.stop) for it in page])
        self._writes.reply_when_committed(call, reply)
