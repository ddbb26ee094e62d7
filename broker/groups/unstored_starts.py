"""Getting the start of a group that began at a stand-in into the log, even if its members go."""

import asyncio
import contextlib
import logging
from functools import partial

from pydantic import ValidationError

from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.scheduler import run_off_loop
from keelmq.broker.credentials import Dialer
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.offsets import MAX_OFFSETS, StoredOffset
from keelmq.broker.store.disk import Disk
from keelmq.protocol.commands.groups import Start, StoreStarts
from keelmq.protocol.commands.link import Identity
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import Busy, KeelError
from keelmq.protocol.limits import MAX_GROUP_QUEUES
from keelmq.protocol.rpc.retry import Retrier

log = logging.getLogger("keelmq.groups")

_PATH = "unstored-starts"
_CALL_TIMEOUT_S = 10.0


class UnstoredStarts:
    """Owns the start offsets that a stand-in chose, until a leader has stored them.

    They outlast every change of role, and a file takes them through a restart. If another broker
    leads, a task sends them there. "latest" would mean a later message at each join, so without
    them the group would skip those between.
    """

    def __init__(self, config: BrokerConfig, replica: Replica, dialer: Dialer) -> None:
        self.groups: dict[str, dict[QueueKey, StoredOffset]] = {}
        self._config = config
        self._replica = replica
        self._dialer = dialer
        self._count = 0
        self._task: asyncio.Task[None] | None = None
        self._store = replica.store
        self._has_file = self._store.disk.size_of(_PATH) is not None
        if self._has_file:
            for saved in _read(self._store.disk):
                self.remember(saved.group, starts_in(saved))

    def remember(self, group: str, starts: dict[QueueKey, StoredOffset]) -> None:
        """A queue keeps the first start that it was given."""
        known = self.groups.get(group, {})
        added = len(starts.keys() - known.keys())
        if self._count + added > MAX_OFFSETS:
            raise Busy(f"a broker that can take no writes keeps at most {MAX_OFFSETS} offsets")
        self.groups[group] = starts | known
        self._count += added

    async def save(self, group: str, starts: dict[QueueKey, StoredOffset]) -> None:
        """Add remembered starts to the file. No member may hear of them before that."""
        self._has_file = True
        write = partial(_append, self._store.disk, _requests(group, starts))
        if error := await run_off_loop(self._store.scheduler, "persist", write):
            raise Busy(f"the broker cannot store where group {group!r} starts: {error}")

    def forget(self, group: str, starts: dict[QueueKey, StoredOffset]) -> None:
        """A leader has committed these. If the group has got more since, they are all kept."""
        if self.groups.get(group) is not starts:
            return
        self._count -= len(self.groups.pop(group))
        if self._has_file and not self.groups:
            self._has_file = False
            # If this fails, the next start hands them over again.
            remove = partial(self._store.disk.remove, _PATH)
            self._store.scheduler.off_loop("persist", remove, lambda error: None)

    def send_if_following(self) -> None:
        if self._leader_to_tell() is not None and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._keep_sending())

    async def stop(self) -> None:
        self.groups.clear()
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _leader_to_tell(self) -> int | None:
        leader_id = self._replica.leader_id
        return leader_id if self.groups and leader_id in self._replica.node.peers else None

    async def _keep_sending(self) -> None:
        retrier = Retrier(log, "cannot tell the leader where new groups start, for now")
        while (leader_id := self._leader_to_tell()) is not None:
            try:
                await self._send(leader_id)
            except KeelError as error:
                await retrier.failed(error)

    async def _send(self, leader_id: int) -> None:
        config = self._config
        address = self._replica.node.configuration.members[leader_id].address
        expected = Identity(
            role="broker", cluster=config.cluster, name=config.broker_group, broker_id=leader_id
        )
        with contextlib.closing(await self._dialer.dial(address, expected)) as connection:
            for group, starts in list(self.groups.items()):
                for request in _requests(group, starts):
                    await connection.call(request, timeout_s=_CALL_TIMEOUT_S)
                self.forget(group, starts)


def starts_in(request: StoreStarts) -> dict[QueueKey, StoredOffset]:
    return {
        (start.topic_id, start.queue): StoredOffset(start.offset, start.epoch)
        for start in request.starts
    }


def _requests(group: str, starts: dict[QueueKey, StoredOffset]) -> list[StoreStarts]:
    rows = [Start(*key, start.offset, start.epoch) for key, start in starts.items()]
    return [
        StoreStarts(group=group, starts=rows[first : first + MAX_GROUP_QUEUES])
        for first in range(0, len(rows), MAX_GROUP_QUEUES)
    ]


def _append(disk: Disk, requests: list[StoreStarts]) -> None:
    """Each is a line of JSON. The line break comes first, since the last write may be torn."""
    file = disk.open(_PATH, create=True)
    file.write([f"\n{request.model_dump_json()}".encode() for request in requests], file.size())
    file.sync()
    disk.sync_folder("")


def _read(disk: Disk) -> list[StoreStarts]:
    file = disk.open(_PATH)
    saved = []
    for line in filter(None, file.read(0, file.size()).splitlines()):
        try:
            saved.append(StoreStarts.model_validate_json(line))
        except ValidationError:
            log.warning("a line of %s is torn or damaged, and is ignored", disk.show(_PATH))
    return saved
