"""The image's health check, against daemons of the test's own."""

import asyncio
import importlib.util
import os
import socket
from pathlib import Path

import pytest

from keelmq.protocol.addresses import split_address
from support.credentials import Credentials


@pytest.fixture
def healthcheck(monkeypatch, tmp_path, processes):
    """Its default ports are dead ones, and its container's command is a file."""
    path = Path(__file__).parents[2] / "container" / "healthcheck.py"
    spec = importlib.util.spec_from_file_location("healthcheck", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.CONTAINER_COMMAND = tmp_path / "cmdline"
    module.DEFAULT_PORTS = dict.fromkeys(module.DEFAULT_PORTS, port_of(processes.dead_address))
    for name in [name for name in os.environ if name.startswith("KEELMQ_")]:
        monkeypatch.delenv(name)
    return module


def port_of(address):
    return split_address(address)[1]


async def complaint(healthcheck, *arguments):
    """Return why the daemon is unhealthy, or None."""

    def check():
        try:
            return healthcheck.main(list(arguments))
        except SystemExit as exit:
            return exit.code or None

    return await asyncio.to_thread(check)


@pytest.mark.parametrize("tls", [False, True])
async def test_with_an_auth_file(healthcheck, empty_cluster, tmp_path, monkeypatch, tls):
    credentials = Credentials(tmp_path, tls=tls)
    cluster = await credentials.start(empty_cluster)
    for server in cluster.namesrv, cluster.broker:
        monkeypatch.setenv("KEELMQ_LISTEN", server.address)
        monkeypatch.setenv("KEELMQ_TLS_CERT", str(cluster.settings_of(server).tls_cert or ""))
        assert await complaint(healthcheck) is None
        token_file = credentials.token_file("brokers")
        assert await complaint(healthcheck, f"--token-file={token_file}") is None
    monkeypatch.setenv("KEELMQ_TOKEN", "wrong")
    assert "token is unknown" in await complaint(healthcheck)


async def test_the_port_is_found_wherever_the_daemon_found_it(healthcheck, empty_cluster, tmp_path):
    """This NameServer has no broker, which shows that the check has reached it."""
    address = (await empty_cluster.add_namesrv(listen="127.0.0.1:0")).address
    assert "no answer on port" in await complaint(healthcheck)

    (tmp_path / "ns.toml").write_text(f'listen = "{address}"')
    for flags in f"--listen\0{address}", f"--config={tmp_path}/ns.toml\0--log-level\0info":
        healthcheck.CONTAINER_COMMAND.write_text(f"init\0--\0/bin/keelmq\0namesrv\0{flags}\0")
        assert "no leader has registered" in await complaint(healthcheck)

    healthcheck.CONTAINER_COMMAND.unlink()
    healthcheck.DEFAULT_PORTS["namesrv"] = port_of(address)
    assert "no leader has registered" in await complaint(healthcheck)


@pytest.mark.parametrize("tls", [False, True])
async def test_a_gateway_needs_no_token(healthcheck, empty_cluster, tmp_path, tls):
    credentials = Credentials(tmp_path, tls=tls)
    cluster = await credentials.start(empty_cluster)
    certificate = credentials.certificate("127.0.0.1") if tls else None
    gateway = await cluster.add_gateway(
        listen="127.0.0.1:0", tls_cert=certificate, tls_ca=credentials.ca_file
    )
    flags = "gateway", f"--listen={gateway.address}"
    assert await complaint(healthcheck, *flags, f"--tls-cert={certificate or ''}") is None
    if tls:
        assert await complaint(healthcheck, *flags) is not None


async def test_a_gateway_is_found_at_the_first_of_its_addresses(healthcheck, cluster, tmp_path):
    gateway = await cluster.add_gateway(listen="127.0.0.1:0,localhost:0")
    first, second = gateway.server.addresses
    (tmp_path / "gateway.toml").write_text(f'listen = ["{first}", "{second}"]')
    for flag in f"--listen={first},{second}", f"--config={tmp_path}/gateway.toml":
        healthcheck.CONTAINER_COMMAND.write_text(f"/bin/keelmq\0gateway\0{flag}\0")
        assert await complaint(healthcheck) is None
    await gateway.stop()
    assert f"no answer on port {port_of(first)}" in await complaint(healthcheck)


async def test_another_daemon_does_not_pass_for_a_gateway(healthcheck, cluster):
    said = await complaint(healthcheck, "gateway", f"--listen={cluster.namesrv.address}")
    assert "the gateway answered" in said or "the check failed" in said


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this system has no IPv6")
async def test_on_every_ipv6_address(healthcheck, empty_cluster, tmp_path, monkeypatch):
    namesrv = await empty_cluster.add_namesrv(**Credentials(tmp_path).namesrv("[::]:0"))
    monkeypatch.setenv("KEELMQ_LISTEN", namesrv.address)
    assert await complaint(healthcheck) is None
