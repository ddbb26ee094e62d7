"""MurmurHash2, as the default partitioner of Kafka's Java client applies it to a key."""

from struct import unpack_from

_SEED = 0x9747_B28C
_MULTIPLIER = 0x5BD1_E995
_LOW_32_BITS = 0xFFFF_FFFF
_LOW_31_BITS = 0x7FFF_FFFF


def murmur2(key: bytes) -> int:
    """Return the hash without its top bit, which Java clears to have a positive number."""
    words, spare_bytes = divmod(len(key), 4)
    state: int = _SEED ^ len(key)
    for word in unpack_from(f"<{words}I", key):
        word = word * _MULTIPLIER & _LOW_32_BITS
        state = (state * _MULTIPLIER ^ (word ^ word >> 24) * _MULTIPLIER) & _LOW_32_BITS
    if spare_bytes:
        tail = int.from_bytes(key[-spare_bytes:], "little")
        state = (state ^ tail) * _MULTIPLIER & _LOW_32_BITS
    state = (state ^ state >> 13) * _MULTIPLIER & _LOW_32_BITS
    return (state ^ state >> 15) & _LOW_31_BITS
