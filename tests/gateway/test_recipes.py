"""What the docs tell a user to run."""

import asyncio
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.kafka_wire import batch_of

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not shutil.which("kcat"), reason="kcat is not installed")
async def test_the_kcat_recipe_copies_a_topic_to_another_cluster(gateway, dial, processes, mq):
    await mq.admin.create_topic("orders", queues=12)
    source = await dial(gateway)
    sent = {
        queue: [
            {"key": b"k%d" % n, "value": bytes(range(256)), "timestamp": 1000 + queue + n}
            | {"headers": [("h", b"\xff\0")]}
            for n in range(5)
        ]
        for queue in (0, 5, 11)
    }
    for queue, records in sent.items():
        await source.produce("orders", batch_of(records), partition=queue)

    processes.broker()
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    (recipe,) = re.findall(r"### Copying from Kafka\s+```sh\n(.*?)```", page, re.DOTALL)
    script = recipe.replace("kafka:9092", gateway.address)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = processes.popen(["bash", "-ec", script], env={"PATH": path})
    _output, errors = await asyncio.to_thread(shell.communicate, timeout=30)
    assert shell.returncode == 0, errors

    copy = await dial(processes.gateway())
    for queue in range(12):
        copied = [
            {name: getattr(record, name) for name in ("key", "value", "timestamp", "headers")}
            for record in await copy.read_all("orders", queue)
        ]
        assert copied == sent.get(queue, [])


def test_the_fixture_adds_no_warning_to_a_users_report(processes):
    (processes.folder / "pytest.ini").write_text("[pytest]\n")
    (processes.folder / "test_user.py").write_text(
        "from confluent_kafka import Producer\n"
        "def test_it(keelmq_kafka):\n"
        "    assert Producer({'bootstrap.servers': keelmq_kafka}).list_topics(timeout=20).brokers\n"
    )
    run = processes.popen([sys.executable, "-m", "pytest", "-s", "test_user.py"])
    report = b"".join(run.communicate(timeout=60)).decode()
    assert "1 passed" in report
    assert "is deprecated" not in report
