"""A message's body has its key, its number and its kind of work."""

from chaos.work import WORK

_BODY_BYTES = 100


def body_of(key, number, work):
    return f"{key} {number} {work} ".encode().ljust(_BODY_BYTES, b".")


def identify(message):
    return identify_record(message.key, message.body)


def identify_record(record_key, body):
    """Return its key and number. Unexpected content gets a number that was never sent."""
    key, number, *_ = body.decode().split(" ")
    # The SDK gives a Kafka record's key as bytes.
    intact = record_key in (key, key.encode()) and len(body) == _BODY_BYTES
    return key, int(number) if intact else -1


def work_in(message):
    return WORK[message.text().split(" ")[2]]
