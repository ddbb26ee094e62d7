"""A NameServer, a broker or a gateway in a fork of the supervisor. It runs until it is killed."""

import asyncio
import json
import logging
import os
import resource
import shutil
import signal
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import uvloop

from keelmq.broker.server import Broker
from keelmq.broker.settings import BrokerSettings
from keelmq.gateway.extra import new_gateway
from keelmq.gateway.settings import GatewaySettings
from keelmq.namesrv.server import NameServer
from keelmq.namesrv.settings import NameServerSettings
from keelmq.protocol.errors import KeelError

_OPEN_FILES = 10_240


def prepare() -> None:
    """Do once what every daemon would otherwise do."""
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(name)s: %(message)s")
    BrokerSettings.model_rebuild()
    NameServerSettings.model_rebuild()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:  # On macOS the limit starts at 256.
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def run_daemon(
    kind: str, settings: dict[str, Any], *, report_fd: int, lifeline_fd: int, folder: str
) -> NoReturn:
    def report(**outcome: str) -> None:
        os.write(report_fd, json.dumps(outcome).encode() + b"\n")

    def orphaned() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    async def serve() -> None:
        asyncio.get_running_loop().add_reader(lifeline_fd, orphaned)
        server: Any
        try:
            if kind == "broker":
                server = Broker(BrokerSettings(**settings))
            elif kind == "gateway":
                server = new_gateway(GatewaySettings(**settings))
            else:
                server = NameServer(NameServerSettings(**settings))
            await server.start()
        except KeelError as error:
            report(error=str(error))
        else:
            report(address=server.address)
            await asyncio.Future()

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.open(os.devnull, os.O_RDONLY)  # This takes descriptor 0, which libuv refuses to close.
        uvloop.run(serve())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # A fork must never return into the supervisor's code.
