"""Just enough of Kafka's new group protocol to refuse it, since kafka-python has no schema for it.

librdkafka waits in silence for ever if this API is not listed, and stops at once if it is refused.
"""

from typing import Any

from kafka.errors import UnsupportedVersionError
from kafka.protocol.api_message import ApiMessage

_API_KEY = 68


def _message(name: str, kind: str, flexible: str, **types: str) -> Any:
    schema = {
        "name": name,
        "type": kind,
        "apiKey": _API_KEY,
        "validVersions": "0-1",
        "flexibleVersions": flexible,
        "fields": [{"name": key, "type": it, "versions": "0+"} for key, it in types.items()],
    }
    # The library loads the file that has the class's name, and then lets us replace it.
    patch = staticmethod(lambda _metaclass, _loaded: schema)
    made = type(ApiMessage)(f"Heartbeat{kind.title()}", (ApiMessage,), {"json_patch": patch})
    made.__name__ = made.__qualname__ = name
    return made


# Only the header is read. Its count of tags stands as the one field that a schema must have.
ConsumerGroupHeartbeatRequest = _message(
    "ConsumerGroupHeartbeatRequest", "request", "none", HeaderTags="int8"
)
_Response = _message(
    "ConsumerGroupHeartbeatResponse",
    "response",
    "0+",
    ThrottleTimeMs="int32",
    ErrorCode="int16",
    ErrorMessage="string",
    MemberId="string",
    MemberEpoch="int32",
    HeartbeatIntervalMs="int32",
    Assignment="int8",  # A structure that is null is the one byte -1.
)


async def refuse_new_protocol(_request: Any) -> Any:
    return _Response(
        error_code=UnsupportedVersionError.errno,
        error_message="KeelMQ has only group.protocol=classic",
        assignment=-1,
    )
