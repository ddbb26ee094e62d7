"""`keelmq dev`"""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel, BeforeValidator, Field, create_model

from keelmq.broker.server import Broker
from keelmq.broker.settings import BrokerSettings
from keelmq.broker.store.commitlog import FOLDER as LOG_FOLDER
from keelmq.cli.daemon.runner import Started, run_daemon, start_service
from keelmq.cli.daemon.settings import with_settings
from keelmq.cli.examples import examples
from keelmq.cli.output import printable
from keelmq.console.on_demand import OnDemandConsole
from keelmq.console.settings import DEFAULT_PORT as CONSOLE_PORT
from keelmq.daemon.metrics.scrape import Source
from keelmq.daemon.metrics.serving import serve_http
from keelmq.daemon.ports import reserve_addresses
from keelmq.daemon.settings import DaemonSettings, HttpListen, LogFormat, LogLevel
from keelmq.gateway.extra import new_gateway
from keelmq.gateway.settings import GatewaySettings
from keelmq.namesrv.server import NameServer
from keelmq.namesrv.settings import NameServerSettings
from keelmq.protocol.addresses import DEFAULT_NAMESRV, join_address, split_address
from keelmq.protocol.errors import InvalidArgument, KeelError, Unavailable
from keelmq.protocol.rpc.dial import describe_failure

app = typer.Typer()

_HOST, _PORT = split_address(DEFAULT_NAMESRV)
_ELECTION_TIMEOUT_S = 60.0
# `dev` chooses these broker settings itself, and offers the others as flags.
_FIXED_SETTINGS = {
    "data",
    "namesrv",
    "listen",
    "advertise",
    "auto_create_topics",
    "id",
    "replication",
    "peers",
    "join",
    "min_in_sync",
    "max_replica_lag",
    "replica_read_lag",
    "token_file",
    "tls_ca",
    *DaemonSettings.model_fields,
}


def _parse_replicas(given: object) -> object:
    """Flags and variables are text, which pydantic does not convert for a `Literal`."""
    return int(given) if given in ("1", "3") else given


class _OwnSettings(BaseModel):
    """The settings that `dev` does not simply pass on to its brokers."""

    model_config = BrokerSettings.model_config

    data: Path | None = Field(
        default=None, description="Keep messages in this folder, not in a temporary one."
    )
    port: int = Field(
        default=_PORT, ge=0, le=65535, description="The NameServer's port; 0 picks a free one."
    )
    replicas: Annotated[Literal[1, 3], BeforeValidator(_parse_replicas)] = Field(
        default=1, description="Run one broker, or a Raft group of 3."
    )
    console_port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description=f"The console's port, else {CONSOLE_PORT}. If it is taken, or with --port 0 "
        "alone, a free one is picked.",
    )
    kafka_port: int | None = Field(
        default=None, ge=0, le=65535, description="Serve Kafka clients on this port; 0 picks one."
    )
    http_listen: HttpListen = None
    log_format: LogFormat = "plain"
    log_level: LogLevel = "info"


_BROKER_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in BrokerSettings.model_fields.items()
    if name not in _FIXED_SETTINGS
}
DevSettings = create_model("DevSettings", __base__=_OwnSettings, **_BROKER_FIELDS)


@app.command(
    "dev", epilog=examples("dev", "dev --data ./data --replicas 3", "dev --kafka-port 9092")
)
@with_settings(DevSettings)
def dev(settings: _OwnSettings) -> None:
    """Run a whole local cluster until Ctrl-C.

    Sending to a topic creates it.
    """

    async def start(running: AsyncExitStack) -> Started:
        namesrv = NameServer(NameServerSettings(listen=join_address(_HOST, settings.port)))
        await start_service(namesrv, running)
        if settings.data is None:
            data = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="keelmq-")))
            data_note = f"the temporary folder {data}, removed on exit; --data DIR keeps it"
        else:
            data = settings.data
            data_note = str(data)
        shared = {name: getattr(settings, name) for name in _BROKER_FIELDS}
        shared |= {"namesrv": [namesrv.address], "auto_create_topics": True}
        _check_folder(data, settings.replicas)
        if settings.replicas == 1:
            brokers = [Broker(BrokerSettings(data=data, listen=join_address(_HOST, 0), **shared))]
            await start_service(brokers[0], running)
            brokers_note = f"broker on {brokers[0].address}"
        else:
            brokers = _raft_group(data, _free_addresses(running), shared)
            await _start_raft_group(brokers, running)
            brokers_note = f"brokers on {', '.join(broker.address for broker in brokers)}"
        sources: list[Source] = [namesrv.metrics, *(broker.metrics for broker in brokers)]
        if settings.kafka_port is not None:
            listen = [join_address(_HOST, settings.kafka_port)]
            gateway = new_gateway(GatewaySettings(namesrv=[namesrv.address], listen=listen))
            await start_service(gateway, running)
            brokers_note += f"; Kafka on {gateway.address}"
        await serve_http(settings.http_listen, sources, running)
        console = OnDemandConsole(namesrv.address, shared["cluster"], _console_port(settings))
        await start_service(console, running)
        note = f"({brokers_note}; data in {printable(data_note)}) with its console at {console.url}"
        return Started(namesrv.address, lambda: _first_failure(brokers), note)

    run_daemon("dev", start, settings.log_format, settings.log_level)


def _console_port(settings: _OwnSettings) -> int:
    if settings.console_port is not None:
        return settings.console_port
    # With --port 0 the cluster is a temporary one, which leaves the usual port free.
    return CONSOLE_PORT if settings.port else 0


def _replica_folder(data: Path, broker_id: int) -> Path:
    return data / f"replica-{broker_id}"


def _check_folder(data: Path, replicas: int) -> None:
    """Refuse a folder made with another --replicas, whose messages would seem to be gone."""
    folders = {1: [data], 3: [_replica_folder(data, broker_id) for broker_id in range(3)]}
    for count, candidates in folders.items():
        if count != replicas and any((folder / LOG_FOLDER).exists() for folder in candidates):
            raise InvalidArgument(
                f"the data folder {data} was made with --replicas {count}: use that, or another "
                "--data"
            )


def _free_addresses(running: AsyncExitStack) -> list[str]:
    try:
        return reserve_addresses(_HOST, 3, running)
    except OSError as error:
        raise Unavailable(f"cannot get ports for the brokers: {describe_failure(error)}") from None


def _raft_group(data: Path, addresses: list[str], shared: dict[str, Any]) -> list[Broker]:
    peers = [f"{broker_id}={address}" for broker_id, address in enumerate(addresses)]
    shared = shared | {"replication": "raft", "peers": peers}
    return [
        Broker(
            BrokerSettings(
                id=broker_id, data=_replica_folder(data, broker_id), listen=address, **shared
            )
        )
        for broker_id, address in enumerate(addresses)
    ]


async def _start_raft_group(brokers: list[Broker], running: AsyncExitStack) -> None:
    """Start all brokers at once, so that none finds its peers missing, and wait for a leader."""

    async def stop() -> None:
        await asyncio.gather(*(broker.stop() for broker in brokers))

    running.push_async_callback(stop)
    starts = [broker.start() for broker in brokers]
    for error in await asyncio.gather(*starts, return_exceptions=True):
        if error is not None:
            raise error
    replicas = [broker.core.replica for broker in brokers]
    try:
        async with asyncio.timeout(_ELECTION_TIMEOUT_S):
            while not any(replica.leading for replica in replicas):
                for replica in replicas:
                    if replica.store.failure is not None:
                        raise replica.store.failure
                await asyncio.sleep(0.01)
    except TimeoutError:
        problems = [replica.node.problem for replica in replicas]
        causes = "".join(f"; {problem}" for problem in problems if problem)
        raise Unavailable(f"no leader was elected in {_ELECTION_TIMEOUT_S:g} s{causes}") from None


async def _first_failure(brokers: list[Broker]) -> KeelError:
    waits = [asyncio.create_task(broker.wait_failed()) for broker in brokers]
    try:
        return await next(asyncio.as_completed(waits))
    finally:
        for wait in waits:
            wait.cancel()
