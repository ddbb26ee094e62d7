"""What a gateway asks about the external groups that it coordinates."""

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.groups.coordinator import Coordinator
from keelmq.broker.groups.group import ExternalGroup
from keelmq.broker.groups.service import GroupService
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.offsets import MAX_GROUPS, StoredOffset
from keelmq.protocol.commands.gateways import (
    MAX_COMMIT_METADATA_BYTES,
    CommitExternal,
    CoordinateGroup,
    ExternalOffset,
)
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import (
    AssignmentLost,
    Busy,
    GroupConflict,
    InvalidArgument,
    KeelError,
    MessageTooLarge,
    UnsupportedVersion,
)
from keelmq.protocol.packing import digest
from keelmq.protocol.rpc.connection import Call, Handlers, Steps
from keelmq.protocol.wire_model import Failure

_METADATA_FROM_LEVEL = 2
_NO_TAGS_DIGEST = digest(None)


class ExternalGroupHandlers:
    """While a group has a live coordinator here, each of its offsets has that one's grant."""

    def __init__(
        self,
        replica: Replica,
        topics: TopicLookup,
        reads: Reads,
        writes: Writes,
        groups: GroupService,
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._topics = topics
        self._reads = reads
        self._writes = writes
        self._groups = groups

    def handlers(self) -> Handlers:
        return {CoordinateGroup: self.coordinate, CommitExternal: self.commit}

    def coordinate(self, call: Call, request: CoordinateGroup) -> None:
        group = self._hold(call, request.group, request.grant, begins=request.begins)
        if request.members == []:
            self._write_grant(request.group, 0)
            self._groups.coordinator().end_external(request.group)
        elif request.members is not None:
            group.set_members(request.members)
        reply = CoordinateGroup.Reply(send_members=not group.members)
        self._writes.reply_when_committed(call, reply)

    def commit(self, call: Call, request: CommitExternal) -> Steps:
        yield  # A large commit is atomic, and so needs a turn apart from its parsing.
        name = request.group
        if request.grant:
            self._hold(call, name, request.grant, begins=False)
        else:
            self._check_is_free(name)
        epoch = self._reads.committed_epoch()
        failures: dict[str, tuple[Failure, list[int]]] = {}
        offsets: dict[QueueKey, StoredOffset] = {}
        for index, entry in enumerate(request.offsets):
            try:
                self._check_offset(entry)
            except KeelError as error:
                _failure, indexes = failures.setdefault(error.code, (Failure.of(error), []))
                indexes.append(index)
            else:
                offsets[entry.key] = StoredOffset(
                    entry.offset, epoch, request.grant, _NO_TAGS_DIGEST, metadata=entry.metadata
                )
        self._coordinator().offset_store.store(name, offsets)
        reply = CommitExternal.Reply(failures=list(failures.values()))
        self._writes.reply_when_committed(call, reply)

    def _coordinator(self) -> Coordinator:
        self._replica.writer()  # This raises unless the broker may write now.
        coordinator = self._groups.coordinator()
        if not coordinator.offset_store.durable:
            raise Busy("the broker is about to take writes again")
        return coordinator

    def _hold(self, call: Call, name: str, grant: int, *, begins: bool) -> ExternalGroup:
        """Renew the grant's hold on the group. A new leader knows only what the offsets say."""
        coordinator = self._coordinator()
        group = coordinator.external_group(name)
        if group is None or group.grant != grant:
            offsets = coordinator.offset_store.offsets_of(name)
            if not begins and any(stored.grant != grant for stored in offsets.values()):
                raise AssignmentLost(
                    f"group {name!r} has been reset, or has had another coordinator meanwhile"
                )
            self._check_is_free(name)
            if len(coordinator.external) >= MAX_GROUPS:
                raise Busy(f"gateways are coordinating {MAX_GROUPS} groups here")
            self._write_grant(name, grant)
            group = coordinator.begin_external(name, grant)
        connection = call.connection
        group.heard(coordinator.now_ms, lambda: connection.error is None)
        return group

    def _check_is_free(self, name: str) -> None:
        coordinator = self._coordinator()
        state = self._store.state
        if coordinator.external_group(name):
            raise GroupConflict(
                f"group {name!r} has members at another gateway", details={"gateway": True}
            )
        if name in state.shares.groups:
            raise GroupConflict(
                f"group {name!r} is shared, so a Kafka client cannot use it: choose another, or "
                f"run `keelmq group delete {name}`"
            )
        if coordinator.members_of(name):
            raise GroupConflict(f"group {name!r} has members that use the SDK: close them first")
        # Its offsets have passed these messages, and only the SDK can take them.
        if name in state.pending.parking.count_by_group:
            raise GroupConflict(
                f"group {name!r} has messages waiting for a retry, which a Kafka client would "
                "never get: let an SDK consumer finish them first"
            )

    def _write_grant(self, name: str, grant: int) -> None:
        offset_store = self._coordinator().offset_store
        offsets = offset_store.offsets_of(name).items()
        offset_store.store(
            name, {key: old._replace(grant=grant) for key, old in offsets if old.grant != grant}
        )

    def _check_offset(self, entry: ExternalOffset) -> None:
        topic = self._topics.with_queue(entry.topic_id, entry.queue)
        if entry.offset > (end := topic.ends[entry.queue]):
            raise InvalidArgument(
                f"offset {entry.offset} is beyond the end of topic {topic.layout.name!r} queue "
                f"{entry.queue}, which is {end}: it was not committed"
            )
        if len(entry.metadata.encode()) > MAX_COMMIT_METADATA_BYTES:
            raise MessageTooLarge(f"a commit's metadata is over {MAX_COMMIT_METADATA_BYTES} bytes")
        if entry.metadata and self._store.state.feature_level.level < _METADATA_FROM_LEVEL:
            raise UnsupportedVersion("a commit's metadata needs all the replicas to be upgraded")
