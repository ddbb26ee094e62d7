"""Renders messages as JSON for the page. Bytes that are not text are shown as hexadecimal."""

import codecs
import dataclasses
import json
from datetime import datetime
from typing import Any

from keelmq.client import DeadLetter, DelayedMessage, OpenTransaction, StoredMessage, WaitingRetry
from keelmq.protocol.units import KIB

SHOWN_BODY_BYTES = 32 * KIB


def message_json(message: StoredMessage | DeadLetter) -> dict[str, Any]:
    is_cut = len(message.body) < message.size
    return dataclasses.asdict(message) | {
        "key": None if message.key is None else _content(message.key),
        "headers": [[name, _content(value)] for name, value in message.headers.items()],
        "body": _content(message.body, is_cut),
        "shown_bytes": len(message.body),
    }


def listed_json(row: WaitingRetry | DelayedMessage | OpenTransaction) -> dict[str, Any]:
    return dataclasses.asdict(row) | {"key": None if row.key is None else _content(row.key)}


def to_json(value: object) -> str:
    return json.dumps(value, default=_encode_default)


def _content(value: str | bytes, is_cut: bool = False) -> dict[str, str]:
    if isinstance(value, str):
        return {"text": value}
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(value, final=not is_cut)
    except UnicodeDecodeError:
        return {"hex": value.hex()}
    return {"hex": value.hex()} if "\0" in text else {"text": text}


def _encode_default(value: Any) -> object:
    return value.isoformat() if isinstance(value, datetime) else dataclasses.asdict(value)
