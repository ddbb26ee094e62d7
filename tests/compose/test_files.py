"""What can be checked without Docker."""

import tomllib

from keelmq.console.settings import DEFAULT_PORT
from keelmq.gateway.settings import GatewaySettings
from keelmq.protocol.addresses import DEFAULT_NAMESRV
from support.compose import PORT_DEFAULTS, ROOT


def test_the_build_context_has_every_package():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    needed = [*setuptools["package-dir"].values(), *(f"{it}.py" for it in setuptools["py-modules"])]
    assert {f"!{it}" for it in needed} <= set((ROOT / ".dockerignore").read_text().splitlines())


def test_the_default_ports_are_distinct_and_include_the_one_that_clients_assume():
    assert len(set(PORT_DEFAULTS.values())) == len(PORT_DEFAULTS)
    assert f"127.0.0.1:{PORT_DEFAULTS['KEELMQ_PORT_NS0']}" == DEFAULT_NAMESRV
    assert int(PORT_DEFAULTS["KEELMQ_PORT_CONSOLE"]) == DEFAULT_PORT
    assert [f"127.0.0.1:{PORT_DEFAULTS['KEELMQ_PORT_KAFKA']}"] == GatewaySettings().listen
