"""Tokens, TLS, who may listen where, and how gateways find each other."""

import struct

import pytest
from kafka import errors
from kafka.protocol.metadata import ApiVersionsRequest, MetadataRequest
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest

from keelmq.client import InvalidArgument, PermissionDenied, connect
from keelmq.gateway import tenants
from keelmq.protocol.addresses import split_address
from support.credentials import Credentials
from support.kafka_wire import KafkaClient, batch_of, build, records_in
from support.loopback import own_host
from support.scraping import HTTP, get, scrape
from support.waiting import eventually

DENIED = errors.TopicAuthorizationFailedError.errno


@pytest.fixture
async def guarded(empty_cluster, tmp_path):
    credentials = Credentials(tmp_path, tls=True)
    credentials.token("team", produce=["ours"], consume=["ours", "read"])
    credentials.token("writer", produce=["ours"])
    await credentials.start(empty_cluster)
    async with connect(empty_cluster.address, **credentials.client()) as mq:
        for topic in "ours", "read", "theirs":
            await mq.producer().send(topic, topic, queue=0)
    return credentials


@pytest.fixture
def add_gateway(guarded, empty_cluster):
    async def add_gateway(**settings):
        own = guarded.namesrv()
        settings = {"listen": own["listen"], "tls_cert": own["tls_cert"]} | settings
        return await empty_cluster.add_gateway(tls_ca=guarded.ca_file, **settings)

    return add_gateway


@pytest.fixture
def log_in(guarded, dial):
    async def log_in(gateway, name):
        client = await dial(gateway, tls=guarded.tls)
        assert (await client.log_in(guarded.tokens[name])).error_code == 0
        return client

    return log_in


async def test_a_password_is_a_token_with_its_own_rights(add_gateway, log_in):
    gateway = await add_gateway()
    team, writer = await log_in(gateway, "team"), await log_in(gateway, "writer")
    listed = await team.ask(MetadataRequest, topics=None)
    assert [topic.name for topic in listed.topics] == ["ours", "read"]
    named = await team.ask(MetadataRequest, topics=[{"name": "read"}, {"name": "theirs"}])
    assert [topic.error_code for topic in named.topics] == [0, DENIED]
    sent = [await team.produce(it, batch_of([b"x"])) for it in ("ours", "read", "theirs")]
    assert [answer.error_code for answer in sent] == [0, DENIED, DENIED]
    parts = await team.fetch({("theirs", 0): 0, ("read", 0): 0})
    assert [(it.error_code, len(records_in(it.records))) for it in parts.values()] == [
        (DENIED, 0),
        (0, 1),
    ]
    assert (await writer.fetch({("ours", 0): 0}))["ours", 0].error_code == DENIED


async def test_without_a_known_token_only_the_versions_are_told(add_gateway, guarded, dial, caplog):
    gateway = await add_gateway()

    async def connected():
        client = await dial(gateway, tls=guarded.tls)
        assert (await client.ask(ApiVersionsRequest)).error_code == 0
        return client

    client = await connected()
    client.send(build(MetadataRequest, topics=None))
    assert await client.is_closed()
    assert "use SASL/PLAIN" in caplog.text
    for password in "guess", "", "a\0b":
        client = await connected()
        assert (
            await client.log_in(password)
        ).error_code == errors.SaslAuthenticationFailedError.errno
        assert await client.is_closed()
    client = await connected()
    refused = await client.ask(SaslHandshakeRequest, mechanism="SCRAM-SHA-256")
    assert (refused.error_code, refused.mechanisms) == (
        errors.UnsupportedSaslMechanismError.errno,
        ["PLAIN"],
    )
    client = await connected()
    early = await client.ask(SaslAuthenticateRequest, auth_bytes=b"\0a\0" + guarded.root.encode())
    assert early.error_code == errors.IllegalSaslStateError.errno
    client = await dial(gateway)
    client.send(build(ApiVersionsRequest))
    assert (await client.reader.read())[:1] in (b"", b"\x15")  # That would be TLS's alert.
    assert guarded.root not in caplog.text


@pytest.mark.parametrize("version", [None, 0, 1])
async def test_old_clients_log_in_too(add_gateway, guarded, dial, version):
    client = await dial(await add_gateway(), tls=guarded.tls)
    message = b"\0anyone\0" + guarded.root.encode()
    await client.ask(SaslHandshakeRequest, int(version is not None), mechanism="PLAIN")
    if version is None:
        client.writer.write(struct.pack(">i", len(message)) + message)
        assert await client.read_frame() == b""
    else:
        await client.ask(SaslAuthenticateRequest, version, auth_bytes=message)
    assert len((await client.ask(MetadataRequest, topics=None)).topics) == 3


@pytest.mark.slow
async def test_a_revoked_token_loses_its_connections(add_gateway, log_in, guarded, dial):
    gateway = await add_gateway()
    client = await log_in(gateway, "team")
    guarded.revoke("team")

    async def fetch_once():
        await client.fetch({("ours", 0): 1})

    with pytest.raises((EOFError, ConnectionError)):
        await eventually(fetch_once)

    async def is_refused():
        return (
            await (await dial(gateway, tls=guarded.tls)).log_in(guarded.tokens["team"])
        ).error_code

    await eventually(is_refused)


async def test_an_unused_token_makes_room_for_another(add_gateway, log_in, monkeypatch):
    monkeypatch.setattr(tenants, "MAX_TENANTS", 1)
    gateway = await add_gateway()
    first = await log_in(gateway, "team")
    with pytest.raises((EOFError, ConnectionError)):
        await log_in(gateway, "writer")
    first.close()
    await eventually(lambda: not gateway.server.connections)
    await log_in(gateway, "writer")


async def test_only_the_clusters_token_lists_a_gateway(add_gateway, log_in, guarded):
    with pytest.raises(PermissionDenied, match="cluster's own token"):
        await add_gateway(token_file=guarded.token_file("root"))
    apart = await add_gateway()
    await add_gateway(token_file=guarded.token_file("brokers"))
    listed = await add_gateway(token_file=guarded.token_file("brokers"))
    for gateway, count in (apart, 1), (listed, 2):
        client = await log_in(gateway, "team")
        assert len((await client.ask(MetadataRequest, topics=[])).brokers) == count


async def test_beyond_loopback_an_open_cluster_needs_consent(cluster):
    with pytest.raises(InvalidArgument, match="--allow-anonymous"):
        await cluster.add_gateway(listen="0.0.0.0:0")
    with pytest.raises(InvalidArgument, match="--allow-anonymous"):
        await cluster.add_gateway(http_listen="0.0.0.0:0")


async def test_gateways_share_the_partitions_and_drop_one_that_stops(kafka, cluster, dial):
    second = await cluster.add_gateway()

    async def leaders(client):
        answer = await client.ask(MetadataRequest, topics=[{"name": "t"}])
        ports = {broker.node_id: broker.port for broker in answer.brokers}
        return [ports[partition.leader_id] for partition in answer.topics[0].partitions]

    async def are(*gateways):
        return set(await leaders(kafka)) == {split_address(it.address)[1] for it in gateways}

    await eventually(lambda: are(*cluster.gateways))
    assert await leaders(kafka) == await leaders(await dial(second))
    await cluster.stop(second)
    await eventually(lambda: are(cluster.gateways[0]))


async def test_each_listener_tells_its_own_networks_addresses(cluster):
    listen = [f"{own_host()}:0", "localhost:0"]
    gateway = await cluster.add_gateway(listen=listen, advertise=["inside:1", "outside:2"])
    for address, told in zip(
        gateway.server.addresses, [("inside", 1), ("outside", 2)], strict=True
    ):
        client = await KafkaClient.connect(address)
        (broker,) = (await client.ask(MetadataRequest, topics=[])).brokers
        client.close()
        assert (broker.host, broker.port) == told
    with pytest.raises(ValueError, match="one address for each"):
        await cluster.add_gateway(advertise=["a:1", "b:2"])


async def test_metrics_and_health(cluster, mq, dial):
    await mq.admin.create_topic("t")
    gateway = await cluster.add_gateway(**HTTP)
    client = await dial(gateway)
    await client.produce("t", batch_of([b"a", b"b", b"c"]))
    await client.produce("t", b"nonsense")
    await client.read_all("t", offset=1)
    metrics = await scrape(gateway.http_address)
    assert metrics.by("direction", "gateway_messages_total") == {"produced": 3, "fetched": 2}
    assert metrics("gateway_refusals_total", cause="batch") == 1
    assert metrics("request_seconds_count", command="Produce") == 2
    assert (metrics("connections"), metrics("gateway_unsent_bytes"), metrics("ready")) == (1, 0, 1)

    async def is_unready():
        return await get(gateway.http_address, "/readyz") == (503, "no NameServer answers\n")

    await cluster.stop(cluster.namesrv)
    await eventually(is_unready)
    assert (await get(gateway.http_address, "/healthz"))[0] == 200
    assert (await client.produce("t", batch_of([b"d"]))).base_offset == 3
