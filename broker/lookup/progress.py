"""`get_progress`: what each consumer group has done with some messages of a queue."""

import heapq

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.writes import Writes
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.retry_queries import next_attempt
from keelmq.broker.store.reader import QueueReader
from keelmq.daemon.server import rights_of
from keelmq.protocol.commands.lookup import GetProgress, GroupProgress
from keelmq.protocol.dead_letters import dead_letter_topic
from keelmq.protocol.rpc.connection import Call

_GROUPS_PER_PAGE = 500
_OFFSETS_PER_PAGE = 15_000


class ProgressHandler:
    def __init__(self, replica: Replica, reads: Reads, writes: Writes) -> None:
        self._store = replica.store
        self._reads = reads
        self._writes = writes

    async def progress(self, call: Call, request: GetProgress) -> None:
        key = request.topic_id, request.queue
        rights = rights_of(call)
        page_size = min(_GROUPS_PER_PAGE, _OFFSETS_PER_PAGE // max(1, len(request.offsets)))

        def look_up(reader: QueueReader) -> GetProgress.Reply:
            state = self._store.state
            readers = {
                group: stored
                for group in state.offsets.groups_in(request.topic_id)
                if group > request.after
                and (stored := state.stored_offset(group, key))
                and rights.sees_group(group)
            }
            page = []
            finished = {}
            attempts = {}
            for group in heapq.nsmallest(page_size, readers):
                stored = readers[group]
                committed = self._reads.surviving_offset(reader, stored.offset, stored.epoch)
                parked = []
                if retries := state.retries_of(group, key):
                    parked = [offset for offset in request.offsets if offset in retries.messages]
                    attempts[group] = [next_attempt(state, retries.messages[it]) for it in parked]
                page.append(GroupProgress(group, committed, parked))
                if progress := state.shares.get(group, key):
                    finished[group] = [each for each in request.offsets if each in progress.done]
            more = len(page) < len(readers)
            return GetProgress.Reply.model_construct(
                groups=page,
                more=more,
                finished=finished,
                attempts=attempts,
                with_dead_letters=[it.group for it in page if self._has_dead_letters(it.group)],
            )

        self._writes.reply_when_readable(call, await self._reads.search(*key, look_up))

    def _has_dead_letters(self, group: str) -> bool:
        topic = self._store.state.topics.named(dead_letter_topic(group))
        return topic is not None and topic.starts != topic.ends
