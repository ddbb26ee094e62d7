"""The processes of a run."""

import asyncio
import hashlib
import signal
import subprocess
import sys
from pathlib import Path
from time import monotonic

from chaos import network
from support.waiting import eventually, eventually_blocking

MAIN = "broker-a"  # This is a Raft group.
NODES = range(5)
SECOND = "broker-b"  # This is one broker, so a fault there stops a whole broker group.
SECOND_NODE = 5
CLIENTS = range(4)
TOPIC = "chaos"
QUEUES = 8
READERS = "readers"  # This group polls every message and dead letter.
WORKERS = "workers"  # This one runs a handler on the jobs.
DEAD_LETTERS = f"{WORKERS}.dlq"
POOL = "pool"  # This shared group does the jobs too.
POOL_DEAD_LETTERS = f"{POOL}.dlq"
NAMESRVS = [f"{network.HUB}:{port}" for port in (9876, 9877)]
GATEWAYS = {node: f"{network.host_of(node)}:9092" for node in (6, 7)}
KAFKA_TOPIC = "chaos-kafka"  # This is all on the Raft group.
KAFKA_QUEUES = 4
KAFKA_READERS = "kafka-readers"
KAFKA_MEMBERS = ("kafka-member-0", "kafka-member-1")
_STATUS_EVERY_S = 0.1
_KEELMQ = [sys.executable, "-m", "keelmq.cli"]


class Process:
    """One program across its restarts. A client is told how often it has been started."""

    def __init__(self, name, command, logs):
        self.name = name
        self.started_at = None
        self._command = command
        self._log = logs / f"{name}.log"
        self._lives = 0
        self._popen = None
        self._log.write_bytes(b"")

    def start(self):
        self._lives += 1
        self.started_at = monotonic()
        command = [part.replace("{life}", str(self._lives)) for part in self._command]
        with self._log.open("ab") as log:
            # Linux shares the CPU out by session, so in one they would starve beside other jobs.
            self._popen = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def replace_flag(self, name, flag):
        """This holds from the next start on."""
        self._command = [flag if part.startswith(name) else part for part in self._command]

    def wait_ready(self):
        eventually_blocking(lambda: self._log.read_text().count(" ready on ") == self._lives, 60)

    def kill(self):
        self.check_alive()
        popen = self._popen
        self._popen = None
        popen.kill()
        assert popen.wait(10) == -signal.SIGKILL, f"{self.name} was not killed"

    async def stop(self):
        self.check_alive()
        popen = self._popen
        self._popen = None
        popen.terminate()
        assert await asyncio.to_thread(popen.wait, 60) == 0, f"{self.name} failed: see {self._log}"

    def signal(self, number):
        self._popen.send_signal(number)

    @property
    def is_frozen(self):
        return Path(f"/proc/{self._popen.pid}/stat").read_text().rpartition(") ")[2][0] == "T"

    def check_alive(self):
        ended = self._popen is not None and self._popen.poll() is not None
        assert not ended, f"{self.name} ended by itself: see {self._log}"


class Hosts:
    def __init__(self, scratch, logs, timing):
        self._scratch = scratch
        self._logs = logs
        self._timing = timing
        self.histories = scratch / "histories"
        self.histories.mkdir()
        self.kafka_histories = scratch / "kafka-histories"
        self.kafka_histories.mkdir()
        self.closing = scratch / "closing"  # Once this file exists, clients begin no long wait.
        self.nameservers = [
            Process(
                f"namesrv-{number}",
                [*_KEELMQ, "namesrv", f"--listen={address}", "--allow-anonymous"],
                logs,
            )
            for number, address in enumerate(NAMESRVS)
        ]
        self.brokers = [
            Process(f"broker-{node}", self._broker_command(node), logs)
            for node in (*NODES, SECOND_NODE)
        ]
        self.gateways = [
            Process(f"gateway-{node}", _gateway_command(node), logs) for node in GATEWAYS
        ]
        self.nodes = [*self.brokers, *self.gateways]  # A node's number is its index here.
        self.clients = []
        self.kafka_clients = []

    def start_clients(self, rate):
        settings = [str(rate / len(CLIENTS)), str(self._timing.long_wait_s), str(self.closing)]
        client = [sys.executable, "-m", "chaos.client", str(self.histories)]
        self.clients = [
            Process(f"client-{number}", [*client, f"{number}.{{life}}", *settings], self._logs)
            for number in CLIENTS
        ]
        self.kafka_clients = [
            self._kafka_client("kafka-producer", str(rate / len(CLIENTS))),
            *map(self._kafka_client, KAFKA_MEMBERS),
        ]
        for process in self.all_clients:
            process.start()
        for process in self.all_clients:
            process.wait_ready()

    @property
    def all_clients(self):
        return [*self.clients, *self.kafka_clients]

    def data_of(self, node):
        return self._scratch / f"data-{node}"

    def check_alive(self):
        for process in (*self.nameservers, *self.nodes, *self.all_clients):
            process.check_alive()

    def log_digests(self):
        """Hash the part that all replicas have. They are frozen first, since retention goes on."""
        replicas = [self.brokers[node] for node in NODES]
        for replica in replicas:
            replica.signal(signal.SIGSTOP)
        eventually_blocking(lambda: all(replica.is_frozen for replica in replicas))
        logs = [sorted((self.data_of(node) / "commitlog").iterdir()) for node in NODES]
        start = max(int(paths[0].name) for paths in logs)
        end = min(int(paths[-1].name) + paths[-1].stat().st_size for paths in logs)
        assert start < end, "the replicas' logs have nothing in common"
        return [_digest(paths, start, end) for paths in logs]

    def _kafka_client(self, name, *settings):
        client = [sys.executable, "-m", "chaos.kafka_client", str(self.kafka_histories / name)]
        return Process(name, [*client, *settings], self._logs)

    def _broker_command(self, node):
        if node == SECOND_NODE:
            own = [f"--name={SECOND}", f"--retention-time={self._timing.second_retention_s}s"]
        else:
            peers = ",".join(f"{peer}={network.host_of(peer)}:10911" for peer in NODES)
            own = [f"--name={MAIN}", f"--retention-time={self._timing.main_retention_s}s"]
            own += [f"--id={node}", "--replication=raft", f"--peers={peers}"]
        return [
            *network.inside(node),
            *_KEELMQ,
            "broker",
            f"--data={self.data_of(node)}",
            f"--listen={network.host_of(node)}:10911",
            f"--namesrv={','.join(NAMESRVS)}",
            "--allow-anonymous",
            "--segment-size=8MiB",
            *own,
        ]


def _gateway_command(node):
    flags = f"--listen={GATEWAYS[node]}", f"--namesrv={','.join(NAMESRVS)}", "--allow-anonymous"
    return [*network.inside(node), *_KEELMQ, "gateway", *flags]


def _digest(segments, start, end):
    digest = hashlib.sha256()
    for path in segments:
        if start <= (position := int(path.name)) < end:
            digest.update(path.name.encode() + path.read_bytes()[: end - position])
    return digest.hexdigest()


async def healthy(admin, *, level=False):
    """Return the Raft leader once every replica follows it, or with `level` has its whole log."""

    async def status_of_leader():
        await asyncio.sleep(_STATUS_EVERY_S)
        everyone = (await admin.cluster_status()).brokers
        assert any(broker.name == SECOND and broker.leader for broker in everyone), everyone
        brokers = [broker for broker in everyone if broker.name == MAIN]
        assert len(brokers) == len(NODES) and all(broker.in_sync for broker in brokers), brokers
        assert (
            not level
            or len({end for broker in brokers for end in (broker.log_end, broker.flushed)}) == 1
        )
        return next((broker for broker in brokers if broker.leader), None)

    return (await eventually(status_of_leader, 60)).id
