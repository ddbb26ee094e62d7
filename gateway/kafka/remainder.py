"""A batch's `kafka` column: what its other columns cannot say of a record.

Most records have none. One with a null value, or with a null or repeated header, has a msgpack map
with `null` and `headers`. The other columns then have an empty body, and each header's last value.
"""

from pydantic import BaseModel, ConfigDict, ValidationError

from keelmq.protocol.errors import ProtocolError
from keelmq.protocol.packing import pack, unpack

HeaderList = list[tuple[str, bytes | None]]


class _Remainder(BaseModel):
    model_config = ConfigDict(defer_build=True)

    null: bool = False
    headers: HeaderList = []


def remainder_of(value: bytes | None, headers: HeaderList) -> bytes | None:
    fields: dict[str, object] = {"null": True} if value is None else {}
    by_name = dict(headers)
    if len(by_name) < len(headers) or None in by_name.values():
        fields["headers"] = headers
    return pack(fields) if fields else None


def restore(remainder: bytes, body: bytes, headers: HeaderList) -> tuple[bytes | None, HeaderList]:
    """Return the record's value and headers. A dead letter keeps those that it has gained."""
    try:
        exact = _Remainder.model_validate(unpack(remainder))
    except (ProtocolError, ValidationError):
        return body, headers  # Any producer can write the column, and must not stop a consumer.
    names = dict(exact.headers)
    gained = [header for header in headers if header[0] not in names]
    return None if exact.null and not body else body, exact.headers + gained
