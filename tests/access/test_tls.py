"""TLS on both event loops, and a replicated cluster with TLS and tokens."""

import asyncio
import logging
import os

import pytest
import trustme
import uvloop

from keelmq.client import PermissionDenied, Unauthenticated, Unavailable, blocking, connect
from keelmq.protocol.addresses import split_address
from keelmq.protocol.commands.link import Ping
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.limits import MAX_BODY_BYTES, MAX_UNANSWERED_REQUESTS
from keelmq.protocol.rpc.dial import NAMESRV
from support import Cluster
from support.groups import Group, Load
from support.waiting import eventually
from support.wire import Wire, dial_as

pytestmark = pytest.mark.usefixtures("no_unexpected_failures")


@pytest.fixture(params=[asyncio, uvloop], ids=["asyncio", "uvloop"])
def on_each_loop(request, tmp_path):
    """Runs `scenario(cluster)`, with no servers started."""

    async def with_cluster(scenario):
        cluster = Cluster(tmp_path)
        try:
            await scenario(cluster)
        finally:
            await cluster.close()

    return lambda scenario: request.param.run(with_cluster(scenario))


@pytest.mark.slow
def test_large_messages_floods_and_restarts(on_each_loop, certified, take):
    async def scenario(cluster):
        await certified.start(cluster)
        bodies = [os.urandom(MAX_BODY_BYTES), b"", os.urandom(MAX_BODY_BYTES - 1)]
        async with connect(cluster.address, **certified.client()) as mq:
            await asyncio.gather(*(mq.producer().send("t", it, queue=0) for it in bodies))
            await cluster.restart(cluster.namesrv)
            await cluster.restart(cluster.broker)
            async with mq.consumer("t") as consumer:
                assert [it.body for it in await take(consumer, 3)] == bodies

        # So many that the broker stops reading, and must start again.
        wire = await Wire.to(cluster.broker, credentials=certified)
        topic_id = await wire.create()
        pulls = [wire.pull(topic_id, wait_ms=50) for _ in range(MAX_UNANSWERED_REQUESTS + 300)]
        assert not any(reply.queues for reply, _ in await asyncio.gather(*pulls))
        wire.connection.close()

    on_each_loop(scenario)


def test_each_mismatch_is_named(on_each_loop, certified, tmp_path):
    async def scenario(cluster):
        secure = await cluster.add_namesrv(**certified.namesrv())
        plain = await cluster.add_namesrv()
        misnamed = await cluster.add_namesrv(tls_cert=certified.certificate("other.test"))
        trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
        for server, tls, cause in [
            (secure, False, "speaks only TLS"),
            (plain, certified.ca_file, "may not be using it"),
            (secure, True, "certificate is not trusted"),
            (secure, tmp_path / "other.pem", "certificate is not trusted"),
            (misnamed, certified.tls, "not trusted .*mismatch"),
        ]:
            with pytest.raises(Unavailable, match=cause):
                await connect(server.address, token=certified.root, tls=tls)
        with pytest.raises(Unauthenticated, match="token is unknown"):
            await connect(secure.address, token="guess", tls=certified.tls)

    on_each_loop(scenario)


def test_stalled_handshakes_are_bounded_and_keep_nobody_out(on_each_loop, certified, monkeypatch):
    monkeypatch.setattr("keelmq.daemon.server._MAX_HANDSHAKES", 4)
    monkeypatch.setattr("keelmq.daemon.server._HANDSHAKE_GRACE_S", 0.2)

    async def scenario(cluster):
        address = (await cluster.add_namesrv(**certified.namesrv())).address
        stalled = [await asyncio.open_connection(*split_address(address)) for _ in range(4)]
        stalled[1][1].write(b"\x16\x03")
        (await dial_as(certified, address, NAMESRV)).close()
        async with asyncio.timeout(5):  # sooner than the time for a handshake
            assert await stalled[0][0].read() == b""
        monkeypatch.setattr("keelmq.daemon.server.HELLO_TICKS", 0.1)
        for start in b"", b"\x16\x03":
            stalled.append(await asyncio.open_connection(*split_address(address)))
            stalled[-1][1].write(start)
            async with asyncio.timeout(5):
                assert await stalled[-1][0].read() == b""
        for _, writer in stalled:
            writer.close()

    on_each_loop(scenario)


async def test_a_certificate_is_renewed_in_place(quick_ticks, empty_cluster, certified, caplog):
    caplog.set_level(logging.INFO)
    settings = certified.namesrv()
    address = (await empty_cluster.add_namesrv(**settings)).address
    earlier = await dial_as(certified, address, NAMESRV)
    settings["tls_cert"].write_text("half a file")
    await eventually(lambda: "keeping the certificate" in caplog.text)
    (await dial_as(certified, address, NAMESRV)).close()

    certified.authority = trustme.CA()
    certified.certificate(split_address(address)[0])
    await eventually(lambda: "read the certificate" in caplog.text)
    with pytest.raises(Unavailable, match="not trusted"):
        await dial_as(certified, address, NAMESRV)
    certified.authority.configure_trust(certified.tls)
    (await dial_as(certified, address, NAMESRV)).close()
    await earlier.call(Ping(), timeout_s=20)
    earlier.close()


async def test_bad_files_stop_a_start(empty_cluster, certified):
    own, other = certified.certificate("a.test"), certified.certificate("b.test")
    for settings, cause in [
        ({"tls_key": own}, "needs --tls-cert"),
        ({"tls_cert": own, "tls_key": other}, "mismatch"),
        ({"tls_cert": certified.auth_file}, "not PEM"),
        ({"tls_cert": own.with_name("missing")}, "No such file"),
        ({"auth_file": own}, "not valid TOML"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            await empty_cluster.add_namesrv(**settings)
    await empty_cluster.add_namesrv()
    with pytest.raises(InvalidArgument, match="needs --token-file"):
        await empty_cluster.add_broker(auth_file=certified.auth_file)


@pytest.mark.slow
async def test_a_raft_cluster_with_tls_and_tokens_fails_over(processes, certified):
    certified.token("reader", consume=["*"])
    processes.namesrv(**certified.namesrv())
    group = Group(processes, credentials=certified)
    first = await group.settled()
    async with connect(processes.address, **certified.client()) as mq, Load(mq) as load:
        first.kill()
        await load.progress()
        first.start()
        await group.until_in_sync([0, 1, 2])
        await group.transfer(first)
        await load.progress()
    await group.check_logs_equal()

    def use_blocking_clients():
        with blocking.connect(processes.address, **certified.client()) as mq:
            mq.producer().send("t", b"secret")
        with blocking.connect(processes.address, **certified.client("reader")) as mq:
            with mq.consumer("t") as consumer:
                assert [it.body for it in consumer.poll(timeout=30)] == [b"secret"]
            with pytest.raises(PermissionDenied):
                mq.producer().send("t", b"forged")

    await asyncio.to_thread(use_blocking_clients)
    flags = "--token-file", certified.token_file("reader"), "--tls-ca", certified.ca_file
    read = processes.run("consume", "t", "--count=1", *flags, env={"KEELMQ_TOKEN": "outdone"})
    assert read.stdout == b"secret\n"
    logs = "".join(path.read_text() for path in processes.folder.glob("*.log"))
    assert "Traceback" not in logs
    assert [name for name, token in certified.tokens.items() if token in logs] == []
