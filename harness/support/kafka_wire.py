"""A Kafka client that sends single requests, in any version, for tests of the gateway.

Its records come from kafka-python's codec, which is not the one that the gateway uses.
"""

import asyncio
import struct

from kafka.protocol.consumer import FetchRequest
from kafka.protocol.producer import ProduceRequest
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest
from kafka.record.memory_records import MemoryRecords, MemoryRecordsBuilder

from keelmq.gateway.kafka.apis import LATEST_VERSIONS
from keelmq.protocol.addresses import split_address

CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}


def build(kind, **fields):
    """Make a request, whose nested structures are given as dicts."""
    for name, value in fields.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            nested = getattr(kind, kind.fields[name].type_str)
            fields[name] = [build(nested, **item) for item in value]
    return kind(**fields)


def frame_of(request, version=None, correlation_id=1, client_id="test"):
    request.API_VERSION = LATEST_VERSIONS[type(request)] if version is None else version
    request.with_header(correlation_id, client_id)
    return request.encode(header=True, framed=True)


def batch_of(records, *, magic=2, codec="none", producer=(-1, -1, -1)):
    """A record is its value, or a dict that may have `value`, `key`, `headers` and `timestamp`.

    `producer` is an idempotent producer's id, epoch and first sequence.
    """
    producer_id, epoch, sequence = producer
    numbers = {"producer_id": producer_id, "producer_epoch": epoch, "base_sequence": sequence}
    builder = MemoryRecordsBuilder(magic, CODECS[codec], 1 << 30, **numbers)
    for record in records:
        fields = record if isinstance(record, dict) else {"value": record}
        builder.append(**{"timestamp": 1000, "key": None, "value": b"", "headers": []} | fields)
    builder.close()
    return bytes(builder.buffer())


def records_in(data):
    batches = MemoryRecords(bytes(data))
    records = []
    while (batch := batches.next_batch()) is not None:
        assert batch.validate_crc()
        records += batch
    return records


def produce_request(topic, batch, *, partition=0, acks=-1, timeout_ms=20_000, **fields):
    topics = [{"name": topic, "partition_data": [{"index": partition, "records": batch}]}]
    return build(ProduceRequest, acks=acks, timeout_ms=timeout_ms, topic_data=topics, **fields)


def fetch_request(offsets, *, partition_bytes=1 << 20, **fields):
    """`offsets` has an offset for each topic and partition."""
    topics = {}
    for (topic, partition), offset in offsets.items():
        asked = {"partition": partition, "fetch_offset": offset}
        topics.setdefault(topic, []).append(asked | {"partition_max_bytes": partition_bytes})
    listed = [{"topic": topic, "partitions": asked} for topic, asked in topics.items()]
    return build(FetchRequest, topics=listed, **{"max_wait_ms": 50, "min_bytes": 1} | fields)


class KafkaClient:
    """One connection. Requests have the gateway's latest version unless another is given."""

    @classmethod
    async def connect(cls, address, *, tls=None, client_id="test"):
        client = cls()
        client.reader, client.writer = await asyncio.open_connection(
            *split_address(address), ssl=tls
        )
        client._client_id = client_id
        client._sent = []
        return client

    def send(self, request, version=None):
        """Send without waiting. `receive` returns the responses in order."""
        self.writer.write(frame_of(request, version, len(self._sent), self._client_id))
        if request.expect_response():
            self._sent.append(request)

    async def receive(self):
        header = self._sent.pop(0).header
        response = header.get_response_class().decode(await self.read_frame(), header=True)
        assert response.header.correlation_id == header.correlation_id
        return response

    async def read_frame(self):
        async with asyncio.timeout(30):
            (size,) = struct.unpack(">i", await self.reader.readexactly(4))
            return await self.reader.readexactly(size)

    async def call(self, request, version=None):
        self.send(request, version)
        return await self.receive()

    async def ask(self, kind, version=None, **fields):
        return await self.call(build(kind, **fields), version)

    async def produce(self, topic, batch, version=None, **options):
        """Return the one partition's response."""
        response = await self.call(produce_request(topic, batch, **options), version)
        return response.responses[0].partition_responses[0]

    async def fetch(self, offsets, version=None, **options):
        """Return the responses, by topic and partition."""
        response = await self.call(fetch_request(offsets, **options), version)
        return {
            (topic.topic, partition.partition_index): partition
            for topic in response.responses
            for partition in topic.partitions
        }

    async def read_all(self, topic, partition=0, offset=0, version=None, **options):
        records = []
        while True:
            (part,) = (await self.fetch({(topic, partition): offset}, version, **options)).values()
            assert part.error_code == 0
            records += records_in(part.records)
            offset = records[-1].offset + 1 if records else offset
            if offset == part.high_watermark:
                return records

    async def log_in(self, token):
        assert (await self.ask(SaslHandshakeRequest, mechanism="PLAIN")).error_code == 0
        return await self.ask(SaslAuthenticateRequest, auth_bytes=f"\0anyone\0{token}".encode())

    async def is_closed(self):
        """Wait until the gateway sends something, or closes the connection."""
        try:
            async with asyncio.timeout(20):
                return not await self.reader.read(1)
        except ConnectionError:
            return True

    def close(self):
        self.writer.transport.abort()
