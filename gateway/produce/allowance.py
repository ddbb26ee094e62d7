"""A bound on the bytes that wait for brokers."""

from keelmq.client._aio import Notifier


class Allowance:
    """Owns a count of bytes. One batch may take it beyond the limit, and the next then waits."""

    def __init__(self, limit_bytes: int) -> None:
        self.used_bytes = 0
        self._limit_bytes = limit_bytes
        self._freed = Notifier()

    async def wait_for_room(self) -> None:
        while self.used_bytes >= self._limit_bytes:
            await self._freed.wait()

    def take(self, size_bytes: int) -> None:
        self.used_bytes += size_bytes

    def give_back(self, size_bytes: int) -> None:
        self.used_bytes -= size_bytes
        self._freed.notify()
