"""A cluster from exactly what `keelmq init` wrote and printed, on loopback addresses."""

import asyncio
import json
import ssl
import sys
from contextlib import closing

import pytest
from confluent_kafka import Consumer

from keelmq.client import PermissionDenied, Unauthenticated, connect
from support import eventually
from support.init_hosts import Machine, init, sourced
from support.loopback import own_host
from support.runbook import shell
from support.scraping import get, scrape

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.skipif(sys.platform != "linux", reason="it needs several loopback addresses"),
]

TOPIC = "app.events"


class Deployment:
    def __init__(self, processes, *options):
        self.processes = processes
        self.root = processes.folder / "cluster"
        self.hosts = [own_host() for _ in range(3)]
        self.machines = {}
        arguments = "init", "cluster", "--hosts", ",".join(self.hosts), *options, "--json"
        self.steps = json.loads(processes.run(*arguments).stdout)["steps"]
        self.tls = ssl.create_default_context(cafile=self.root / "clients/app/ca.pem")
        self.tls.verify_flags |= ssl.VERIFY_X509_STRICT

    def install(self, host):
        if host not in self.machines:
            self.machines[host] = Machine(self.processes.folder / host)
        self.machines[host].install(self.root / "hosts" / host)

    async def start(self, hosts, *daemons):
        machines = [self.machines[host] for host in hosts]
        started = [it.start(self.processes, daemon) for it in machines for daemon in daemons]
        await eventually(lambda: all(is_ready() for is_ready in started), 120)

    async def bring_up(self):
        for host in self.hosts:
            self.install(host)
        await self.start(self.hosts, "namesrv", "broker")
        await self.wait_whole(3)
        for step in self.steps[-2:]:
            self.follow(step)

    def follow(self, step):
        shell(self.processes, "\n".join(step["commands"]), {})

    def token(self, client):
        return (self.root / "clients" / client / "token").read_text().strip()

    def connect(self, client, **changes):
        variables = sourced(self.root / "clients" / client / "env")
        options = {"token": variables["KEELMQ_TOKEN"], "tls": variables["KEELMQ_TLS_CA"]}
        return connect(variables["KEELMQ_NAMESRV"], **options | changes)

    async def wait_whole(self, size):
        async with self.connect("monitoring") as mq:

            async def whole():
                brokers = (await mq.admin.cluster_status()).brokers
                assert [it.in_sync for it in brokers] == [True] * size, brokers
                return brokers

            return await eventually(whole, 90)

    async def served_certificate(self, host, port):
        _reader, writer = await asyncio.open_connection(host, port, ssl=self.tls)
        with closing(writer):
            return ssl.DER_cert_to_PEM_cert(writer.get_extra_info("ssl_object").getpeercert(True))

    async def send_and_read(self, text, count=1):
        """Return at least `count` messages that the application's group has not read before."""
        async with (
            asyncio.timeout(60),
            self.connect("app") as mq,
            mq.consumer(TOPIC, group="app.readers") as consumer,
        ):
            await mq.producer().send(TOPIC, text)
            texts = []
            while len(texts) < count:
                texts += [message.text() for message in await consumer.poll()]
            await consumer.commit()
            return sorted(texts)


async def check_rights(cluster):
    async with cluster.connect("admin") as mq:
        await mq.admin.create_topic("payroll")
    async with cluster.connect("app") as mq:
        assert [topic.name for topic in await mq.admin.list_topics()] == [TOPIC]
        for refused in (
            lambda: mq.producer().send("payroll", "x"),
            lambda: mq.admin.get_message("payroll", 0, 0),
            lambda: mq.admin.describe_group("payroll"),
            lambda: mq.admin.delete_topic(TOPIC),
            lambda: mq.admin.transfer_leader("broker-a", 1),
        ):
            with pytest.raises(PermissionDenied):
                await refused()
    hosts_token = (cluster.machines[cluster.hosts[0]].etc / "cluster.token").read_text().strip()
    for token in cluster.token("monitoring"), hosts_token:
        async with cluster.connect("app", token=token) as mq:
            with pytest.raises(PermissionDenied):
                await mq.producer().send(TOPIC, "x")
            with pytest.raises(PermissionDenied):
                await mq.admin.delete_topic(TOPIC)
    with pytest.raises(Unauthenticated):
        async with cluster.connect("app", token="unknown") as mq:
            await mq.admin.list_topics()


async def check_metrics(cluster):
    leader = next(it for it in await cluster.wait_whole(3) if it.leader)
    address = f"{cluster.hosts[leader.id]}:9881"
    metrics = await scrape(address, token=cluster.token("monitoring"), tls=cluster.tls)
    assert metrics("group_lag_messages", group="app.readers", topic=TOPIC) == 0
    assert (await get(address, "/metrics", tls=cluster.tls))[0] == 401
    for port in 9882, 9883:
        assert (await get(f"{cluster.hosts[0]}:{port}", "/healthz", tls=cluster.tls))[0] == 200


def read_by_kafka(cluster, host, count):
    settings = {
        "bootstrap.servers": f"{host}:9092",
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(cluster.root / "clients/app/ca.pem"),
        "sasl.mechanism": "PLAIN",
        "sasl.username": "app",
        "sasl.password": cluster.token("app"),
        "group.id": "app.kafka",
        "auto.offset.reset": "earliest",
    }
    with closing(Consumer(settings)) as consumer:
        consumer.subscribe([TOPIC])
        return sorted(record.value().decode() for record in consumer.consume(count, 60))


async def test_the_output_is_a_secure_cluster_that_renews_without_a_restart(processes):
    cluster = Deployment(processes, "--gateway", "--console")
    await cluster.bring_up()
    first = cluster.hosts[0]
    await cluster.start([first], "gateway", "console")
    assert await cluster.send_and_read("one", 2) == ["hello", "one"]
    await check_rights(cluster)
    await check_metrics(cluster)
    assert read_by_kafka(cluster, first, 2) == ["hello", "one"]
    console = f"{first}:9880", "/api/cluster"
    assert (await get(*console, tls=cluster.tls))[0] == 401
    status, text = await get(*console, tls=cluster.tls, token=cluster.token("admin"))
    assert (status, len(json.loads(text)["brokers"])) == (200, 3)

    init(cluster.root, "--renew")
    for host in cluster.hosts:
        cluster.install(host)

    async def serves_the_new_certificates():
        for host in cluster.hosts:
            renewed = (cluster.root / "hosts" / host / "certificates/0002.pem").read_text()
            for port in (9876, 10911, 9881, *((9092, 9880) if host == first else ())):
                assert await cluster.served_certificate(host, port) in renewed, (host, port)
        return True

    await eventually(serves_the_new_certificates, 60)
    assert await cluster.send_and_read("two") == ["two"]

    # The units restart a daemon that fails, so a stop must not look like a failure.
    for daemon in "console", "gateway", "broker", "namesrv":
        process = cluster.machines[first].running[daemon]
        assert process.poll() is None
        process.terminate()
        assert process.wait(60) == 0
    assert await cluster.send_and_read("three") == ["three"]


async def test_a_fourth_host_joins_by_the_printed_steps(processes):
    cluster = Deployment(processes)
    await cluster.bring_up()
    fourth = own_host()
    steps = json.loads(init(cluster.root, "--add", fourth, "--json"))["steps"]
    cluster.install(fourth)
    await cluster.start([fourth], *cluster.machines[fourth].units())
    cluster.follow(steps[-1])
    await cluster.wait_whole(4)
    async with cluster.connect("admin") as mq:
        await mq.admin.transfer_leader("broker-a", 3)
    assert await cluster.send_and_read("one", 2) == ["hello", "one"]
    assert [it.address for it in await cluster.wait_whole(4) if it.leader] == [f"{fourth}:10911"]
