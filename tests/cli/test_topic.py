import json
import pty

import pytest


def topic(processes, *arguments):
    return json.loads(processes.run("topic", *arguments, "--json").stdout)


@pytest.mark.slow
def test_a_topic_is_created_grown_described_and_deleted(processes):
    processes.broker(auto_create_topics=False)
    assert "keelmq topic create" in processes.fails("produce", "orders", input=b"x\n")
    processes.run("topic", "create", "orders", "--queues=1")
    assert "case" in processes.fails("topic", "create", "Orders")
    processes.run("topic", "update", "orders", "--queues=2")
    processes.run("produce", "orders", "--queue=1", input=b"a\nb\n")

    assert "--yes" in processes.fails("topic", "delete", "orders", input=b"y\n")
    listed = {"name": "orders", "queues": 2, "brokers": ["broker-a"], "retention": "default"}
    assert topic(processes, "list") == {"topics": [listed]}
    second = {"queue": 1, "broker": "broker-a", "start_offset": 0, "end_offset": 2}
    assert topic(processes, "describe", "orders")["queues"][1] == second
    table = processes.run("topic", "describe", "orders").stdout.decode()
    assert table.splitlines()[-1].split() == ["1", "broker-a", "0", "2", "2"]

    screen, terminal = pty.openpty()
    with open(screen, "wb", buffering=0) as keyboard, open(terminal, "rb") as typed:
        keyboard.write(b"n\n")
        asked = processes.fails("topic", "delete", "orders", stdin=typed, input=None)
        assert "its 2 messages?" in asked
        keyboard.write(b"y\n")
        processes.run("topic", "delete", "orders", stdin=typed, input=None)
    assert "orders" in processes.fails("topic", "describe", "orders")


def test_an_absent_name_server_is_named(processes):
    address = processes.dead_address
    assert address in processes.fails("topic", "list", "--namesrv", address)


def test_an_error_quotes_a_name_whole(processes):
    error = processes.fails("topic", "delete", "was already here", "--yes")
    assert "'was already here' is not a valid topic name" in error
