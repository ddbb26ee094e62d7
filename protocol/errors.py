"""Every error that KeelMQ raises or sends.

    KeelError
    ├── InvalidArgument ── MessageTooLarge, InvalidBatch
    ├── ProtocolError ──── UnsupportedVersion
    ├── PermissionDenied ─ Unauthenticated
    ├── UnknownTopic, TopicExists
    ├── UnknownGroup, GroupConflict, AssignmentLost
    ├── TransactionConflict
    ├── Unavailable ────── NotLeader, Busy, WrongAddress, NotEnoughReplicas
    ├── DeadlineExceeded, Closed
    ├── DiskFull, ReadOnly, OutOfSequence
    ├── CorruptData, OffsetGap, WouldLoseData, WouldLoseQuorum
    └── StorageError, InternalError

A code never changes its meaning. One that this release does not know arrives as a plain
`KeelError` that keeps its code and flags.
"""

from typing import Any


class KeelError(Exception):
    """The base of all errors.

    `retriable` says that the same call may succeed later. `outcome_unknown` says that a write may
    have happened; when it is false, the write is known not to have. `details` holds facts for
    programs, which differ by code.
    """

    code = "error"
    retriable = False
    outcome_unknown = False

    def __init__(
        self, message: str, *, outcome_unknown: bool = False, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.outcome_unknown = outcome_unknown
        self.details = details or {}

    def __init_subclass__(cls) -> None:
        if "code" in vars(cls):
            _BY_CODE.setdefault(cls.code, cls)


_BY_CODE: dict[str, type[KeelError]] = {}


def error_class(code: str) -> type[KeelError]:
    return _BY_CODE.get(code, KeelError)


class InvalidArgument(KeelError, ValueError):
    """An argument, a setting or a field of a request is not acceptable."""

    code = "invalid_argument"


class MessageTooLarge(InvalidArgument):
    """A message, one of its parts or a batch is over its limit."""

    code = "message_too_large"


class InvalidBatch(InvalidArgument):
    """A batch fails its checksum, or does not hold what it declares."""

    code = "invalid_batch"


class ProtocolError(KeelError):
    """The peer sent something that is not KeelMQ's protocol."""

    code = "protocol_error"


class UnsupportedVersion(ProtocolError):
    """A peer, a command or a stored format needs a newer release."""

    code = "unsupported_version"


class PermissionDenied(KeelError):
    """The token lacks a right. `details` may name the `topics` or the `group` that it lacks."""

    code = "permission_denied"


class Unauthenticated(PermissionDenied):
    """The server needs a token, and got none that it knows."""

    code = "unauthenticated"


class UnknownTopic(KeelError):
    """The topic, or that queue of it, does not exist."""

    code = "unknown_topic"


class TopicExists(KeelError):
    """The name is taken by a topic with another layout, or differs from one only by case."""

    code = "topic_exists"


class UnknownGroup(KeelError):
    """The consumer group has neither offsets nor members."""

    code = "unknown_group"


class GroupConflict(KeelError):
    """The group's running members rule this out: they have other tags, or are too many."""

    code = "group_conflict"


class AssignmentLost(KeelError):
    """The consumer no longer holds these queues. Their messages will be delivered again."""

    code = "assignment_lost"


class TransactionConflict(KeelError):
    """The transaction has already ended otherwise. `details["outcome"]` may say how."""

    code = "transaction_conflict"


class Unavailable(KeelError):
    """A server cannot be reached, or cannot serve right now."""

    code = "unavailable"
    retriable = True


class NotLeader(Unavailable):
    """This broker does not lead its group. `details["leader_id"]` may say which one does."""

    code = "not_leader"


class Busy(Unavailable):
    """The server is at one of its bounds."""

    code = "busy"


class WrongAddress(Unavailable):
    """Another server than the expected one answers at an address."""

    code = "wrong_address"


class NotEnoughReplicas(Unavailable):
    """Fewer replicas are in sync than the master's `--min-in-sync`."""

    code = "not_enough_replicas"


class WouldLoseData(KeelError):
    """A promotion was refused, since it might lose acknowledged messages."""

    code = "would_lose_data"


class DeadlineExceeded(KeelError, TimeoutError):
    """The call's timeout passed."""

    code = "deadline_exceeded"
    retriable = True


class Closed(KeelError):
    """The client, producer or consumer has been closed."""

    code = "closed"


class DiskFull(KeelError):
    """The broker takes no messages until its disk has room again."""

    code = "disk_full"
    retriable = True


class ReadOnly(KeelError):
    """The broker group is being drained, and takes no messages."""

    code = "read_only"


class OutOfSequence(KeelError):
    """A batch would overtake an earlier one of its producer, or has been overtaken."""

    code = "out_of_sequence"
    retriable = True


class CorruptData(KeelError):
    """Stored bytes fail their checksum or cannot be decoded. The message names their place."""

    code = "corrupt_data"


class OffsetGap(KeelError):
    """Messages that a consumer had yet to read are gone from the broker."""

    code = "offset_gap"


class WouldLoseQuorum(KeelError):
    """A Raft group could no longer commit after that change of its members."""

    code = "would_lose_quorum"


class StorageError(KeelError):
    """The data folder cannot be used."""

    code = "storage_error"


class InternalError(KeelError):
    """A bug in KeelMQ. The server's log has the traceback."""

    code = "internal_error"
