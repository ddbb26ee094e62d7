"""Every setting of a broker, with its default."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from keelmq.daemon.server import DEFAULT_MAX_CONNECTIONS
from keelmq.daemon.settings import DaemonSettings
from keelmq.protocol.addresses import DEFAULT_NAMESRV, Address, Addresses, check_address
from keelmq.protocol.commands.replication import Mode
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.names import DEFAULT_CLUSTER, Name
from keelmq.protocol.retention import FOREVER, parse_retention, show_retention
from keelmq.protocol.text import safe_repr
from keelmq.protocol.units import GIB, KIB, Duration, Size

_BUCKET_URL = re.compile(r"(s3|gs|az)://[\w.-]+(/(?!\.\.?(/|$))[\w.=-]+)*/?", re.ASCII)
# A mistyped URL must not become a folder.
_LIKE_A_URL = re.compile(r"://|^(s3a?|gc?s|az|file|https?):", re.IGNORECASE)


def _as_written(default: str) -> Any:
    """Keep a default as text, so that help shows `1GiB`. Validation turns it into a number."""
    return default


class BareSeconds(float):
    """A duration that was given without a unit, so its writer may have meant another."""


def _mark_if_bare(given: object, parse: ValidatorFunctionWrapHandler) -> float:
    seconds: float = parse(given)
    is_bare_text = isinstance(given, str) and given.strip()[-1].isdigit()
    # A plain float has most likely been parsed once already, from text with a unit.
    return BareSeconds(seconds) if is_bare_text or isinstance(given, int | BareSeconds) else seconds


def _parse_peers(peers: object) -> list[str]:
    if isinstance(peers, dict):
        peers = [f"{peer}={address}" for peer, address in peers.items()]
    text = ",".join(map(str, peers)) if isinstance(peers, list | tuple) else str(peers)
    parsed: dict[int, str] = {}
    for entry in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text))):
        match = re.fullmatch(r"(?P<id>[0-9]{1,3})=(?P<address>.*)", entry)
        if match is None or int(match["id"]) > 255:
            raise InvalidArgument(
                f"{safe_repr(entry)} is not a peer: write an id from 0 to 255 and its address, as "
                "in 0=10.0.0.1:10911"
            )
        peer = int(match["id"])
        address = check_address(match["address"])
        if peer in parsed or address in parsed.values():
            repeated = f"the id {peer}" if peer in parsed else f"the address {address}"
            raise InvalidArgument(f"{repeated} is repeated: give each broker its own")
        parsed[peer] = address
    return [f"{peer}={address}" for peer, address in sorted(parsed.items())]


def _check_retention(given: object) -> str:
    return show_retention(parse_retention(str(given)))


def _check_archive(given: object) -> str:
    """The text is not repeated in an error, since somebody may have put a key in it."""
    text = str(given).strip() if isinstance(given, str | Path) else ""
    location = os.path.expanduser(text) if text.isprintable() else ""
    if location.startswith("~"):
        raise InvalidArgument("that home folder is unknown: write the folder's whole path")
    if not location or (_LIKE_A_URL.search(location) and not _BUCKET_URL.fullmatch(location)):
        raise InvalidArgument(
            "write a folder, or s3://, gs:// or az:// with a bucket and a prefix. Credentials and "
            "an endpoint go in the provider's environment variables"
        )
    return location


class BrokerSettings(DaemonSettings):
    data: Path = Field(description="The data folder; created if missing.")
    namesrv: Annotated[Addresses, Field(min_length=1)] = Field(
        default=[DEFAULT_NAMESRV], description="The NameServers to register with."
    )
    listen: Address = Field(default="127.0.0.1:10911", description="Where to accept connections.")
    advertise: Annotated[Addresses, Field(max_length=8)] = Field(
        default=[], description="The addresses that clients should try, if not the listening one."
    )
    cluster: Name = Field(default=DEFAULT_CLUSTER, description="The cluster that it belongs to.")
    name: Name = Field(default="broker-a", description="The name of its broker group.")
    id: int = Field(default=0, ge=0, le=255, description="Its id within the broker group.")
    replication: Mode = Field(
        default="none", description="Alone (none), master and slaves (async, sync), or Raft."
    )
    peers: Annotated[list[str], BeforeValidator(_parse_peers)] = Field(
        default=[], description="The whole group, this broker too: 0=ADDR,1=ADDR,2=ADDR."
    )
    join: bool = Field(
        default=False,
        description="Enter a Raft group by `keelmq cluster add`, in place of --peers.",
    )
    min_in_sync: int = Field(
        default=2, ge=1, description="Under sync replication, refuse sends with fewer replicas."
    )
    max_replica_lag: Annotated[Duration, Field(ge=0.5)] = Field(
        default=_as_written("10s"),
        description="A replica that has not caught up for this long is out of sync.",
    )
    replica_read_lag: Size = Field(
        default=_as_written("256MiB"),
        description="A busy leader sends consumers that are this far behind to a replica.",
    )
    preferred_leader: int | None = Field(
        default=None, description="The id that leads a Raft group whenever it can."
    )
    flush: Literal["sync", "async"] = Field(
        default="sync",
        description="Acknowledge after fsync (sync), or from the page cache (async).",
    )
    flush_interval: Annotated[Duration, Field(gt=0)] = Field(
        default=_as_written("500ms"), description="Under async flush, fsync at least this often."
    )
    flush_bytes: Annotated[Size, Field(gt=0)] = Field(
        default=_as_written("16MiB"),
        description="Under async flush, fsync when this much is waiting.",
    )
    auto_create_topics: bool = Field(
        default=False, description="Let a send to an unknown topic create it."
    )
    segment_size: Annotated[Size, Field(ge=4 * KIB, le=16 * GIB)] = Field(
        default=_as_written("1GiB"),
        description="The size at which the CommitLog starts a new file.",
    )
    retention_time: Annotated[Duration, Field(gt=0), WrapValidator(_mark_if_bare)] = Field(
        default=_as_written("168h"), description="Delete the log's segments at this age."
    )
    retention_size: Annotated[Size, Field(ge=16 * KIB)] | None = Field(
        default=None, description="Delete the oldest segments when the log is larger than this."
    )
    topic_retention: Annotated[str, BeforeValidator(_check_retention)] | None = Field(
        default=None,
        description="Keep topics that name no retention for this long, or forever. "
        "By default they follow the log.",
    )
    archive: Annotated[str, BeforeValidator(_check_archive)] | None = Field(
        default=None,
        description="Keep what outlives the log in this folder, or at s3://, gs:// or "
        "az://BUCKET/PREFIX. A lone broker's default is in its data folder.",
    )
    min_free_disk: Size = Field(
        default=_as_written("256MiB"),
        description="Refuse messages when the disk has less room than this.",
    )
    max_connections: int = Field(
        default=DEFAULT_MAX_CONNECTIONS, ge=1, description="Refuse connections beyond this many."
    )
    token_file: Path | None = Field(
        default=None, description="Holds the cluster's token, for NameServers and other brokers."
    )
    tls_ca: Path | None = Field(
        default=None, description="Trust these PEM certificates, and not the system's, in others."
    )
    test_clock: bool = Field(
        default=False, description="Let tests advance the clock of timers and retries."
    )

    @property
    def peer_addresses(self) -> dict[int, str]:
        return {int(peer): address for peer, address in (each.split("=") for each in self.peers)}

    @property
    def topic_retention_ms(self) -> int | None:
        return None if self.topic_retention is None else parse_retention(self.topic_retention)

    def check_retention(self) -> None:
        wanted_ms = self.topic_retention_ms or 0
        outlives_log = wanted_ms == FOREVER or wanted_ms > self.retention_time * 1000
        if outlives_log and self.archive is None and self.replication != "none":
            raise InvalidArgument(
                "--topic-retention is longer than --retention-time, so it needs an --archive that "
                "all the group's brokers reach"
            )

    def check_broker_group(self) -> None:
        """Check that the replication settings fit each other."""
        mode = self.replication
        ids = sorted(self.peer_addresses)
        if self.join and (mode != "raft" or ids):
            raise InvalidArgument("--join needs --replication raft, and takes the place of --peers")
        if self.join:
            return
        if mode == "none" and ids:
            raise InvalidArgument("--peers needs --replication async, sync or raft")
        if mode != "none" and self.id not in ids:
            raise InvalidArgument(
                f"--replication {mode} needs --peers to list the whole group, with this broker's "
                f"--id {self.id}, as in 0=HOST:PORT,1=HOST:PORT,2=HOST:PORT"
            )
        if mode == "raft" and len(ids) == 2:
            raise InvalidArgument(
                f"--peers lists {len(ids)}, and Raft takes at least 3: a broker group needs 3 or 5 "
                "brokers to outlast the loss of 1 or 2"
            )
        if mode in ("async", "sync") and (0 not in ids or len(ids) < 2):
            raise InvalidArgument("--peers must list id 0, which is the first master, and a slave")
        if mode == "sync" and self.min_in_sync > len(ids):
            raise InvalidArgument(f"--min-in-sync is more than the {len(ids)} brokers of --peers")
        if self.preferred_leader is not None and (
            mode != "raft" or self.preferred_leader not in ids
        ):
            raise InvalidArgument("--preferred-leader must be an id in a Raft group's --peers")
