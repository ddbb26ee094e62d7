"""The tutorial's files and commands, taken from its page."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import eventually_blocking
from support.init_hosts import Machine, sourced
from support.loopback import own_host
from support.runbook import shell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
WORKER = "python billing.py"


@pytest.fixture(autouse=True)
def files(processes):
    for text, name in re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        (processes.folder / name).write_text(text)


def commands(beginning):
    (block,) = [
        it for it in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) if it.startswith(beginning)
    ]
    return block


def check_billing(processes, block, env):
    """The block ends with the worker, which runs until it is stopped."""
    worker = processes.popen(
        ["sh", "-ec", block.replace(WORKER, f"exec {WORKER}").replace("python", sys.executable)],
        env=env,
    )
    charges = [worker.stdout.readline().decode() for _ in range(2)]
    assert charges == ["charged ada 1200 for order 1\n", "charged ada 350 for order 3\n"]

    def dead_letters():
        listed = processes.run("dlq", "list", "app.billing", check=False, env=env)
        return b"nothing to charge" in listed.stdout

    eventually_blocking(dead_letters, 60)
    worker.terminate()
    assert (worker.wait(30), worker.stdout.read()) == (0, b"")


def test_the_service_bills_on_one_broker(processes, keelmq):
    env = {"KEELMQ_NAMESRV": keelmq}
    check_billing(processes, commands("python checkout.py"), env)
    assert "nothing to charge" in shell(processes, commands("keelmq group describe"), env)


def test_its_own_test_passes(processes):
    assert "1 passed" in shell(processes, commands("pytest"))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs several loopback addresses")
def test_the_same_code_bills_on_a_secure_cluster_that_has_lost_a_host(processes):
    hosts = [own_host() for _ in range(3)]
    shell(processes, commands("keelmq init").replace("mq0,mq1,mq2", ",".join(hosts)))
    root = processes.folder / "cluster"
    machines = [Machine(processes.folder / host) for host in hosts]
    for host, machine in zip(hosts, machines, strict=True):
        machine.install(root / "hosts" / host)
    started = [it.start(processes, daemon) for daemon in ("namesrv", "broker") for it in machines]
    eventually_blocking(lambda: all(is_ready() for is_ready in started), 120)
    shell(processes, commands(". cluster/clients/admin/env"))
    app = sourced(root / "clients/app/env")

    def is_whole():
        status = json.loads(processes.run("cluster", "status", "--json", env=app).stdout)
        return [broker["in_sync"] for broker in status["brokers"]] == [True] * 3

    eventually_blocking(is_whole, 60)
    for daemon in machines[0].running.values():
        daemon.kill()
    check_billing(processes, commands(". cluster/clients/app/env"), app)
