"""`OffsetCommit` and `OffsetFetch`. The offsets are the cluster's own, as the SDK's are."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from kafka.errors import (
    CoordinatorLoadInProgressError,
    InvalidTopicError,
    OffsetMetadataTooLargeError,
    OffsetOutOfRangeError,
    RebalanceInProgressError,
    UnknownMemberIdError,
)
from kafka.protocol.consumer import (
    OffsetCommitRequest,
    OffsetCommitResponse,
    OffsetFetchRequest,
    OffsetFetchResponse,
)

from keelmq.client._admin.topics import by_broker_group
from keelmq.gateway.groups.coordinator import Coordinated, Coordinator
from keelmq.gateway.groups.expulsion import Expulsion
from keelmq.gateway.groups.group import State
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import GROUP_CODES, REFUSALS, refusal_of
from keelmq.gateway.outcomes import outcome_of, outcomes_of
from keelmq.gateway.tenants import Tenant, check_partition
from keelmq.protocol.commands.gateways import (
    MAX_COMMIT_METADATA_BYTES,
    CommitExternal,
    ExternalOffset,
)
from keelmq.protocol.commands.groups import GetGroup, GetGroupOffsets
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import (
    AssignmentLost,
    GroupConflict,
    InvalidArgument,
    PermissionDenied,
    UnknownTopic,
)

_CommitTopic = OffsetCommitResponse.OffsetCommitResponseTopic
_FetchTopic = OffsetFetchResponse.OffsetFetchResponseTopic
_Offsets = dict[int, tuple[int, str]]  # Each partition has an offset and its metadata.
_NO_OFFSET = -1, ""


class CommitHandlers:
    def __init__(self, tenant: Tenant, coordinator: Coordinator, expulsion: Expulsion) -> None:
        self._tenant = tenant
        self._coordinator = coordinator
        self._expulsion = expulsion

    def handlers(self) -> Handlers:
        return {OffsetCommitRequest: self._commit, OffsetFetchRequest: self._fetch}

    async def _commit(self, request: Request) -> Response:
        """One topic that is refused must not fail the others, so each has a call of its own."""
        outcomes = await outcomes_of(partial(self._commit_topic, request), request.topics)
        topics = []
        for topic, outcome in zip(request.topics, outcomes, strict=True):
            answers = []
            for index in (partition.partition_index for partition in topic.partitions):
                error = outcome if isinstance(outcome, Exception) else outcome.get(index)
                code = refusal_of(error, GROUP_CODES).code if error else 0
                if error and request.generation_id_or_member_epoch >= 0:
                    self._expulsion.note(request.group_id, error)
                answers.append(
                    _CommitTopic.OffsetCommitResponsePartition(
                        partition_index=index, error_code=code
                    )
                )
            topics.append(_CommitTopic(name=topic.name, partitions=answers))
        return OffsetCommitResponse(topics=topics)

    async def _commit_topic(self, request: Request, topic: Request) -> dict[int, Exception]:
        """Return the errors, by partition."""
        self._check_committer(request)
        partitions = {partition.partition_index: partition for partition in topic.partitions}
        layout = await self._tenant.layout(topic.name, partitions)
        errors: dict[int, Exception] = {}
        offsets: dict[int, ExternalOffset] = {}
        for index, partition in partitions.items():
            try:
                offsets[index] = _checked_offset(layout, partition)
            except REFUSALS as error:
                errors[index] = error
        for broker_group, queues in by_broker_group(layout, offsets).items():
            attempt = partial(self._store, request, broker_group, [offsets[it] for it in queues])
            reply = await outcome_of(self._tenant.retry(attempt, layout))
            if isinstance(reply, Exception):
                errors |= dict.fromkeys(queues, reply)
                continue
            for failure, indexes in reply.failures:
                is_beyond_end = failure.code == InvalidArgument.code
                cause = OffsetOutOfRangeError() if is_beyond_end else failure.to_error()
                errors |= {queues[index]: cause for index in indexes}
        return errors

    def _check_committer(self, request: Request) -> Coordinated | None:
        """Return None for a client that is no member, which may commit while there are none."""
        generation = request.generation_id_or_member_epoch
        coordinated = self._coordinator.find(request.group_id)
        if generation < 0 and not (coordinated and coordinated.group.members):
            if self._expulsion.is_from(request.group_id):
                raise UnknownMemberIdError()
            return coordinated
        group = self._coordinator.running(request.group_id).group
        group.heard_from(request.member_id, request.group_instance_id, generation)
        if group.state is State.SYNCING:
            raise RebalanceInProgressError()
        return coordinated

    async def _store(
        self, request: Request, broker_group: str, offsets: list[ExternalOffset]
    ) -> CommitExternal.Reply:
        """Each attempt checks the member anew, or a retry could undo its successor's commit."""
        coordinated = self._check_committer(request)
        leader = self._tenant.leaders.get(broker_group)
        try:
            if coordinated is not None:
                await coordinated.hold.begin_at(self._tenant, broker_group)
            connection = await leader.connect()
            if self._check_committer(request) is not coordinated:
                raise UnknownMemberIdError()
            grant = coordinated.hold.grant if coordinated else 0
            commit = CommitExternal(group=request.group_id, grant=grant, offsets=offsets)
            return await leader.call(commit, connection=connection)
        except (AssignmentLost, GroupConflict) as error:
            if coordinated is not None:
                self._coordinator.lost(coordinated, error)
            raise UnknownMemberIdError(str(error)) from None

    async def _fetch(self, request: Request) -> Response:
        asked: dict[str, list[int]] = {}
        for topic in request.topics or ():
            asked.setdefault(topic.name, []).extend(topic.partition_indexes)
        try:
            coordinated = self._coordinator.find(request.group_id)
            if request.topics is None:
                topics = await self._all_offsets(request.group_id, coordinated)
            else:
                read = partial(self._read_topic, request.group_id, coordinated)
                found = map(_unless_gone, await outcomes_of(read, asked.items()))
                topics = list(map(_topic_answer, asked, asked.values(), found))
        except REFUSALS as error:
            code = refusal_of(error, GROUP_CODES).code
            # aiokafka reads only the partitions' errors, and takes one left out for "no offset".
            topics = [_topic_answer(name, indexes, {}, code) for name, indexes in asked.items()]
            return OffsetFetchResponse(error_code=code, topics=topics)
        return OffsetFetchResponse(topics=topics)

    async def _all_offsets(self, group: str, coordinated: Coordinated | None) -> list[Response]:
        names: set[str] = set()
        for broker_group in await self._tenant.broker_groups():
            reply = await self._tenant.call(broker_group, GetGroup(group=group))
            names.update(name for _topic_id, name in reply.topics)
        topics = []
        for name in sorted(names):
            found = _unless_gone(
                await outcome_of(self._read_topic(group, coordinated, (name, None)))
            )
            if isinstance(found, dict):
                topics.append(_topic_answer(name, sorted(found), found))
        return topics

    async def _read_topic(
        self, group: str, coordinated: Coordinated | None, asked: tuple[str, list[int] | None]
    ) -> _Offsets:
        """Read these partitions of a topic, or else all of them."""
        name, indexes = asked
        if indexes is not None:
            # The layout that is known here may be of a topic that has been deleted and made anew.
            with suppress(UnknownTopic):
                layout = await self._tenant.layout(name, indexes)
                return await self._read(group, coordinated, layout, indexes)
        layout = await self._tenant.current_layout(name)
        return await self._read(group, coordinated, layout, indexes)

    async def _read(
        self,
        group: str,
        coordinated: Coordinated | None,
        layout: TopicLayout,
        indexes: list[int] | None,
    ) -> _Offsets:
        queues = set(range(layout.queues))
        found: _Offsets = {}
        for broker_group, part in by_broker_group(
            layout, queues.intersection(indexes or queues)
        ).items():
            if coordinated is not None:
                await self._begin(coordinated, broker_group)
            request = GetGroupOffsets(group=group, topic_id=layout.topic_id, queues=part)
            reply = await self._tenant.call(broker_group, request, layout)
            metadata = dict(reply.metadata)
            found |= {
                it.queue: (it.committed, metadata.get(it.queue, ""))
                for it in reply.queues
                if it.committed is not None
            }
        return found

    async def _begin(self, coordinated: Coordinated, broker_group: str) -> None:
        try:
            await self._tenant.retry(
                partial(coordinated.hold.begin_at, self._tenant, broker_group), None
            )
        except GroupConflict as error:
            self._coordinator.lost(coordinated, error)
            raise CoordinatorLoadInProgressError() from None


def _checked_offset(layout: TopicLayout, partition: Request) -> ExternalOffset:
    check_partition(layout, partition.partition_index)
    metadata = partition.committed_metadata or ""
    if len(metadata.encode()) > MAX_COMMIT_METADATA_BYTES:
        raise OffsetMetadataTooLargeError()
    if partition.committed_offset < 0:
        raise OffsetOutOfRangeError()
    return ExternalOffset(
        layout.topic_id, partition.partition_index, partition.committed_offset, metadata
    )


def _unless_gone(
    outcome: _Offsets | Exception,
) -> _Offsets | Exception:
    """Return what concerns one topic, and raise the rest.

    A client that is told "no offset" starts afresh, so only a missing topic may be told as that.
    """
    if isinstance(outcome, UnknownTopic | InvalidTopicError):
        return {}
    is_denied = isinstance(outcome, PermissionDenied) and "topics" in outcome.details
    if isinstance(outcome, Exception) and not is_denied:
        raise outcome
    return outcome


def _topic_answer(
    name: str, indexes: Iterable[int], found: _Offsets | Exception, code: int = 0
) -> Response:
    if isinstance(found, Exception):
        return _topic_answer(name, indexes, {}, refusal_of(found, GROUP_CODES).code)
    answers = []
    for index in indexes:
        offset, metadata = found.get(index, _NO_OFFSET)
        answers.append(
            _FetchTopic.OffsetFetchResponsePartition(
                partition_index=index, committed_offset=offset, metadata=metadata, error_code=code
            )
        )
    return _FetchTopic(name=name, partitions=answers)
