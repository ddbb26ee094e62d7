"""The hosts of one seed, and the rules for what they may log and raise."""

import asyncio
import logging
import traceback
from contextlib import asynccontextmanager
from functools import partial
from random import Random

from keelmq import client
from keelmq.client import KeelError
from simulator.cluster.consumers import ConsumerProgram
from simulator.cluster.excuses import FLUSH_INTERVAL_S, Excuses
from simulator.cluster.hosts import Archive, BrokerGroup, Host, run_broker, run_namesrv
from simulator.cluster.kernel import Kernel
from simulator.cluster.model import Model
from simulator.cluster.network import Network
from simulator.cluster.producers import ProducerProgram
from simulator.cluster.reader_model import ReaderModel
from simulator.cluster.shared_consumers import SharedConsumerProgram
from simulator.cluster.shared_model import SharedModel

log = logging.getLogger("simulator")

NARROW_S_PER_BYTE = 8 / 1_000_000
# The faults and the operator's changes can bring these about. Any other error is a finding.
_EXPECTED_CODES = {"assignment_lost", "read_only", "unknown_topic"}
# The last refuses a retention until a new broker group has raised its feature level.
_REFUSALS = {"unknown_group", "would_lose_data", "invalid_argument", "unsupported_version"}


class World:
    """Owns the hosts and the models. The director's process, which no fault strikes, drives it."""

    def __init__(self, seed, plan):
        self.plan = plan
        self.kernel = Kernel(Random(seed))
        self.network = Network(self.kernel)
        self.excuses = Excuses(self.kernel, plan.retention_s)
        for topic, kept_s in plan.retentions_s.items():
            self.excuses.retain(topic, kept_s)
        self.model = Model(self.kernel, self.excuses)
        self.archive = Archive(self)
        self.sending = True
        self.done_sending = set()  # of processes
        self.topics = list(plan.topics)  # These have not been deleted for good.
        self.topics_made_at = 0.0
        self.director = Host(self, "director")
        self.namesrvs = [Host(self, f"namesrv-{n}", run_namesrv) for n in range(plan.namesrvs)]
        self.broker_groups = []
        for group in plan.broker_groups:
            self.add_broker_group(group)
        self.producers = [
            Host(self, f"producer-{n}", lambda host: ProducerProgram(self, host).run())
            for n in range(plan.producers)
        ]
        self.readers = [self._model_of(reader) for reader in plan.readers]
        self.consumers = {}  # the reader that each host is a member of
        for reader in self.readers:
            for n in range(reader.plan.members):
                self._add_consumer(reader, f"{reader.plan.name}-{n}")

    def _model_of(self, reader_plan):
        parts = self.kernel, self.model, self.excuses, reader_plan
        if reader_plan.is_shared:
            return SharedModel(*parts, narrow_link=self.plan.narrow_link)
        return ReaderModel(*parts)

    def _add_consumer(self, reader, name):
        program = SharedConsumerProgram if reader.plan.is_shared else ConsumerProgram
        host = Host(self, name, lambda host: program(self, reader, host).run())
        host.s_per_byte = NARROW_S_PER_BYTE if self.plan.narrow_link else 0.0
        self.consumers[host] = reader

    def add_broker_group(self, plan):
        group = BrokerGroup(plan.name, plan.mode, plan.flush)
        group.hosts += [Host(self, f"{plan.name}-{n}") for n in range(plan.replicas)]
        peers = {n: host.address for n, host in enumerate(group.hosts) if plan.mode != "none"}
        shared = {"name": plan.name, "replication": plan.mode, "peers": peers, "flush": plan.flush}
        if self.plan.has_archive:
            shared |= {"archive": Archive.location, "retention_size": self.plan.log_bytes}
        for n, host in enumerate(group.hosts):
            host.program = self.broker_program(id=n, **shared)
        self.broker_groups.append(group)
        return group

    def broker_program(self, **settings):
        usual = {
            "namesrv": [host.address for host in self.namesrvs],
            "flush_interval": FLUSH_INTERVAL_S,
            "max_replica_lag": 1,
            "segment_size": self.plan.segment_bytes,
            "retention_time": self.plan.retention_s or "168h",
        }
        return partial(run_broker, **usual | settings)

    async def connect(self, namesrvs=None):
        addresses = [host.address for host in namesrvs or self.namesrvs]
        while True:
            try:
                return await client.connect(addresses, client_id=self.kernel.running.name)
            except KeelError as error:
                self.expect(error)
                await asyncio.sleep(0.2)

    @asynccontextmanager
    async def admin(self):
        """Connect afresh, as the command line does, and pass over a failure of the block."""
        async with await self.connect() as mq:
            try:
                yield mq.admin
            except KeelError as error:
                self.note("the operator's command failed: %r", error)
                self.expect(error, also=_REFUSALS)

    async def learn_homes(self, admin, topic):
        described = await admin.describe_topic(topic)
        self.excuses.homes[topic].update((it.queue, it.broker) for it in described.queues)

    def crash_consumer(self, host, down_s=0.1):
        self.note("%s crashes", host)
        self.consumers[host].vanished(host)
        host.kill()
        self.director.process.call_later(down_s, host.start)

    async def next_acknowledgement(self):
        """Return just after a producer's next one, which is the worst moment for most faults."""
        waiter = self.director.process.create_future()
        self.model.on_acknowledged = lambda: waiter.done() or waiter.set_result(None)
        await asyncio.wait([waiter], timeout=0.5)

    def note(self, text, *arguments):
        log.info(text, *arguments)

    def expect(self, error, sent=None, also=()):
        """Fail unless a client may get this error. `sent` is the transaction that it ended."""
        if error.retriable or error.code in _EXPECTED_CODES or error.code in also:
            return
        if error.code == "corrupt_data" and "checksum" in str(error):
            if self.excuses.may_be_misread():
                return
        elif error.code == "corrupt_data" and Archive.location in str(error):
            self.kernel.fail("lost", f"{self.kernel.running.name} was told {error!r}")
        if error.code == "transaction_conflict" and self.may_forget(sent):
            return
        if error.code == "invalid_argument" and self.excuses.losses and "beyond" in str(error):
            return  # This was a commit of offsets that are lost.
        self.kernel.fail("error", f"{self.kernel.running.name} was told {error!r}")

    def may_forget(self, sent):
        return self.excuses.may_be_lost(sent.topic, None, sent.begun_at, self.kernel.now)

    def on_error(self, process, text, error):
        """A process has logged an error, or let an exception escape."""
        if process.host.is_stray and error is None:
            return
        if Archive.location in text and error is None:
            is_misread = "checksum" in text and self.excuses.may_be_misread()
            if not is_misread and f"{Archive.location} failed" not in text:
                self.kernel.fail("lost", f"{process.name}: {text}")
            return
        if text.startswith("check said") and self.excuses.losses:
            return
        if error is not None:
            log.info("%s", "".join(traceback.format_exception(error)))
            text = f"{text}: {error!r}"
        kind = "error" if error is None or isinstance(error, KeelError) else "exception"
        self.kernel.fail(kind, f"{process.name}: {text}")
