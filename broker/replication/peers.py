"""The `Network` of replication, on sockets."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from keelmq.broker.credentials import Credentials
from keelmq.broker.replication.replica import Replica
from keelmq.protocol.commands.link import Identity
from keelmq.protocol.commands.replication import (
    FOUNDING,
    PEER_MESSAGES,
    Append,
    Introduce,
    PeerMessage,
)
from keelmq.protocol.errors import (
    InvalidArgument,
    KeelError,
    ProtocolError,
    WrongAddress,
)
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import HEADER_BYTES, decode_header
from keelmq.protocol.rpc.connection import Call, Connection, Handlers, Steps
from keelmq.protocol.rpc.retry import Retrier

_DIAL_TIMEOUT_S = 1.5
_RETRY_S = 0.2
# An append can have thousands of records. A follower applies this many in one step.
_RECORDS_PER_STEP = 256


class _Channel(NamedTuple):
    peer: int
    bulk: bool  # whether it carries records


class Peers:
    """Owns the connections to the other replicas, and redials them for as long as it runs.

    A replica dials each peer twice, so that heartbeats and votes never wait behind records. It
    sends only on the connections that it dialled, and receives only on those that it accepted. An
    accepted connection counts once its `Introduce` has shown that it is from this broker group.

    It dials the members. It also dials back a replica that its log does not list yet, or lists at
    an older address, since that may be the leader. So each replica introduces itself again when
    its configuration changes.
    """

    def __init__(self, credentials: Credentials, guarded: Callable[..., None]) -> None:
        """`guarded` stops the broker if a call fails."""
        self._credentials = credentials
        self._identity = credentials.identity
        self._addresses: dict[int, str] = {}  # of the peers that it dials
        self._introductions: dict[int, Introduce] = {}  # of the peers that are connected
        self._guarded = guarded
        self._replica: Replica
        # A plain tuple finds a `_Channel` here too, and costs less to make for each message.
        self._dialled: dict[tuple[int, bool], Connection] = {}
        self._accepted: dict[_Channel, Connection] = {}
        self._senders: dict[Connection, int] = {}
        self._node_ids: dict[int, int] = {}  # of the brokers that answered at the listed addresses
        self._woken: dict[_Channel, asyncio.Event] = {}
        self._tasks: dict[_Channel, asyncio.Task[None]] = {}
        self._is_running = False

    def table(self, replica: Replica) -> Handlers:
        self._replica = replica
        return {Introduce: self._on_introduce, **dict.fromkeys(PEER_MESSAGES, self._on_message)}

    async def start(self) -> None:
        configuration = self._replica.node.configuration
        own = configuration.members.get(self._identity.broker_id)
        if own is not None and configuration.stamp == FOUNDING:
            await self._check_own_address(own.address)
        self._is_running = True
        self._replica.on_members_changed = self._on_members_changed
        self._choose_addresses()

    async def stop(self) -> None:
        self._is_running = False
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def send(self, peer: int, message: PeerMessage, payload: Sequence[Buffer]) -> None:
        connection = self._dialled.get((peer, bool(payload)))
        if connection is not None and connection.writable:
            connection.notify(message, payload)

    def has_room(self, peer: int) -> bool:
        connection = self._dialled.get((peer, True))
        return connection is not None and connection.writable

    def _on_members_changed(self) -> None:
        self._choose_addresses()
        for woken in self._woken.values():
            woken.set()

    def _choose_addresses(self) -> None:
        if not self._is_running:
            return
        node = self._replica.node
        wanted = {peer: node.configuration.members[peer].address for peer in node.peers}
        for peer, other in self._introductions.items():
            if other.address and (peer not in wanted or self._has_moved(peer, other)):
                wanted[peer] = other.address
        for peer in wanted.keys() | self._addresses.keys():
            if wanted.get(peer) != self._addresses.get(peer):
                for channel in _Channel(peer, bulk=False), _Channel(peer, bulk=True):
                    self._redirect(channel, wanted.get(peer))
        self._addresses = wanted

    def _has_moved(self, peer: int, other: Introduce) -> bool:
        """Whether a later configuration than this replica's has that member at another address."""
        configuration = self._replica.node.configuration
        member = configuration.members.get(peer)
        is_elsewhere = member is not None and other.address not in (None, member.address)
        return is_elsewhere and other.configuration > configuration.stamp

    def _redirect(self, channel: _Channel, address: str | None) -> None:
        if task := self._tasks.pop(channel, None):
            task.cancel()
            self._dialled.pop(channel, None)
            del self._woken[channel]
        if address is not None:
            woken = self._woken[channel] = asyncio.Event()
            self._tasks[channel] = asyncio.create_task(
                self._stay_connected(channel, address, woken)
            )

    async def _check_own_address(self, address: str) -> None:
        """The address may be out of reach, as behind NAT, but it must not be another broker's."""
        me = self._identity.broker_id
        try:
            (await self._connect(_Channel(me, bulk=False), address)).close()
        except WrongAddress as error:
            raise InvalidArgument(
                f"--peers is wrong about this broker's id {me}: {error}"
            ) from None
        except KeelError as error:
            if isinstance(error, InvalidArgument):
                raise

    async def _stay_connected(self, channel: _Channel, address: str, woken: asyncio.Event) -> None:
        retrier = Retrier(first_s=_RETRY_S, longest_s=_RETRY_S)
        while True:
            woken.clear()
            stamp = self._replica.node.configuration.stamp
            try:
                connection = self._dialled[channel] = await self._connect(channel, address)
            except KeelError as error:
                self._guarded(self._on_dial_failed, channel.peer, error)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(retrier.next_delay_s()):
                        await woken.wait()
                continue
            retrier.ok()
            connection.on_close(woken.set)
            try:
                while connection.error is None:
                    if channel.bulk or stamp == self._replica.node.configuration.stamp:
                        woken.clear()
                        await woken.wait()
                    else:
                        stamp = self._replica.node.configuration.stamp
                        await connection.call(self._introduction(bulk=False), timeout_s=None)
            except KeelError:
                pass  # If it was refused, the next attempt to connect reports why.
            finally:
                if self._dialled.get(channel) is connection:
                    del self._dialled[channel]
                connection.close()

    async def _connect(self, channel: _Channel, address: str) -> Connection:
        peer, bulk = channel
        node = self._replica.node
        expected = self._identity.model_copy(update={"broker_id": peer})
        connection = await self._credentials.dial(address, expected, timeout_s=_DIAL_TIMEOUT_S)
        try:
            reply = await connection.call(self._introduction(bulk=bulk), timeout_s=_DIAL_TIMEOUT_S)
        except BaseException:
            connection.close()
            raise
        self._node_ids[peer] = reply.node_id
        node.clear_problem(f"peer {peer}")
        return connection

    def _introduction(self, *, bulk: bool) -> Introduce:
        node = self._replica.node
        own = node.configuration.members.get(node.config.me)
        return Introduce(
            node_id=node.hard_state.node_id,
            mode=node.config.mode,
            members=node.config.members,
            bulk=bulk,
            configuration=node.configuration.stamp,
            address=own and own.address,
        )

    def _on_dial_failed(self, peer: int, error: KeelError) -> None:
        node = self._replica.node
        if error.details.get("in_working_group") and not node.in_touch:
            raise error  # This broker is the newcomer, so it is the one at fault.
        if not node.shutting_down and peer in node.configuration.members:
            node.report_problem(f"peer {peer}", str(error))

    def _on_introduce(self, call: Call, other: Introduce) -> Introduce.Reply:
        connection = call.connection
        node = self._replica.node
        assert connection.peer is not None
        peer = connection.peer.broker_id
        self._check_introduction(connection.peer, other)
        if peer != node.config.me and connection not in self._senders:
            channel = _Channel(peer, other.bulk)
            earlier = self._accepted.get(channel)
            self._accepted[channel] = connection
            if earlier is not None:
                earlier.close()
            self._senders[connection] = peer
            connection.on_close(partial(self._on_closed, channel, connection))
            if woken := self._woken.get(channel):
                woken.set()
        if self._accepted.get(_Channel(peer, bulk=False)) is connection:
            self._introductions[peer] = other
            self._choose_addresses()
        return Introduce.Reply(node_id=node.hard_state.node_id)

    def _check_introduction(self, sender: Identity, other: Introduce) -> None:
        """Raise unless the sender is a member of this broker group, with the same settings."""
        node = self._replica.node
        peer = sender.broker_id
        config = node.config
        if not sender.is_same_server(self._identity.model_copy(update={"broker_id": peer})):
            raise InvalidArgument(f"{sender.describe()} is no peer of {self._identity.describe()}")
        # Only founders must agree on the members. After a change, the log decides.
        has_changed = (
            max(node.configuration.stamp, node.hard_state.settled, other.configuration) != FOUNDING
        )
        are_founders = not has_changed and config.members and other.members
        disagree = other.members != config.members or peer not in config.members
        if other.mode != config.mode or (are_founders and disagree):
            error = InvalidArgument(
                f"broker {peer} has --replication {other.mode} with the ids {other.members}, but "
                f"broker {config.me} has {config.mode} with {config.members}: give all of a "
                "group's brokers the same --replication and --peers",
                details={
                    "in_working_group": self._replica.leader_id is not None and config.is_raft
                },
            )
            node.report_problem(f"peer {peer}", str(error))
            raise error
        if peer in node.configuration.members and self._is_twin(peer, other):
            raise InvalidArgument(
                f"another broker with --id {peer} is running at "
                f"{self._addresses.get(peer) or node.configuration.members[peer].address}: give "
                "each of a group's brokers its own id"
            )

    def _is_twin(self, peer: int, other: Introduce) -> bool:
        """Whether another process has that id. After a move, the old one may still be running."""
        node = self._replica.node
        if peer == node.config.me:
            return other.node_id != node.hard_state.node_id
        known = self._introductions.get(peer)
        if known is not None and self._has_moved(peer, known):
            return other.node_id != known.node_id and other.configuration < known.configuration
        if self._has_moved(peer, other):
            return False
        return (peer, False) in self._dialled and other.node_id != self._node_ids[peer]

    def _on_closed(self, channel: _Channel, connection: Connection) -> None:
        del self._senders[connection]
        if self._accepted.get(channel) is connection:
            del self._accepted[channel]
            if not channel.bulk:
                del self._introductions[channel.peer]
                self._choose_addresses()
                self._guarded(self._replica.disconnected, channel.peer)

    def _on_message(self, call: Call, message: PeerMessage) -> Steps | None:
        if (peer := self._senders.get(call.connection)) is None:
            call.connection.refuse(ProtocolError(f"{message.op} is for replicas, after introduce"))
        elif isinstance(message, Append) and len(call.payload) > _RECORDS_PER_STEP * HEADER_BYTES:
            return self._receive_in_steps(peer, message, call.payload)
        else:
            self._guarded(self._replica.receive, peer, message, call.payload)
        return None

    def _receive_in_steps(self, peer: int, append: Append, records: memoryview) -> Steps:
        """Pass a long append on as several short ones."""
        while True:
            size = _size_of_first(records, _RECORDS_PER_STEP)
            self._guarded(self._replica.receive, peer, append, records[:size])
            records = records[size:]
            if not records:
                return
            append = append.model_copy(update={"position": append.position + size, "seed": False})
            yield


def _size_of_first(records: memoryview, count: int) -> int:
    """Return the size of so many records. Any that cannot be read are left to the follower."""
    size = 0
    try:
        for _ in range(count):
            if size < len(records):
                size += decode_header(records, size).size
    except KeelError:
        return len(records)
    return size
