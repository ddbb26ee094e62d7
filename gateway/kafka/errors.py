"""Turns an error into Kafka's code for it. Handlers raise Kafka's own errors where those fit."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from kafka import errors as kafka

from keelmq.protocol import errors as keel

log = logging.getLogger("keelmq.gateway")

# A handler catches these, and puts them in its response.
REFUSALS = keel.KeelError, kafka.BrokerResponseError

Codes = Mapping[type[keel.KeelError], Any]

_CODES: Codes = {
    keel.UnknownTopic: kafka.UnknownTopicOrPartitionError,
    keel.TopicExists: kafka.TopicAlreadyExistsError,
    keel.UnknownGroup: kafka.GroupIdNotFoundError,
    keel.MessageTooLarge: kafka.MessageSizeTooLargeError,
    keel.InvalidArgument: kafka.InvalidRequestError,
    keel.UnsupportedVersion: kafka.UnsupportedVersionError,
    keel.PermissionDenied: kafka.TopicAuthorizationFailedError,
    keel.NotEnoughReplicas: kafka.NotEnoughReplicasError,
    keel.Unavailable: kafka.LeaderNotAvailableError,
    keel.Closed: kafka.LeaderNotAvailableError,
    keel.DeadlineExceeded: kafka.RequestTimedOutError,
    keel.DiskFull: kafka.KafkaStorageError,
    keel.StorageError: kafka.KafkaStorageError,
    keel.ReadOnly: kafka.PolicyViolationError,
    keel.CorruptData: kafka.CorruptRecordError,
}
# Java's consumer throws at any code that Kafka's own fetches never have, even a retriable one.
FETCH_CODES: Codes = {
    **_CODES,
    **dict.fromkeys(
        [keel.Unavailable, keel.NotEnoughReplicas, keel.DeadlineExceeded, keel.Closed],
        kafka.NotLeaderForPartitionError,
    ),
}
# Every client waits and asks again after this, and keeps its place in the group.
_NOT_NOW = kafka.CoordinatorLoadInProgressError
GROUP_CODES: Codes = {
    **_CODES,
    **dict.fromkeys(
        [keel.Unavailable, keel.NotEnoughReplicas, keel.DeadlineExceeded, keel.DiskFull], _NOT_NOW
    ),
    keel.StorageError: _NOT_NOW,
    keel.Closed: kafka.NotCoordinatorError,
    keel.AssignmentLost: kafka.UnknownMemberIdError,
}


class Refusal(NamedTuple):
    code: int = 0
    message: str | None = None


def refusal_of(error: BaseException, codes: Codes = _CODES) -> Refusal:
    """Raise `Unauthenticated` again, since a token that is no longer known ends the connection."""
    if isinstance(error, kafka.BrokerResponseError):
        return Refusal(error.errno, error.args[0] if error.args else None)
    if isinstance(error, keel.Unauthenticated) or not isinstance(error, keel.KeelError):
        raise error
    if isinstance(error, keel.PermissionDenied) and _is_about_group(error, codes):
        return Refusal(kafka.GroupAuthorizationFailedError.errno, str(error))
    for kind in type(error).__mro__:
        if kind in codes:
            return Refusal(codes[kind].errno, str(error))
    log.warning("a Kafka client gets an unknown error for this: %s", error)
    return Refusal(kafka.UnknownError.errno, str(error))


def _is_about_group(error: keel.PermissionDenied, codes: Codes) -> bool:
    return codes is GROUP_CODES and "topics" not in error.details
