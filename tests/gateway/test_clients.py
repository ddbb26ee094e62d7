"""Stock Kafka clients, each as a process of its own, against real daemons.

Consumers keep their default of starting at the end. The group has offsets from the first, so a
client that was wrongly told "no offset" would miss messages.
"""

import asyncio
import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from keelmq.client import connect
from support.credentials import Credentials
from support.kafka_groups import REBALANCING, Member, assignment, describe, subscription
from support.waiting import eventually

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parent / "programs"
GOPATH = Path("/usr/share/gocode")
QUEUES = range(4)
WAIT_S = 60


def needs(is_there, what):
    reason = f"needs {what}: see .ci/install-kafka-clients"
    return pytest.mark.skipif(not is_there and not os.environ.get("CI"), reason=reason)


NEEDS = {
    "kcat": needs(shutil.which("kcat"), "kcat on the PATH"),
    "sarama": needs(
        shutil.which("go") and (GOPATH / "src/github.com/Shopify/sarama").exists(), "go and sarama"
    ),
}
PYTHON = "confluent", "aiokafka", "kafka_python"


def each(*names):
    """A name may end in the Kafka version that sarama is told to speak."""
    cases = [pytest.param(name, marks=NEEDS.get(name.split("-")[0], ())) for name in names]
    return pytest.mark.parametrize("client", cases, indirect=True)


@pytest.fixture(scope="session")
def sarama(tmp_path_factory):
    program = tmp_path_factory.mktemp("go") / "sarama"
    env = os.environ | {"GO111MODULE": "off", "GOPATH": str(GOPATH)}
    if "HOME" not in env:  # Go keeps its cache there.
        env["GOCACHE"] = str(program.parent / "cache")
    # Without cgo it needs no C compiler, and this old sarama then has no zstd.
    build = ["go", "build", "-o", program, PROGRAMS / "sarama.go"]
    subprocess.run(build, env=env | {"CGO_ENABLED": "0"}, check=True)
    return program


def kcat_command(action, address, options):
    names = {
        "acks": "acks",
        "codec": "compression.type",
        "instance": "group.instance.id",
        "token": "sasl.password",
        "ca": "ssl.ca.location",
    }
    settings = [f"{names[name]}={value}" for name, value in options.items() if name in names]
    if "cooperative" in options:
        settings.append("partition.assignment.strategy=cooperative-sticky")
    if "token" in options:
        settings += "security.protocol=SASL_SSL", "sasl.mechanism=PLAIN", "sasl.username=anyone"
    mode = ["-P", "-t", "t"] if action == "produce" else ["-u", "-G", "g", "t"]
    # Without -E it exits when its only gateway is away.
    return ["kcat", "-E", "-b", address, *(f"-X{setting}" for setting in settings), *mode]


class Program:
    """A running client. `lines` is what it has printed."""

    def __init__(self, processes, name, command):
        self._output = processes.new_log(f"{name}-output")
        with self._output.open("wb") as output, processes.new_log(name).open("wb") as log:
            self.process = processes.popen(command, stdout=output, stderr=log)

    @property
    def lines(self):
        return self._output.read_text().split("\n")[:-1]

    def write(self, values):
        self.process.stdin.write("".join(f"{value}\n" for value in values).encode())
        self.process.stdin.flush()

    async def until_printed(self, values):
        def has_printed():
            if self.process.poll():
                pytest.fail(f"the client exited with {self.process.returncode}")
            assert not Counter(values) - Counter(self.lines)
            return True

        await eventually(has_printed, WAIT_S)

    async def finish(self):
        self.process.stdin.close()
        assert await asyncio.to_thread(self.process.wait, WAIT_S) == 0

    async def stop(self):
        self.process.terminate()
        await self.finish()


class Client:
    def __init__(self, request, processes):
        self.name, _, version = request.param.partition("-")
        self._options = {"version": version} if version else {}
        self._processes = processes
        self._program = [sys.executable, PROGRAMS / "python_clients.py", self.name]
        if self.name == "sarama":
            self._program = [request.getfixturevalue("sarama")]

    def start(self, action, gateway, **options):
        pairs = [f"{name}={value}" for name, value in (self._options | options).items()]
        command = [*self._program, action, gateway.address, *pairs]
        if self.name == "kcat":
            command = kcat_command(action, gateway.address, options)
        return Program(self._processes, f"{self.name}-{action}", command)


@pytest.fixture
def client(request, processes):
    return Client(request, processes)


class Topic:
    """Topic "t" and group "g", through the SDK."""

    def __init__(self, mq):
        self.mq = mq
        self.sent = []
        self._rounds = count()

    async def create(self):
        await self.mq.admin.create_topic("t", queues=len(QUEUES))
        await self.rewind()

    async def rewind(self):
        await self.mq.admin.reset_group("g", "earliest", topic="t")

    async def send_round(self):
        """Send one message to each queue, and return them."""
        number = next(self._rounds)
        values = [f"round {number} queue {queue}" for queue in QUEUES]
        for queue in QUEUES:
            await self.mq.producer().send("t", values[queue], queue=queue)
        self.sent += values
        return values

    async def lag(self):
        return (await self.mq.admin.describe_group("g")).lag

    async def until_owned_by(self, members):
        async def is_so():
            group = await self.mq.admin.describe_group("g")
            owners = {queue.owner for queue in group.queues}
            return len(owners) == members and owners == set(group.members)

        await eventually(is_so, WAIT_S)


@pytest.fixture
def gateway(processes):
    processes.broker()
    return processes.gateway()


@pytest.fixture
async def topic(processes, gateway):
    async with connect(processes.address) as mq:
        topic = Topic(mq)
        await topic.create()
        yield topic


@each(*PYTHON, "kcat", "sarama", "sarama-0.10.2.0", "sarama-2.2.0")
async def test_every_acks_and_codec_is_stored(client, gateway, topic, take):
    cases = [{"acks": 0, "codec": "gzip"}, {"acks": 1, "codec": "snappy"}]
    cases.append({} if client.name == "sarama" else {"codec": "zstd"})
    if "version" in client._options or client.name != "sarama":  # Its 0.8 has no lz4.
        cases.append({"acks": -1, "codec": "lz4"})
    producers = [client.start("produce", gateway, **case) for case in cases]
    sent = []
    for case, producer in zip(cases, producers, strict=True):
        values = [f"{case} {number} {'shrinks ' * 30}." for number in range(10)]
        producer.write(values)
        sent += values
    for producer in producers:
        await producer.finish()
    async with topic.mq.consumer("t") as consumer:
        assert sorted(it.body.decode() for it in await take(consumer, len(sent))) == sorted(sent)
    assert await topic.lag() == len(sent)


@each("sarama")
async def test_kafka_0_8_reads_without_a_group(client, gateway, topic):
    sent = await topic.send_round()
    reader = client.start("read", gateway)
    sent += await topic.send_round()
    await reader.until_printed(sent)
    assert sorted(reader.lines) == sent


async def rebalance(client, gateway, topic, **options):
    """A member comes, both go in turn, and a third takes over. No message comes twice."""
    first = client.start("consume", gateway, **options)
    sent = await topic.send_round()
    await first.until_printed(sent)

    second = client.start("consume", gateway, **options)
    await topic.until_owned_by(2)
    shared = await topic.send_round()
    await eventually(lambda: set(shared) <= {*first.lines, *second.lines}, WAIT_S)
    assert [len(set(shared) & set(it.lines)) for it in (first, second)] == [2, 2]

    await first.stop()
    alone = await topic.send_round()
    await second.until_printed(alone)
    await second.stop()
    assert await topic.lag() == 0

    later = await topic.send_round()
    third = client.start("consume", gateway, **options)
    await third.until_printed(later)
    assert sorted(first.lines + second.lines + third.lines) == sent + shared + alone + later


@each(*PYTHON, "kcat", "sarama-0.10.2.0", "sarama-2.2.0")
async def test_an_eager_group_rebalances(client, gateway, topic):
    await rebalance(client, gateway, topic)


@each("confluent", "kafka_python", "kcat")
async def test_a_cooperative_group_rebalances(client, gateway, topic):
    await rebalance(client, gateway, topic, cooperative=True)


@each(*PYTHON, "kcat")
async def test_a_static_member_restarts_without_a_rebalance(client, gateway, topic, dial):
    protocols = dict.fromkeys(["range", "roundrobin"], subscription("t"))
    witness = Member(await dial(gateway), protocols=protocols, session_timeout_ms=120_000)
    await witness.join()
    await witness.sync()
    consumer = client.start("consume", gateway, instance="one")
    await witness.until_told(REBALANCING)
    static = Member(None)
    (static.id,) = {it.member_id for it in (await witness.join()).members} - {witness.id}
    await witness.sync({static: assignment(*QUEUES)})
    await consumer.until_printed(await topic.send_round())

    consumer.process.kill()
    sent = await topic.send_round()
    await client.start("consume", gateway, instance="one").until_printed(sent)
    assert await witness.heartbeat() == 0
    assert len((await describe(witness.client)).members) == 2


@each(*PYTHON, "kcat", "sarama-2.2.0")
async def test_clients_outlast_a_killed_gateway_and_broker(client, gateway, topic, processes):
    consumer = client.start("consume", gateway)
    producer = client.start("produce", gateway)
    produced = []
    for daemon in None, gateway, processes.brokers[0]:
        if daemon is not None:
            daemon.kill()
            if daemon is gateway:
                await topic.send_round()
            daemon.start()
        produced.append(f"after {len(produced)} restarts")
        producer.write(produced[-1:])
        if client.name != "kcat":  # It reports no deliveries, and reads its input in blocks.
            await producer.until_printed(["sent"] * len(produced))
        await consumer.until_printed(await topic.send_round())
    await producer.finish()
    await consumer.until_printed(produced + topic.sent)


@each(*PYTHON, "kcat", "sarama-2.2.0")
async def test_a_running_consumer_follows_a_reset(client, gateway, topic):
    sent = await topic.send_round()
    consumer = client.start("consume", gateway)
    await consumer.until_printed(sent)
    await topic.rewind()
    await consumer.until_printed(sent * 2)


@each(*PYTHON, "kcat", "sarama-2.2.0")
async def test_sasl_plain_over_tls(client, processes, tmp_path):
    credentials = Credentials(tmp_path, tls=True)
    token = credentials.token("team", produce=["t"], consume=["t"], groups=["g"])
    processes.namesrv(**credentials.namesrv())
    processes.broker(**credentials.broker())
    settings = credentials.broker()
    del settings["auth_file"]
    gateway = processes.gateway(**settings)
    async with connect(processes.address, **credentials.client()) as mq:
        await Topic(mq).create()
    login = {"token": token, "ca": credentials.ca_file}
    consumer = client.start("consume", gateway, **login)
    producer = client.start("produce", gateway, **login)
    producer.write(["secret"])
    await producer.finish()
    await consumer.until_printed(["secret"])
