"""The handle of a delayed message: a short string that says where its timer is."""

import base64
import binascii
import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

from zlib_ng.zlib_ng import crc32

from keelmq.client._net.cluster import Cluster
from keelmq.protocol.commands.pending import CancelDelayed, TimerName
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.text import safe_repr

_VERSION = 1
_FIELDS = struct.Struct(">BQQQHI")
_CHECKSUM_BYTES = 2


class TimerPlace(NamedTuple):
    """It names a timer, and one message of that timer's batch."""

    broker_group: str
    topic_id: int
    due_ms: int
    timer_id: int
    index_in_batch: int

    @classmethod
    def of(cls, broker_group: str, topic_id: int, timers: Sequence[TimerName], index: int) -> Self:
        """A batch has one timer for all its messages, and a bundle one for each."""
        if len(timers) == 1:
            return cls(broker_group, topic_id, *timers[0], index)
        return cls(broker_group, topic_id, *timers[index], 0)


def handle_of(place: TimerPlace, message_id: str) -> str:
    broker_group, *numbers = place
    packed = _FIELDS.pack(_VERSION, *numbers, crc32(message_id.encode()))
    text = base64.urlsafe_b64encode(packed + _checksum(broker_group, packed)).decode()
    return f"{broker_group}:{text}"


def _checksum(broker_group: str, packed: bytes) -> bytes:
    """A mistyped handle would otherwise pass for that of a message which has been delivered."""
    return crc32(broker_group.encode(errors="replace") + packed).to_bytes(4)[:_CHECKSUM_BYTES]


def _parsed(handle: object) -> tuple[str, CancelDelayed]:
    if handle is None:
        raise InvalidArgument("the handle is None: only a delayed message's receipt has one")
    broker_group, _colon, text = str(handle).strip().rpartition(":")
    try:
        data = base64.urlsafe_b64decode(text)
    except (binascii.Error, ValueError):
        data = b""
    packed = data[:-_CHECKSUM_BYTES]
    if not packed or data[-_CHECKSUM_BYTES:] != _checksum(broker_group, packed):
        raise InvalidArgument(f"{safe_repr(handle)} is not a whole handle: give `receipt.handle`")
    if packed[0] != _VERSION or len(packed) != _FIELDS.size:
        raise InvalidArgument("the handle is from a newer release: upgrade KeelMQ")
    _version, topic_id, due_ms, timer_id, index, id_crc = _FIELDS.unpack(packed)
    return broker_group, CancelDelayed.model_construct(
        topic_id=topic_id, timer=TimerName(due_ms, timer_id), index=index, id_crc=id_crc
    )


async def cancel_delayed(cluster: Cluster, handle: object, timeout_s: float) -> bool:
    broker_group, request = _parsed(handle)
    reply = await cluster.call(
        broker_group, request, what="cancel a delayed message", writes=True, timeout_s=timeout_s
    )
    return reply.cancelled
