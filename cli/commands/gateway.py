"""`keelmq gateway`"""

from contextlib import AsyncExitStack

import typer

from keelmq.cli.daemon.runner import Started, run_daemon, start_service
from keelmq.cli.daemon.settings import with_settings
from keelmq.cli.examples import examples
from keelmq.gateway.extra import new_gateway
from keelmq.gateway.settings import GatewaySettings

app = typer.Typer()


@app.command(
    "gateway",
    epilog=examples(
        "gateway", "gateway --namesrv mq0:9876,mq1:9876 --listen 0.0.0.0:9092 --advertise gw0:9092"
    ),
)
@with_settings(GatewaySettings)
def gateway(settings: GatewaySettings) -> None:
    """Serve a cluster to Kafka clients.

    On a cluster with tokens, each client gives its own as its SASL/PLAIN password.
    """

    async def start(running: AsyncExitStack) -> Started:
        server = new_gateway(settings)
        await start_service(server, running)
        return Started(server.address)

    run_daemon("gateway", start, settings.log_format, settings.log_level)
