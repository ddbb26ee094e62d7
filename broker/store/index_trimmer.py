"""Freeing the index entries of the messages that retention has deleted."""

import contextlib
from functools import partial
from typing import NamedTuple

from keelmq.broker.state.topics import Topic
from keelmq.broker.store.consumequeue import ENTRIES_PER_FILE, QueueName, hole_bytes
from keelmq.broker.store.disk import is_disk_full, numbers_in
from keelmq.broker.store.store import Store

_QUEUES_PER_SLICE = 256


class _Trim(NamedTuple):
    topic: Topic
    name: QueueName
    start: int


class IndexTrimmer:
    """Owns the pass over all queues that follows each move of the log's start, and each restart.

    It goes in slices, and frees on a thread. It acts only on starts that nothing can undo.
    """

    def __init__(self, store: Store) -> None:
        self.busy = False  # whether a slice is on the thread
        self._store = store
        self._log_start = 0  # as it was when the last pass began
        self._topic_ids: list[int] = []  # The pass has these left, and is at the last.
        self._next_queue = 0

    def advance(self) -> None:
        """Go on with the pass, or begin one if it is needed."""
        store = self._store
        state = store.state
        if self.busy or store.replaying or state.log_start_set_by > store.stable_position:
            return
        if not self._topic_ids and self._log_start != state.log_start:
            self._log_start = state.log_start
            self._topic_ids = list(state.topics.by_id)
        if self._topic_ids:
            self.busy = True
            work = partial(self._free, self._next_slice())
            store.scheduler.off_loop("housekeeping", work, self._on_freed)

    def _next_slice(self) -> list[_Trim]:
        trims = []
        for _ in range(_QUEUES_PER_SLICE):
            if not self._topic_ids:
                break
            topic = self._store.state.topics.by_id.get(self._topic_ids[-1])
            if topic is None or self._next_queue >= len(topic.starts):
                self._topic_ids.pop()
                self._next_queue = 0
                continue
            name = QueueName(topic.layout.name, self._next_queue)
            start = topic.log_starts[name.queue]
            self._next_queue += 1
            if self._store.indexes.move_start(name, start):
                trims.append(_Trim(topic, name, start))
        return trims

    def _free(self, trims: list[_Trim]) -> None:
        """This runs on a thread, while the loop may give a deleted topic's name to a new one."""
        disk = self._store.disk
        for topic, name, start in trims:
            for first in numbers_in(disk, name.folder):
                if first + ENTRIES_PER_FILE <= start and self._exists(topic):
                    disk.remove(name.path_of(first))
            with contextlib.suppress(FileNotFoundError):
                file = disk.open(name.path_of(start))
                if hole_bytes(start) and self._exists(topic):  # If so, the open file is its own.
                    file.punch_hole(hole_bytes(start))

    def _exists(self, topic: Topic) -> bool:
        return self._store.state.topics.by_id.get(topic.layout.topic_id) is topic

    def _on_freed(self, error: Exception | None) -> None:
        self.busy = False
        if error is not None and not is_disk_full(error):
            raise error
        self.advance()
