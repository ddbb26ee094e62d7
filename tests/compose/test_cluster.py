"""`make test-compose`. The first Compose tool found gets every test, and any others the last."""

import asyncio
import json
import os
import socket
from contextlib import closing

import aiohttp
import pytest
from confluent_kafka import Consumer, Producer

from keelmq.client import KeelError, connect
from support import eventually
from support.archives import read_numbers, send_numbered
from support.compose import (
    COMPOSE_FILE,
    Project,
    find_tools,
    own_name,
    run,
)
from support.groups import Load
from support.releases import RELEASES, archive_of

if not os.environ.get("TEST_COMPOSE"):
    pytest.skip(
        "the Compose tests need Docker and take minutes: run `make test-compose`",
        allow_module_level=True,
    )

pytestmark = pytest.mark.timeout(900)

TOOLS = find_tools()
STATELESS = {"namesrv-0", "namesrv-1", "console"}
GROUP_A, GROUP_B = ({f"broker-{group}{number}" for number in range(3)} for group in "ab")

SEND_AND_READ = """
from keelmq.client.blocking import connect

with connect() as mq:
    mq.producer().send({topic!r}, "from a container", key="k")
    with mq.consumer({topic!r}) as consumer:
        for message in consumer:
            print(message.text())
            if message.text() == "from a container":
                break
"""

# The image has kafka-python, as a part of the `kafka` extra.
SEND_AND_READ_BY_KAFKA = """
from kafka import KafkaConsumer, KafkaProducer

servers = "gateway:29092"
producer = KafkaProducer(bootstrap_servers=servers)
producer.send("by-kafka", b"from a container", partition=0).get(30)
producer.close()
consumer = KafkaConsumer(
    "by-kafka",
    bootstrap_servers=servers,
    group_id="inside",
    auto_offset_reset="earliest",
    consumer_timeout_ms=30_000,
)
for _ in range(2):
    print(next(consumer).value.decode())
consumer.close()
"""


@pytest.fixture(scope="module")
def shared_project(base_image):
    assert TOOLS, "install Docker and Compose"
    with closing(Project(TOOLS[0], base_image)) as project:
        project.build()
        yield project


@pytest.fixture
def project(shared_project, monkeypatch):
    shared_project.up()
    monkeypatch.setenv("KEELMQ_NAMESRV", shared_project.namesrv)
    return shared_project


@pytest.fixture(autouse=True)
def container_names_stay_on_this_machine(monkeypatch):
    resolve = socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        if host in GROUP_A | GROUP_B:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


async def check_both_sides(project, topic):
    async with connect() as mq:
        # With no time for an election: healthy has to mean ready.
        assert [it.name for it in await mq.admin.brokers() if it.leader] == ["broker-a"]
        await mq.producer().send(topic, "from the host", key="k")
        inside = await asyncio.to_thread(project.run_python, SEND_AND_READ.format(topic=topic))
        assert inside.splitlines() == ["from the host", "from a container"]
        assert await read(mq, topic, 2) == inside.splitlines()


async def read(mq, topic, count, **options):
    texts = []
    async with asyncio.timeout(30), mq.consumer(topic, **options) as consumer:
        while len(texts) < count:
            texts += [message.text() for message in await consumer.poll(count - len(texts))]
        if options:
            await consumer.commit()
    return texts


def check_both_sides_by_kafka(project):
    """Neither side can reach the other's address, so each must be told its own."""
    port = int(project.ports["KEELMQ_PORT_KAFKA"])
    servers = {"bootstrap.servers": f"127.0.0.1:{port}"}
    producer = Producer(servers)
    gateways = producer.list_topics(timeout=30).brokers.values()
    assert [(it.host, it.port) for it in gateways] == [("127.0.0.1", port)]
    producer.produce("by-kafka", "from the host", partition=0)
    assert producer.flush(30) == 0
    texts = ["from the host", "from a container"]
    assert project.run_python(SEND_AND_READ_BY_KAFKA).splitlines() == texts
    group = {"group.id": "outside", "auto.offset.reset": "earliest"}
    with closing(Consumer(servers | group)) as consumer:
        consumer.subscribe(["by-kafka"])
        assert [record.value().decode() for record in consumer.consume(2, 30)] == texts


async def leader_of_a(mq):
    status = await mq.admin.cluster_status()
    return next(
        (f"broker-a{it.id}" for it in status.brokers if it.leader and it.name == "broker-a"), None
    )


def ips(project):
    networks = (it["NetworkSettings"]["Networks"] for it in project.containers().values())
    return {it[project.network]["IPAddress"] for it in networks}


async def test_clients_on_the_host_and_in_a_container_share_a_topic(project):
    await check_both_sides(project, "greetings")


async def test_the_console_shows_the_cluster_to_the_host_under_its_own_name_only(project):
    url = f"http://127.0.0.1:{project.ports['KEELMQ_PORT_CONSOLE']}"
    async with aiohttp.ClientSession(url) as http:
        assert (await http.get("/app.js")).status == 200
        brokers = (await (await http.get("/api/cluster")).json())["brokers"]
        assert sorted(it["leader"] for it in brokers) == [False, False, True]
        assert (await http.get("/api/cluster", headers={"Host": "other.example"})).status == 403


def test_daemons_are_healthy_unprivileged_and_published_on_loopback_only(project):
    assert project.health() == dict.fromkeys(STATELESS | GROUP_A, "healthy")
    for name, container in project.containers().items():
        processes = run("docker", "top", container["Id"], "-o", "uid,pid,args").splitlines()
        assert {line.split()[0] for line in processes if "bin/keelmq " in line} == {"10001"}
        published = container["NetworkSettings"]["Ports"].values()
        assert [it["HostIp"] for bindings in published for it in bindings] == ["127.0.0.1"]
        volumes = {it["Name"].removeprefix(f"{project.name}_") for it in container["Mounts"]}
        assert volumes == ({name, "archive"} if name in GROUP_A else set())


async def test_a_killed_leader_loses_nothing_and_catches_up(project):
    async def all_in_sync():
        return [it.in_sync for it in (await mq.admin.cluster_status()).brokers] == [True] * 3

    async with connect() as mq, Load(mq) as load:
        victim = await leader_of_a(mq)
        container = project.containers()[victim]["Id"]
        await asyncio.to_thread(run, "docker", "kill", container)
        await load.progress(rounds=50)
        assert await leader_of_a(mq) in GROUP_A - {victim}
        assert project.containers()[victim]["State"]["ExitCode"] == 137
        await asyncio.to_thread(run, "docker", "start", container)
        await eventually(all_in_sync, 60)
    print(f"{sum(load.acknowledged)} messages, longest pause {load.take_longest_gap_s():.2f} s")
    await eventually(lambda: project.health()[victim] == "healthy", 60)


async def check_the_archive(project):
    """Each broker serves messages that none has in its log any more."""

    def archived_files():
        container = project.containers()["broker-a0"]["Id"]
        pattern = "/var/lib/keelmq-archive/broker-a-*/*/0/*"
        return run("docker", "exec", container, "sh", "-c", f"ls {pattern}").split()

    async with connect(project.namesrv) as mq:
        await mq.admin.create_topic("audit", queues=1, retention="forever")
        await send_numbered(mq, "audit", range(20))
        container = project.containers()["broker-a0"]["Id"]
        trim = "keelmq", "cluster", "trim", "broker-a", "--to-size=1KiB", "--yes"
        await asyncio.to_thread(run, "docker", "exec", container, *trim)
        assert archived_files()
        for number in range(3):
            await mq.admin.transfer_leader("broker-a", number)
            assert await read_numbers(mq, "audit", 20) == list(range(20))
        assert not any(it.problem for it in (await mq.admin.cluster_status()).brokers)


async def test_the_brokers_share_an_archive_and_the_image_can_reach_a_bucket(project):
    await check_the_archive(project)
    program = "from keelmq.broker.store.archive.cloud import CloudBackend; print('imported')"
    assert project.run_python(program) == "imported\n"


async def test_a_minority_is_unhealthy(project):
    containers = project.containers()
    stopped = [containers[name]["Id"] for name in ("broker-a1", "broker-a2")]

    def says(name, words):
        with pytest.raises(AssertionError, match=words):
            run("docker", "exec", containers[name]["Id"], "keelmq-healthcheck")

    run("docker", "kill", *stopped)
    try:
        await eventually(lambda: project.health()["namesrv-0"] == "unhealthy", 90)
        says("namesrv-0", "no leader has registered")
        says("broker-a0", "no leader|cannot reach")
    finally:
        project.down()


async def test_messages_and_offsets_survive_down_and_up_at_new_ips(project):
    texts = [str(number) for number in range(100)]
    async with connect() as mq:
        await mq.producer().send_batch("kept", texts)
        assert await read(mq, "kept", 40, group="readers") == texts[:40]
        old_ips, old = (
            ips(project),
            json.loads(run("docker", "network", "inspect", project.network)),
        )
        project.compose("stop")
        assert {it["State"]["ExitCode"] for it in project.containers().values()} == {0}
        project.down()
        assert project.containers() == {}

        # With its old subnet taken, the cluster's network has to get another.
        subnet = old[0]["IPAM"]["Config"][0]["Subnet"]
        run(
            "docker",
            "network",
            "create",
            f"--subnet={subnet}",
            f"--label={project.label}",
            own_name(),
        )
        project.up()
        assert ips(project).isdisjoint(old_ips)
        assert await read(mq, "kept", 60, group="readers") == texts[40:]
        await mq.producer().send("kept", "after")
        assert sorted(await read(mq, "kept", 101)) == sorted([*texts, "after"])


async def test_the_profile_adds_a_second_group(project):
    try:
        project.up("--profile", "second-group")
        assert project.health() == dict.fromkeys(STATELESS | GROUP_A | GROUP_B, "healthy")
        async with connect() as mq, Load(mq, "spread", queues=4) as load:
            queues = (await mq.admin.describe_topic(load.topic)).queues
            assert {it.broker for it in queues} == {"broker-a", "broker-b"}
            await mq.admin.create_topic("on-b", brokers=["broker-b"])
        assert project.run_python(SEND_AND_READ.format(topic="on-b")) == "from a container\n"
    finally:
        project.down()


def test_the_profile_adds_a_gateway_for_the_host_and_for_containers(project):
    try:
        project.up("--profile", "kafka")
        assert project.health() == dict.fromkeys(STATELESS | GROUP_A | {"gateway"}, "healthy")
        published = project.containers()["gateway"]["NetworkSettings"]["Ports"].values()
        assert [it["HostIp"] for bindings in published for it in bindings] == ["127.0.0.1"]
        check_both_sides_by_kafka(project)
    finally:
        project.down()


async def test_a_wrong_advertised_address_is_named_with_its_setting(shared_project, tmp_path):
    """The usual mistake: only the names on the container network."""
    project, override = shared_project, tmp_path / "override.yml"
    services = {it: {"environment": {"KEELMQ_ADVERTISE": f"{it}:10911"}} for it in GROUP_A}
    override.write_text(json.dumps({"services": services}))
    try:
        project.up("--file", override)
        assert project.run_python(SEND_AND_READ.format(topic="inside")) == "from a container\n"
        async with connect(project.namesrv) as mq:
            with pytest.raises(KeelError, match=r"at broker-a\d:10911: .* set its --advertise"):
                await mq.producer().send("inside", "from the host", timeout=2)
    finally:
        project.down()


@pytest.mark.slow
async def test_the_volumes_of_the_first_release_gain_an_archive(base_image, tmp_path):
    (tmp_path / "source.tar").write_bytes(archive_of(RELEASES[0]))
    run("tar", "-C", tmp_path, "-xf", tmp_path / "source.tar")
    with closing(Project(TOOLS[0], base_image)) as project:
        project.file = tmp_path / COMPOSE_FILE.name
        project.build()
        project.compose("up", "--detach")
        project.wait_healthy()
        async with connect(project.namesrv) as mq:
            assert {it.version for it in (await mq.admin.cluster_status()).brokers} == {"0.1.0"}
            await mq.producer().send_batch("kept", ["one", "two"])
        project.down()

        project.file = COMPOSE_FILE
        project.build()
        project.up()
        async with connect(project.namesrv) as mq:

            async def is_upgraded():
                brokers = (await mq.admin.cluster_status()).brokers
                return {it.feature_level for it in brokers} == {2}

            assert await read(mq, "kept", 2) == ["one", "two"]
            await eventually(is_upgraded)
        await check_the_archive(project)


@pytest.mark.parametrize("tool", TOOLS[1:], ids=" ".join)
async def test_another_compose_tool_starts_the_cluster(tool, base_image, monkeypatch):
    with closing(Project(tool, base_image)) as project:
        project.build()
        project.up("--profile", "kafka")
        monkeypatch.setenv("KEELMQ_NAMESRV", project.namesrv)
        await check_both_sides(project, "greetings")
        await asyncio.to_thread(check_both_sides_by_kafka, project)
        project.down()
