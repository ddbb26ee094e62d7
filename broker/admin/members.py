"""`add_replica` and `remove_replica`: the first step of a change of a Raft group's members."""

import asyncio
from contextlib import closing
from functools import partial

from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.scheduler import resolve
from keelmq.broker.core.writes import Writes
from keelmq.broker.credentials import Dialer
from keelmq.broker.replication.raft.members import MemberChanges
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.changes import Member
from keelmq.broker.state.configuration import FROM_LEVEL, Configuration
from keelmq.protocol.commands.cluster import AddReplica, GetStatus, RemoveReplica
from keelmq.protocol.commands.link import Identity
from keelmq.protocol.errors import Busy, InvalidArgument, KeelError
from keelmq.protocol.features import MEMBER_CHANGES
from keelmq.protocol.rpc.connection import Call, Handlers

_ANSWER_TIMEOUT_S = 3.0


class MemberHandlers:
    def __init__(
        self, config: BrokerConfig, replica: Replica, writes: Writes, dialer: Dialer
    ) -> None:
        self._config = config
        self._replica = replica
        self._writes = writes
        self._dialer = dialer

    def handlers(self) -> Handlers:
        return {AddReplica: self.add, RemoveReplica: self.remove}

    async def add(self, call: Call, request: AddReplica) -> AddReplica.Reply:
        if self._changes().wanted_for_add(request.broker_id, request.address) is not None:
            await self._check_is_there(request)
        await self._change(self._changes().wanted_for_add(request.broker_id, request.address))
        return AddReplica.Reply()

    async def remove(self, call: Call, request: RemoveReplica) -> RemoveReplica.Reply:
        await self._change(self._changes().wanted_for_removal(request.broker_id))
        return RemoveReplica.Reply()

    def _changes(self) -> MemberChanges:
        replica = self._replica
        if not replica.config.is_raft:
            raise InvalidArgument(
                f"broker group {self._config.broker_group!r} has --replication "
                f"{replica.config.mode}, and only a Raft group changes its members while it runs"
            )
        replica.check_feature_level(FROM_LEVEL, "a change of members")
        return MemberChanges(replica.node, replica.check_leading())

    async def _change(self, members: list[Member] | None) -> None:
        replica = self._replica
        if members is not None and replica.config.me not in Configuration(members).voters:
            handed_over: asyncio.Future[object] = asyncio.get_running_loop().create_future()
            replica.hand_over(partial(resolve, handed_over))
            await handed_over
            replica.check_leading()  # This sends the client to the next leader.
            raise Busy("the leader must first hand over")
        if members is not None:
            self._changes().append(members)
        await self._writes.committed()

    async def _check_is_there(self, request: AddReplica) -> None:
        """A mistyped address must not take a sound voter's vote."""
        config = self._config
        expected = Identity(
            role="broker",
            cluster=config.cluster,
            name=config.broker_group,
            broker_id=request.broker_id,
        )
        try:
            with closing(await self._dialer.dial(request.address, expected)) as connection:
                status = await connection.call(GetStatus(), timeout_s=_ANSWER_TIMEOUT_S)
        except KeelError as error:
            cause = str(error)
        else:
            if status.mode == "raft" and MEMBER_CHANGES in connection.peer_features:
                return
            cause = "it has another --replication, or an older release"
        raise InvalidArgument(
            f"the leader cannot use {request.address}: {cause}. First start a broker there with "
            f"--name {config.broker_group} --id {request.broker_id} --replication raft --join"
        )
