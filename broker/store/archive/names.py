"""Where each thing lies in an archive. Logs have random ids, so several can share one.

    GROUP-LOG/TOPIC/QUEUE/FIRST-ID   an object
    GROUP-LOG/probe-ID               by which replicas know that they reach the same archive
    users/LOG-ID                     by which a leader shows that it is at work

An id has the time at which it was drawn, and a random number.
"""

import re
from random import Random
from typing import NamedTuple

from keelmq.broker.state.changes import ArchivedObject
from keelmq.broker.state.machine import State
from keelmq.broker.store.disk import numbered
from keelmq.protocol.commands.topics import QueueKey

USERS = "users"

_HEX = "([0-9a-f]{16})"
_OBJECT = re.compile(rf"[^/]+/{_HEX}/([0-9]{{1,5}})/([0-9]{{20}})-{_HEX}")
_USER = re.compile(f"{USERS}/{_HEX}-{_HEX}")


class ObjectName(NamedTuple):
    key: QueueKey
    first: int
    id: int


class UserName(NamedTuple):
    log_id: int
    id: int


def new_id(now_ms: int, random: Random) -> int:
    return (now_ms // 1000 & 0xFFFF_FFFF) << 32 | random.getrandbits(32)


def drawn_at_ms(drawn_id: int) -> int:
    return (drawn_id >> 32) * 1000


def root_of(state: State) -> str:
    return f"{state.broker_group}-{state.log_id:016x}"


def topic_folder(state: State, topic_id: int) -> str:
    return f"{root_of(state)}/{topic_id:016x}"


def object_name(state: State, key: QueueKey, archived: ArchivedObject | ObjectName) -> str:
    topic_id, queue = key
    return f"{topic_folder(state, topic_id)}/{queue}/{numbered(archived.first)}-{archived.id:016x}"


def probe_name(state: State) -> str:
    return f"{root_of(state)}/probe-{state.archive.settings.probe_id:016x}"


def user_name(state: State, presence_id: int) -> str:
    return f"{USERS}/{state.log_id:016x}-{presence_id:016x}"


def parse_object(name: str) -> ObjectName | None:
    if (match := _OBJECT.fullmatch(name)) is None:
        return None
    topic_id, queue, first, object_id = match.groups()
    return ObjectName((int(topic_id, 16), int(queue)), int(first), int(object_id, 16))


def parse_user(name: str) -> UserName | None:
    match = _USER.fullmatch(name)
    return UserName(int(match[1], 16), int(match[2], 16)) if match else None
