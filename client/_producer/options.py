"""A producer's settings, and their validation."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, Self
from weakref import ref

from zlib_ng.zlib_ng import crc32

from keelmq.client._producer.murmur2 import murmur2
from keelmq.client._producer.results import ErrorCallback
from keelmq.client._producer.transactions import CheckCallback
from keelmq.client._validate import Seconds, seconds, send_timeout_s, size_bytes
from keelmq.protocol.batch import Key
from keelmq.protocol.compression import Codec, codec_named
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.names import check_group_name
from keelmq.protocol.text import plain_text, safe_repr
from keelmq.protocol.units import MIB

DEFAULT_BUFFER_BYTES = 32 * MIB

# This is given a message's key and the topic's number of queues. It returns the message's queue, or
# None for the usual choice.
Partitioner = Callable[[Key | None, int], int | None]
HashName = Literal["crc32", "murmur2"]

_KEY_HASHES: dict[str, Callable[[bytes], int]] = {"crc32": crc32, "murmur2": murmur2}


@dataclass(frozen=True)
class ProducerOptions:
    """Equal options share one producer, so the callbacks must be hashable."""

    codec: Codec
    linger_s: float
    timeout_s: float
    buffer_bytes: int
    hash_key: Callable[[bytes], int]
    partitioner: Partitioner | None
    on_error: ErrorCallback | None
    group: str | None
    check: CheckCallback | None

    @classmethod
    def checked(
        cls,
        compression: str | None,
        linger: Seconds,
        timeout: Seconds,
        buffer_bytes: int,
        partitioner: Partitioner | HashName | None,
        on_error: ErrorCallback | None,
        group: str | None,
        check: CheckCallback | None,
    ) -> Self:
        if check is not None and not (callable(check) and isinstance(check, Hashable)):
            raise InvalidArgument(f"check is {safe_repr(check)}: give a function")
        if check is not None and group is None:
            raise InvalidArgument("check needs a group: pass group= as well")
        hash_key = _KEY_HASHES["crc32"]
        if isinstance(partitioner, str):
            hash_key = _hash_named(plain_text(partitioner))
            partitioner = None
        for name, function in (("partitioner", partitioner), ("on_error", on_error)):
            if function is not None and not _is_plain_function(function):
                raise InvalidArgument(
                    f"{name} is {safe_repr(function)}: give a function, not async"
                )
        return cls(
            codec_named(compression),
            seconds(linger, "linger"),
            send_timeout_s(timeout),
            size_bytes(buffer_bytes, "buffer_bytes"),
            hash_key,
            partitioner,
            on_error,
            None if group is None else check_group_name(group),
            check,
        )

    @property
    def weak_key(self) -> "OptionsKey":
        """The key for a weak table, whose value must hold this very object.

        The options themselves would keep their callbacks alive, which may refer to the value.
        """
        return ref(self)


OptionsKey = ref[ProducerOptions]


def _hash_named(name: str) -> Callable[[bytes], int]:
    if name not in _KEY_HASHES:
        names = ", ".join(map(repr, _KEY_HASHES))
        raise InvalidArgument(f"partitioner is {safe_repr(name)}: give {names} or a function")
    return _KEY_HASHES[name]


def _is_plain_function(value: object) -> bool:
    usable = callable(value) and isinstance(value, Hashable)
    return usable and not inspect.iscoroutinefunction(value)
