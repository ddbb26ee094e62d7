"""What the archive may hold once all is calm. It goes by files, and what an admin is told."""

import struct
from collections import defaultdict
from itertools import pairwise

import msgpack

_HEAD = struct.Struct(">8sHII")


def leftovers(objects, starts):
    """Describe each object that no queue needs. `starts` are by topic id and queue."""
    spans = defaultdict(list)
    for name, data in sorted(objects.items()):
        _root, topic_id, queue, _file = name.split("/")
        key = int(topic_id, 16), int(queue)
        offsets = _offsets_in(data)
        if key not in starts:
            yield f"{name} is of a deleted topic"
        elif offsets is None:
            yield f"{name} is not whole"
        elif offsets.stop <= starts[key]:
            yield f"{name} lies before its queue's start"
        else:
            spans[key].append((offsets.start, offsets.stop, name))
    for each in spans.values():
        for (_, end, name), (first, _, following) in pairwise(sorted(each)):
            if first < end:
                yield f"{name} and {following} have the same messages"


def _offsets_in(data):
    try:
        _magic, _format, size, _crc = _HEAD.unpack_from(data)
        index = msgpack.unpackb(data[_HEAD.size : _HEAD.size + size])
        *_, first, end = index["object"]
    except (struct.error, ValueError, KeyError, TypeError):
        return None
    return range(first, end)
