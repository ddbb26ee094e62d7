"""A broker's settings, in the units and the groups in which its code uses them."""

from dataclasses import dataclass
from typing import Self

from keelmq.broker.replication.config import ReplicationConfig
from keelmq.broker.settings import BrokerSettings
from keelmq.broker.store.options import StoreOptions
from keelmq.protocol.names import DEFAULT_CLUSTER


@dataclass(frozen=True)
class BrokerConfig:
    replication: ReplicationConfig
    store: StoreOptions
    cluster: str = DEFAULT_CLUSTER
    addresses: tuple[str, ...] = ()  # where clients reach this broker
    auto_create_topics: bool = False
    replica_read_lag_bytes: int = 0
    test_clock: bool = False
    topic_retention_ms: int | None = None  # Without it, the one that the log has noted holds.
    names_archive: bool = False  # If so, the archive is checked before anything needs it.

    @property
    def broker_group(self) -> str:
        return self.store.broker_group

    @classmethod
    def from_settings(cls, settings: BrokerSettings, addresses: list[str]) -> Self:
        replication = ReplicationConfig(
            mode=settings.replication,
            me=settings.id,
            peers=tuple(peer for peer in settings.peer_addresses if peer != settings.id),
            min_in_sync=settings.min_in_sync,
            max_lag_ms=round(settings.max_replica_lag * 1000),
            preferred=settings.preferred_leader,
            addresses=settings.peer_addresses,
            joins=settings.join,
        )
        store = StoreOptions(
            broker_group=settings.name,
            sync_flush=settings.flush == "sync",
            flush_interval_ms=round(settings.flush_interval * 1000),
            flush_bytes=settings.flush_bytes,
            segment_bytes=settings.segment_size,
            retention_ms=round(settings.retention_time * 1000),
            retention_bytes=settings.retention_size,
            min_free_bytes=settings.min_free_disk,
        )
        return cls(
            replication=replication,
            store=store,
            cluster=settings.cluster,
            addresses=tuple(addresses),
            auto_create_topics=settings.auto_create_topics,
            replica_read_lag_bytes=settings.replica_read_lag,
            test_clock=settings.test_clock,
            topic_retention_ms=settings.topic_retention_ms,
            names_archive=settings.archive is not None,
        )
