"""The cursors of a pull or of a fetch session, and which of them are worth looking at."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable

from keelmq.broker.store.archive.cache import ArchiveMiss
from keelmq.broker.store.watermark import HighWatermark
from keelmq.protocol.commands.messages import Cursor


class HeldCursor:
    """A cursor, with the number by which replies refer to it."""

    __slots__ = ("_on_growth", "cursor", "grant", "had_topic", "number")

    def __init__(
        self,
        number: int,
        cursor: Cursor,
        grant: int,
        had_topic: bool,
        on_growth: Callable[["HeldCursor"], None],
    ) -> None:
        self.number = number
        self.cursor = cursor
        self.grant = grant
        self.had_topic = had_topic  # whether its topic existed when it was named
        self._on_growth = on_growth

    def queue_grew(self) -> None:
        self._on_growth(self)


class CursorSet:
    """Owns cursors that have yet to be reported. It never moves one.

    A cursor is *due* when it is added. If it has nothing to report it *sleeps*, and is due again
    when its queue grows. So a pull looks only at the queues that may have something, and at those
    in the order in which they came due. One that needs the archive is due again after the load.
    """

    def __init__(self, watermark: HighWatermark, first_number: int = 0) -> None:
        self.next_number = first_number
        self.on_due: Callable[[], object] = lambda: None
        self._watermark = watermark
        self._held: dict[int, HeldCursor] = {}
        self._due: OrderedDict[int, HeldCursor] = OrderedDict()
        self._loading: set[int] = set()
        self._circumstances: object = None

    def __len__(self) -> int:
        return len(self._held)

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    @property
    def awaits_archive(self) -> bool:
        return bool(self._loading)

    def add(self, cursors: Iterable[Cursor], grants: Iterable[int], topics: Container[int]) -> None:
        wake = self._wake
        number = self.next_number
        for cursor, grant in zip(cursors, grants, strict=False):
            held = HeldCursor(number, cursor, grant, cursor.topic_id in topics, wake)
            self._held[number] = self._due[number] = held
            number += 1
        self.next_number = number

    def remove(self, number: int) -> None:
        if held := self._held.pop(number, None):
            self._due.pop(number, None)
            self._loading.discard(number)
            self._watermark.unwatch([held.cursor[:2]], held.queue_grew)

    def clear(self) -> None:
        for held in self._held.values():
            self._watermark.unwatch([held.cursor[:2]], held.queue_grew)
        self._held.clear()
        self._due.clear()
        self._loading.clear()

    def take_due(self) -> HeldCursor:
        """The caller must then remove the cursor, put it back, or let it sleep."""
        _number, held = self._due.popitem(last=False)
        self._loading.discard(held.number)
        return held

    def put_back(self, held: HeldCursor) -> None:
        """Have the cursor come first again."""
        self._due[held.number] = held
        self._due.move_to_end(held.number, last=False)

    def sleep(self, held: HeldCursor) -> None:
        self._watermark.watch([held.cursor[:2]], held.queue_grew)

    def await_archive(self, held: HeldCursor, miss: ArchiveMiss) -> None:
        self._loading.add(held.number)
        miss.when_loaded(held.queue_grew)

    def note_circumstances(self, circumstances: object) -> None:
        """Make every cursor due if what it was judged by, beside its queue, has changed."""
        if self._circumstances not in (None, circumstances):
            self._due.update(self._held)
        self._circumstances = circumstances

    def _wake(self, held: HeldCursor) -> None:
        if held.number in self._held:  # A load may end after its cursor has gone.
            self._due[held.number] = held
            self.on_due()
