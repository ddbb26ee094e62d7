"""Shared groups through the command line, tracing and the pytest fixture."""

import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from keelmq.client import Retry, blocking, connect
from support import eventually
from support.jobs import until_counts, working


@pytest.mark.slow
def test_consume_is_a_worker_and_describe_counts_the_jobs(processes):
    def consume(*options):
        return processes.run("consume", "t", "--group=g", "--shared", *options).stdout.split()

    processes.broker()
    assert "--group" in processes.fails("consume", "t", "--shared")
    with blocking.connect(processes.address) as mq:
        mq.producer().send_batch("t", list(map(str, range(2000))))
        with mq.shared_consumer("t", group="g") as consumer:
            messages = consumer.receive(6)
            consumer.dead_letter(messages.pop(), "no")
            for _ in range(2):
                consumer.nack(messages.pop(), delay=600)
            printed = consume("--count=4")
            shown = processes.run("group", "describe", "g").stdout.decode()
            assert (
                "1,995 outstanding (1,990 ready, 3 running, 2 waiting for a retry), 1 dead."
                in shown
            )
            described = json.loads(processes.run("group", "describe", "g", "--json").stdout)
            counts = [described[name] for name in ("ready", "running", "waiting", "dead")]
            assert counts == [1990, 3, 2, 1]
            printed += consume("--exit-at-end")
            assert printed == [b"%d" % number for number in range(6, 2000)]
    assert consume("--exit-at-end") == [b"0", b"1", b"2"]


async def test_a_jobs_span_is_a_child_of_its_senders(cluster):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    async with connect(cluster.address, tracing=provider) as mq:
        transaction = await mq.producer(group="p", check=print).begin("t", "x")
        await transaction.commit()
        async with working(mq.shared_consumer("t", group="g"), lambda message: None):
            await eventually(lambda: len(exporter.get_finished_spans()) == 2)
    sent, processed = exporter.get_finished_spans()
    assert processed.parent.span_id == sent.context.span_id
    assert processed.attributes["messaging.consumer.group.name"] == "g"


async def test_the_fixture_advances_retries_and_waits_for_jobs(keelmq_cluster):
    attempts = []

    def fail_once(message):
        attempts.append(message.attempt)
        assert message.attempt > 1

    async with connect() as mq:
        await mq.producer().send("t", "x")
        async with working(
            mq.shared_consumer("t", group="g", retry=Retry(delays=[600])), fail_once
        ):
            await keelmq_cluster.wait_drained("g")
            await until_counts(mq, 0, 0, 1, 0)
            keelmq_cluster.advance(601)
            await keelmq_cluster.wait_drained("g")
            assert attempts == [1, 2]
