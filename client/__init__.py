"""The KeelMQ SDK for asyncio. Start with `connect`; every public name is listed here."""

from keelmq.client._admin.admin import Admin
from keelmq.client._admin.brokers import BrokerInfo, Promotion, Trim, UnreadMessages
from keelmq.client._admin.dead_letters import DeadLetter, DeadLetterPage, ResendReport
from keelmq.client._admin.groups import (
    GroupDescription,
    GroupInfo,
    GroupQueueInfo,
    MemberInfo,
    OffsetChange,
    Skipped,
)
from keelmq.client._admin.messages import StoredMessage
from keelmq.client._admin.retention import RetentionPreview
from keelmq.client._admin.status import BrokerStatus, ClusterStatus
from keelmq.client._admin.story import Delivery
from keelmq.client._admin.topics import QueueInfo, TopicDescription, TopicInfo
from keelmq.client._admin.waiting import (
    DelayedMessage,
    DelayedPage,
    OpenTransaction,
    RetryPage,
    TransactionPage,
    WaitingRetry,
)
from keelmq.client._client import Client, connect
from keelmq.client._consumer.consumer import Consumer
from keelmq.client._consumer.retries.policy import Reject, Retry
from keelmq.client._consumer.shared.consumer import SharedConsumer
from keelmq.client._message import Batch, Message
from keelmq.client._producer.producer import Producer
from keelmq.client._producer.results import FailedMessage, FlushError, Receipt
from keelmq.client._producer.transactions import Transaction
from keelmq.protocol.errors import (
    AssignmentLost,
    Busy,
    Closed,
    CorruptData,
    DeadlineExceeded,
    DiskFull,
    GroupConflict,
    InternalError,
    InvalidArgument,
    InvalidBatch,
    KeelError,
    MessageTooLarge,
    NotEnoughReplicas,
    NotLeader,
    OffsetGap,
    PermissionDenied,
    ProtocolError,
    ReadOnly,
    StorageError,
    TopicExists,
    TransactionConflict,
    Unauthenticated,
    Unavailable,
    UnknownGroup,
    UnknownTopic,
    UnsupportedVersion,
    WouldLoseData,
    WouldLoseQuorum,
    WrongAddress,
)

__all__ = [
    "Admin",
    "AssignmentLost",
    "Batch",
    "BrokerInfo",
    "BrokerStatus",
    "Busy",
    "Client",
    "Closed",
    "ClusterStatus",
    "Consumer",
    "CorruptData",
    "DeadLetter",
    "DeadLetterPage",
    "DeadlineExceeded",
    "DelayedMessage",
    "DelayedPage",
    "Delivery",
    "DiskFull",
    "FailedMessage",
    "FlushError",
    "GroupConflict",
    "GroupDescription",
    "GroupInfo",
    "GroupQueueInfo",
    "InternalError",
    "InvalidArgument",
    "InvalidBatch",
    "KeelError",
    "MemberInfo",
    "Message",
    "MessageTooLarge",
    "NotEnoughReplicas",
    "NotLeader",
    "OffsetChange",
    "OffsetGap",
    "OpenTransaction",
    "PermissionDenied",
    "Producer",
    "Promotion",
    "ProtocolError",
    "QueueInfo",
    "ReadOnly",
    "Receipt",
    "Reject",
    "ResendReport",
    "RetentionPreview",
    "Retry",
    "RetryPage",
    "SharedConsumer",
    "Skipped",
    "StorageError",
    "StoredMessage",
    "TopicDescription",
    "TopicExists",
    "TopicInfo",
    "Transaction",
    "TransactionConflict",
    "TransactionPage",
    "Trim",
    "Unauthenticated",
    "Unavailable",
    "UnknownGroup",
    "UnknownTopic",
    "UnreadMessages",
    "UnsupportedVersion",
    "WaitingRetry",
    "WouldLoseData",
    "WouldLoseQuorum",
    "WrongAddress",
    "connect",
]
