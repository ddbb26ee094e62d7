"""The gateway's settings. This module does not need the `kafka` extra."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from keelmq.daemon.settings import HttpListen, LogFormat, LogLevel
from keelmq.protocol.addresses import DEFAULT_NAMESRV, Addresses
from keelmq.protocol.commands.gateways import MAX_GATEWAY_ADDRESSES
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.names import Name


class GatewaySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, defer_build=True)

    namesrv: Annotated[Addresses, Field(min_length=1)] = Field(
        default=[DEFAULT_NAMESRV], description="The cluster's NameServers."
    )
    cluster: Name | None = Field(
        default=None, description="The cluster to serve, if several share the NameServers."
    )
    listen: Annotated[Addresses, Field(min_length=1, max_length=MAX_GATEWAY_ADDRESSES)] = Field(
        default=["127.0.0.1:9092"],
        description="Where to accept Kafka clients: one address for each network that they are on.",
    )
    advertise: Addresses = Field(
        default=[], description="How clients reach each listening address, if not as it is."
    )
    max_connections: int = Field(
        default=10_000, ge=1, description="Serve at most this many connections."
    )
    allow_anonymous: bool = Field(
        default=False, description="Listen beyond loopback even if the cluster demands no tokens."
    )
    token_file: Path | None = Field(
        default=None,
        description="The cluster's own token, by which gateways find each other if it has tokens.",
    )
    tls_cert: Path | None = Field(
        default=None, description="Speak only TLS to clients, with this PEM certificate chain."
    )
    tls_key: Path | None = Field(
        default=None, description="The certificate's key, if it is not in the same file."
    )
    tls: bool = Field(default=False, description="Reach the cluster over TLS.")
    tls_ca: Path | None = Field(
        default=None, description="Reach it over TLS, trusting only these PEM certificates."
    )
    http_listen: HttpListen = None
    log_format: LogFormat = "plain"
    log_level: LogLevel = "info"

    @model_validator(mode="after")
    def _check_addresses(self) -> Self:
        if self.advertise and len(self.advertise) != len(self.listen):
            raise InvalidArgument(
                "--advertise needs one address for each of --listen, since a Kafka client tries "
                "only one: to serve two networks, listen on two ports"
            )
        return self
