"""The KeelMQ SDK without `await`. It has the same names as `keelmq.client`.

Its classes pass their calls to the async SDK, which runs on a thread of its own (`_runtime/`).
"""

# ruff: noqa: F401
# The list of names is the async SDK's. They are imported one by one because after a star import a
# type checker would take `Client` and the other blocking classes for the async ones.
from keelmq.client import (
    AssignmentLost,
    Batch,
    BrokerInfo,
    BrokerStatus,
    Busy,
    Closed,
    ClusterStatus,
    CorruptData,
    DeadLetter,
    DeadLetterPage,
    DeadlineExceeded,
    DelayedMessage,
    DelayedPage,
    Delivery,
    DiskFull,
    FailedMessage,
    FlushError,
    GroupConflict,
    GroupDescription,
    GroupInfo,
    GroupQueueInfo,
    InternalError,
    InvalidArgument,
    InvalidBatch,
    KeelError,
    MemberInfo,
    Message,
    MessageTooLarge,
    NotEnoughReplicas,
    NotLeader,
    OffsetChange,
    OffsetGap,
    OpenTransaction,
    PermissionDenied,
    Promotion,
    ProtocolError,
    QueueInfo,
    ReadOnly,
    Receipt,
    Reject,
    ResendReport,
    RetentionPreview,
    Retry,
    RetryPage,
    Skipped,
    StorageError,
    StoredMessage,
    TopicDescription,
    TopicExists,
    TopicInfo,
    TransactionConflict,
    TransactionPage,
    Trim,
    Unauthenticated,
    Unavailable,
    UnknownGroup,
    UnknownTopic,
    UnreadMessages,
    UnsupportedVersion,
    WaitingRetry,
    WouldLoseData,
    WouldLoseQuorum,
    WrongAddress,
)
from keelmq.client import __all__ as __all__
from keelmq.client.blocking._admin import Admin
from keelmq.client.blocking._client import Client, connect
from keelmq.client.blocking._consumer.consumer import Consumer
from keelmq.client.blocking._consumer.shared import SharedConsumer
from keelmq.client.blocking._producer import Producer, Transaction
