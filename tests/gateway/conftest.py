import pytest

from support.kafka_wire import KafkaClient


@pytest.fixture(autouse=True)
def _no_unexpected_failures(no_unexpected_failures):
    pass


@pytest.fixture
async def gateway(cluster):
    """A gateway in the test's event loop, before `cluster`."""
    return await cluster.add_gateway()


@pytest.fixture
async def dial():
    """Opens `KafkaClient`s, and closes them."""
    clients = []

    async def dial(gateway, **options):
        clients.append(await KafkaClient.connect(gateway.address, **options))
        return clients[-1]

    yield dial
    for client in clients:
        client.close()


@pytest.fixture
async def kafka(gateway, dial, mq):
    """A connection to `gateway`. The topic "t" has two partitions."""
    await mq.admin.create_topic("t", queues=2)
    return await dial(gateway)
