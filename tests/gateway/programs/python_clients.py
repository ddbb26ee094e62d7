"""Drives a Python Kafka client: `python_clients.py CLIENT ACTION ADDRESS [NAME=VALUE ...]`.

`produce` sends each line of its input to topic "t", and prints "sent" for each. `consume` prints
the values that group "g" gets, until SIGTERM. `sarama.go` does the same. Each client has its
default settings, apart from the options given.
"""

import asyncio
import signal
import ssl
import sys
import threading

stopping = threading.Event()


def say(line):
    print(line, flush=True)


def lines():
    return (line.strip().encode() for line in sys.stdin)


def confluent_settings(address, options):
    names = {"acks": "acks", "codec": "compression.type", "instance": "group.instance.id"}
    settings = {names[name]: value for name, value in options.items() if name in names}
    if "cooperative" in options:
        settings["partition.assignment.strategy"] = "cooperative-sticky"
    if "token" in options:
        settings |= {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": "anyone",
            "sasl.password": options["token"],
            "ssl.ca.location": options["ca"],
        }
    return settings | {"bootstrap.servers": address}


def confluent_produce(address, options):
    from confluent_kafka import Producer

    producer = Producer(confluent_settings(address, options))
    for line in lines():
        producer.produce("t", line, on_delivery=lambda error, _message: say(error or "sent"))
        producer.flush()


def confluent_consume(address, options):
    from confluent_kafka import Consumer

    consumer = Consumer(confluent_settings(address, options) | {"group.id": "g"})
    consumer.subscribe(["t"])
    while not stopping.is_set():
        if (message := consumer.poll(0.1)) is None:
            continue
        if message.error():
            print(message.error(), file=sys.stderr)
        else:
            say(message.value().decode())
    consumer.close()


def keyword_settings(address, options):
    """aiokafka and kafka-python name their settings alike."""
    names = {"codec": "compression_type", "instance": "group_instance_id"}
    settings = {names[name]: value for name, value in options.items() if name in names}
    if "acks" in options:
        settings["acks"] = int(options["acks"])
    if "token" in options:
        settings |= {
            "security_protocol": "SASL_SSL",
            "sasl_mechanism": "PLAIN",
            "sasl_plain_username": "anyone",
            "sasl_plain_password": options["token"],
            "ssl_context": ssl.create_default_context(cafile=options["ca"]),
        }
    return settings | {"bootstrap_servers": address}


def kafka_python_produce(address, options):
    from kafka import KafkaProducer

    producer = KafkaProducer(**keyword_settings(address, options))
    for line in lines():
        producer.send("t", line).get(60)
        say("sent")
    producer.close()


def kafka_python_consume(address, options):
    from kafka import KafkaConsumer
    from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor

    settings = keyword_settings(address, options)
    if "cooperative" in options:
        settings["partition_assignment_strategy"] = [CooperativeStickyAssignor]
    consumer = KafkaConsumer("t", group_id="g", **settings)
    while not stopping.is_set():
        for messages in consumer.poll(100).values():
            for message in messages:
                say(message.value.decode())
    consumer.close()


async def aiokafka_produce(address, options):
    from aiokafka import AIOKafkaProducer

    async with AIOKafkaProducer(**keyword_settings(address, options)) as producer:
        while line := await asyncio.to_thread(sys.stdin.readline):
            await producer.send_and_wait("t", line.strip().encode())
            say("sent")


async def aiokafka_consume(address, options):
    from aiokafka import AIOKafkaConsumer

    settings = keyword_settings(address, options)
    async with AIOKafkaConsumer("t", group_id="g", **settings) as consumer:
        while not stopping.is_set():
            for messages in (await consumer.getmany(timeout_ms=100)).values():
                for message in messages:
                    say(message.value.decode())


if __name__ == "__main__":
    client, action, address, *pairs = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    work = globals()[f"{client}_{action}"](address, dict(pair.split("=", 1) for pair in pairs))
    if work is not None:
        asyncio.run(work)
