"""Decodes a request within bounds, and encodes a response."""

import struct
from functools import cache
from io import BytesIO
from typing import Any, NamedTuple

from kafka.protocol.data_container import DataContainer
from kafka.protocol.metadata import ApiVersionsRequest

from keelmq.gateway.kafka.apis import LATEST_VERSIONS, REQUESTS_BY_KEY, Request, Response, name_of
from keelmq.protocol.errors import ProtocolError
from keelmq.protocol.text import safe_repr

FRAME_SIZE = struct.Struct(">i")
_LEAD = struct.Struct(">hhi")  # Every header begins with the API, its version and a correlation id.
# This is enough for a fetch of 16,384 partitions, and takes a fifth of a second.
_MAX_VALUES = 150_000
_EMBEDDED_VERSION_BYTES = 2
_MALFORMED = ValueError, TypeError, AssertionError, struct.error


class Incoming(NamedTuple):
    request: Request
    name: str
    version: int
    correlation_id: int
    client_id: str
    is_too_new: bool = False  # Only an ApiVersions request can be, and is answered in version 0.


class _BoundedFrame(BytesIO):
    """A few bytes can stand for a value, so the number of values has a bound of its own."""

    values_left = _MAX_VALUES

    def read(self, size: int | None = -1, /) -> bytes:
        self.values_left -= 1
        if self.values_left < 0:
            raise ValueError(f"it has more than {_MAX_VALUES} values")
        return BytesIO.read(self, size)


def decode_request(frame: bytes) -> Incoming:
    """Raise `ProtocolError` for a frame that is malformed, or of an API that is not served."""
    if len(frame) < _LEAD.size:
        raise ProtocolError("a request is shorter than its header")
    key, version, correlation_id = _LEAD.unpack_from(frame)
    kind = REQUESTS_BY_KEY.get(key)
    if kind is None or not 0 <= version <= LATEST_VERSIONS[kind]:
        if kind is ApiVersionsRequest:
            return Incoming(kind(), name_of(kind), 0, correlation_id, "", is_too_new=True)
        raise ProtocolError(f"version {version} of Kafka's API {key} is not served")
    stream = _BoundedFrame(frame)
    try:
        header = kind.parse_header(stream, version)
        request = _decode(kind, stream, version, flexible=kind.flexible_version_q(version))
    except _MALFORMED as error:
        raise ProtocolError(f"a {kind.__name__} is malformed: {safe_repr(str(error))}") from None
    return Incoming(request, name_of(kind), version, correlation_id, header.client_id or "")


def decode_embedded(kind: Any, data: bytes) -> Any:
    """Read a consumer's subscription or assignment, or return None if the bytes are not one.

    Each version begins as the first does, which has all that the gateway wants to know.
    """
    try:
        return _decode(kind, _BoundedFrame(data[_EMBEDDED_VERSION_BYTES:]), 0, flexible=False)
    except _MALFORMED:
        return None


def _decode(kind: Any, stream: _BoundedFrame, version: int, *, flexible: bool) -> Any:
    """A message's own `decode` is quicker, but takes time without bound on some frames."""
    decoded = DataContainer.decode.__func__(
        kind, stream, version=version, compact=flexible, tagged=flexible, data_class=kind
    )
    _check_nulls(decoded, version)
    return decoded


def _check_nulls(value: Any, version: int) -> None:
    """The library takes a negative length for null, even where the schema allows none."""
    for name, may_be_null, is_array in _fields_with_lengths(value.__class__, version):
        item = getattr(value, name)
        if item is None and not may_be_null:
            raise ValueError(f"{name} is null")
        if is_array and item:
            for each in item:
                if each is None:
                    raise ValueError(f"{name} holds a null")
                if isinstance(each, DataContainer):
                    _check_nulls(each, version)


@cache
def _fields_with_lengths(kind: Any, version: int) -> list[tuple[str, bool, bool]]:
    return [
        (field.name, field.nullable_for_version_q(version), field.is_array())
        for field in kind.fields.values()
        if field.for_version_q(version)
        and not field.tagged_field_q(version)
        and (field.is_array() or field.type_str in ("string", "bytes", "records"))
    ]


def encode_response(response: Response, incoming: Incoming) -> bytes:
    response.API_VERSION = incoming.version
    response.with_header(incoming.correlation_id)
    frame: bytes = response.encode(header=True, framed=True)
    return frame
