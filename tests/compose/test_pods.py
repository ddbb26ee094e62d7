"""The pods of deploy/kubernetes as containers, set up as docs/kubernetes.md says."""

import os
import re
import time
from contextlib import closing

import pytest
import yaml

from support.compose import ROOT, run
from support.init_hosts import init, sourced
from support.manifests import build_from_manual
from support.pods import Pods
from support.waiting import eventually_blocking

if not os.environ.get("TEST_COMPOSE"):
    pytest.skip("the pods need Docker: run `make test-compose`", allow_module_level=True)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PRELUDE = """
import os, pathlib
pathlib.Path(os.environ["KEELMQ_TLS_CA"]).write_text(os.environ["CA"])
"""

SEND_AND_READ = """
from keelmq.client.blocking import connect

with connect() as mq:
    mq.producer().send("app.events", {text!r})
    with mq.consumer("app.events") as consumer:
        for message in consumer:
            print(message.text())
            if message.text() == {text!r}:
                break
"""

READ_BY_KAFKA_AND_CONSOLE = """
import json, ssl, urllib.request
from kafka import KafkaConsumer

token, ca = os.environ["KEELMQ_TOKEN"], os.environ["KEELMQ_TLS_CA"]
tls = ssl.create_default_context(cafile=ca)
tls.verify_flags |= ssl.VERIFY_X509_STRICT
consumer = KafkaConsumer(
    "app.events",
    bootstrap_servers="gateway.messaging.svc:9092",
    security_protocol="SASL_SSL",
    ssl_context=tls,
    sasl_mechanism="PLAIN",
    sasl_plain_username="app",
    sasl_plain_password=token,
    group_id="app.kafka",
    auto_offset_reset="earliest",
    consumer_timeout_ms=90_000,
)
print(next(consumer).value.decode())
consumer.close()
request = urllib.request.Request(
    "https://console.messaging.svc:9880/api/cluster", headers={"Authorization": f"Bearer {token}"}
)
opener = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
)
print(len(json.load(opener.open(request, timeout=60))["brokers"]))
"""

LEADER = """
from keelmq.client.blocking import connect

with connect() as mq:
    print(*(broker.address for broker in mq.admin.brokers() if broker.leader))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("init")
    init(root, "--kubernetes", "messaging")
    return root


@pytest.fixture(scope="module")
def pods(image, root, tmp_path_factory):
    with closing(Pods(image, yaml.safe_load((root / "secrets/0001.yaml").read_text()))) as pods:
        new = pods.apply(build_from_manual(tmp_path_factory.mktemp("overlay")))
        first = pods.by_name["broker-a-0"]
        pods.start(first)
        wait_for("startupProbe", first)
        assert first.passes("livenessProbe") and not first.passes("readinessProbe")
        for pod in sorted(new, key=lambda pod: "namesrv" not in pod.name):
            if pod is not first:
                pods.start(pod)
        wait_for("readinessProbe", *new)
        as_admin(pods, root, "keelmq topic create app.events --queues 1")
        yield pods


def wait_for(probe, *pods):
    def passes(pod):
        if pod.passes(probe):
            return True
        time.sleep(1)  # Each attempt runs `docker inspect`, which is costly.
        raise AssertionError(f"{pod.name} fails its {probe}")

    for pod in pods:
        eventually_blocking(lambda pod=pod: passes(pod), 300)


def client(pods, root, name, program):
    variables = sourced(root / "clients" / name / "env")
    ca = {"KEELMQ_TLS_CA": "/tmp/ca.pem", "CA": (root / "clients" / name / "ca.pem").read_text()}
    return pods.run_client(PRELUDE + program, variables | ca).split()


def as_admin(pods, root, command):
    """Do what the manual's function `admin` has kubectl do."""
    page = (ROOT / "docs/kubernetes.md").read_text()
    name, script = re.search(r"exec -i (\S+) -- \\\n +sh -c '(.*?)'", page).groups()
    words = "sh", "-c", script, "sh", *command.split()[1:]
    token = (root / "clients/admin/token").read_text()
    return run("docker", "exec", "-i", pods.by_name[name].docker_name, *words, input=token)


def test_every_pod_passes_its_probes_and_serves_clients_by_its_name(pods, root):
    assert len(pods.by_name) == 8
    wait_for("startupProbe", *pods.by_name.values())
    wait_for("livenessProbe", *pods.by_name.values())
    assert client(pods, root, "app", SEND_AND_READ.format(text="first")) == ["first"]
    assert client(pods, root, "app", READ_BY_KAFKA_AND_CONSOLE) == ["first", "3"]


def test_a_deleted_leader_stops_in_time_and_returns_with_its_volume(pods, root):
    before = client(pods, root, "app", SEND_AND_READ.format(text="before"))
    (address,) = client(pods, root, "monitoring", LEADER)
    leader = pods.by_name[address.partition(".")[0]]
    mark = "/var/lib/keelmq/data/mark"
    run("docker", "exec", leader.docker_name, "touch", mark)
    assert leader.delete() == 0
    assert client(pods, root, "app", SEND_AND_READ.format(text="after")) == [*before, "after"]
    pods.start(leader)
    wait_for("readinessProbe", leader)
    run("docker", "exec", leader.docker_name, "rm", mark)


def test_the_group_grows_to_five(pods, root, tmp_path):
    before = client(pods, root, "app", SEND_AND_READ.format(text="three"))
    new = pods.apply(build_from_manual(tmp_path, additions=1))
    assert [pod.name for pod in new] == ["broker-a-3", "broker-a-4"]
    for pod in new:
        pods.start(pod)
    wait_for("livenessProbe", *new)
    assert not any(pod.passes("readinessProbe") for pod in new)
    page = (ROOT / "docs/kubernetes.md").read_text()
    for command in re.findall(r"^admin cluster add .*", page, re.MULTILINE):
        as_admin(pods, root, command)
    wait_for("readinessProbe", *new)
    # One founder is no majority, so this send needs the votes of both new brokers.
    for name in "broker-a-1", "broker-a-2":
        assert pods.by_name[name].delete() == 0
    assert client(pods, root, "app", SEND_AND_READ.format(text="five")) == [*before, "five"]

    pods.apply(build_from_manual(tmp_path, additions=2))
    returning = pods.by_name["broker-a-1"], pods.by_name["broker-a-2"]
    pods.delete_claim(returning[1], "data")
    for pod in returning:
        pods.start(pod)
    wait_for("readinessProbe", *returning)
    for pod in returning:
        assert "--join" in run("docker", "exec", pod.docker_name, "cat", "/proc/1/cmdline")


def test_the_other_daemons_stop_cleanly(pods):
    for name in "console-0", "gateway-0", "namesrv-0":
        assert pods.by_name[name].delete() == 0
