"""The one file that the log cannot rebuild: whose folder this is, and its epoch and vote."""

import json

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from zlib_ng.zlib_ng import crc32

from keelmq.broker.store.disk import Disk
from keelmq.protocol.commands.replication import FOUNDING, Stamp
from keelmq.protocol.errors import CorruptData, StorageError, UnsupportedVersion

PATH = "identity.json"
NEW_PATH = f"{PATH}.new"
# The format of the folder as a whole, the index files included.
FOLDER_FORMAT = 1


class HardState(BaseModel):
    """Raft's HardState, with the folder's owner. The field names are the keys in `PATH`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FOLDER_FORMAT
    node_id: int  # drawn at random when the folder is first used
    cluster: str
    name: str  # of the broker group
    broker_id: int
    epoch: int = 0  # the highest that this node has used or heard of; in Raft, also its vote
    intact: bool = True  # whether it has every record that it acknowledged, and every vote
    unflushed: bool = False  # whether it runs under async flush, or did and has not stopped cleanly
    mode: str = "none"
    members: list[int] = Field(default=[])  # as in --peers
    settled: Stamp = FOUNDING  # the latest configuration that it knows to be committed
    overruled: Stamp | None = None  # --peers takes this one's place, since the folder was regrouped
    quorum: int = 1  # the fewest replicas that a committed record may be on, as far as it knows
    min_in_sync: int | None = None  # as set by its own promotion
    registered_ms: dict[str, int] = Field(default={})  # when each NameServer first accepted it
    served_epoch: int = 0  # the latest in which a NameServer accepted it, if it is a lone broker
    served_end: int = 0  # how far that broker's log has reached, noted every few seconds

    def describe(self) -> str:
        return f"--cluster {self.cluster} --name {self.name} --id {self.broker_id}"


def _checksum(fields: dict[str, object]) -> int:
    return crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def read_hard_state(disk: Disk) -> HardState | None:
    if disk.size_of(PATH) is None:
        return None
    try:
        fields = json.loads(disk.open(PATH).read(0, 65_536))
        if fields["format"] > FOLDER_FORMAT:
            raise UnsupportedVersion(
                f"the data folder {disk.show('')} has format {fields['format']}, and this release "
                f"reads up to {FOLDER_FORMAT}: upgrade KeelMQ"
            )
        if fields.pop("crc") == _checksum(fields):
            return HardState.model_validate(fields)
    except (ValueError, KeyError, TypeError, ValidationError):
        pass
    raise CorruptData(
        f"{disk.show(PATH)} is damaged or was edited: restore it, or delete it to have it made anew"
    )


def write_hard_state(disk: Disk, hard_state: HardState) -> None:
    """Write it durably, and all or nothing."""
    fields = hard_state.model_dump()
    text = json.dumps({**fields, "crc": _checksum(fields)}, indent=2) + "\n"
    file = disk.open(NEW_PATH, create=True)
    file.truncate(0)
    file.write([text.encode()], 0)
    file.sync()
    disk.rename(NEW_PATH, PATH)
    disk.sync_folder("")


def check_owner(disk: Disk, stored: HardState, wanted: HardState) -> None:
    if stored.describe() != wanted.describe():
        raise StorageError(
            f"the data folder {disk.show('')} belongs to the broker with {stored.describe()}, not "
            f"{wanted.describe()}: use those settings, or another --data"
        )
