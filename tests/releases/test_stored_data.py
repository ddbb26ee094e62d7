"""What a release stored opens whole."""

import asyncio
import json

import pytest

from keelmq.client import PermissionDenied, blocking
from support import eventually_blocking
from support.archives import SMALL_LOG

from .marks import USES_A_RELEASE
from .unfinished_work import assert_goes_on, assert_whole
from .writer import Writer

pytestmark = USES_A_RELEASE


def verify(processes, data):
    verdict = json.loads(processes.run("store", "verify", data, "--json").stdout)
    assert verdict["ok"], verdict
    return verdict


def test_a_folder_that_the_release_was_killed_on_opens_whole(old, new):
    address = new.namesrv().address
    released = old.broker(namesrv=address, segment_size="8KiB", test_clock=True)
    left = old.run_program("leave_work", address)
    writer = Writer(old, address, "stream")
    writer.wait_for_progress()
    released.kill()
    assert verify(new, released.data)["segments"] >= 4

    broker = new.take_over(released)
    # The writer is still retrying what was in flight, and none of that may be stored twice.
    writer.wait_for_progress()
    writer.stop()
    writer.assert_stored_once(new)
    asyncio.run(assert_whole(address, left))
    asyncio.run(assert_goes_on(address, broker.address, left))
    assert broker.stop() == 0
    verify(new, broker.data)


def test_the_releases_tokens_keep_their_rights(old, new, tmp_path):
    auth_file, token_file = tmp_path / "auth.toml", tmp_path / "brokers.token"

    def create(*arguments):
        return old.run("token", "create", *arguments, f"--auth-file={auth_file}").stdout

    token_file.write_bytes(create("brokers", "--cluster"))
    token = create("shop", "--produce=orders", "--admin=orders").decode().strip()
    new.namesrv(auth_file=auth_file)
    new.broker(auth_file=auth_file, token_file=token_file)
    with blocking.connect(new.address, token=token) as mq:
        mq.admin.create_topic("orders", queues=1)
        assert mq.producer().send("orders", b"").offset == 0
        with pytest.raises(PermissionDenied):
            mq.admin.create_topic("other")


def test_the_releases_topics_follow_the_log_as_before(old, new):
    def start():
        return mq.admin.describe_topic("t").queues[0].start_offset

    address = new.namesrv().address
    released = old.broker(namesrv=address, **SMALL_LOG)
    with blocking.connect(address) as mq:
        mq.admin.create_topic("t", queues=1)
        for _ in range(10):
            mq.producer().send("t", bytes(1000))
        broker = new.take_over(released)
        assert (start(), mq.producer().send("t", b"").offset) == (0, 10)
        for _ in range(100):
            mq.producer().send("t", bytes(1000))
        eventually_blocking(lambda: start() > 11)
    assert broker.stop() == 0
    assert not (broker.data / "archive").exists()
    assert b"kind=archive" not in new.run("store", "dump", broker.data, "--no-payloads").stdout
    assert verify(new, broker.data)["objects"] == 0
