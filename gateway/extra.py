"""Loads the gateway only when one is wanted, since it needs the `kafka` extra."""

from typing import TYPE_CHECKING

from keelmq.gateway.settings import GatewaySettings
from keelmq.protocol.errors import InvalidArgument

if TYPE_CHECKING:
    from keelmq.gateway.server import Gateway


def new_gateway(settings: GatewaySettings) -> "Gateway":
    try:
        from keelmq.gateway.server import Gateway
    except ImportError as error:
        if (error.name or "").partition(".")[0] not in ("kafka", "aiokafka"):
            raise
        raise InvalidArgument(
            'the Kafka gateway needs aiokafka and kafka-python 3: pip install "keelmq[kafka]"'
        ) from None
    return Gateway(settings)
