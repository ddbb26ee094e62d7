"""Opens the archive that `--archive` names."""

from collections.abc import Callable
from pathlib import Path

from keelmq.broker.store.archive.backend import Backend, FolderBackend
from keelmq.broker.store.disk import Disk
from keelmq.protocol.errors import InvalidArgument


def open_archive(location: str, disk_at: Callable[[Path], Disk]) -> Backend:
    """This does no I/O, so a broker starts even while its archive is away."""
    if "://" not in location:
        return FolderBackend(disk_at(Path(location)))
    try:
        from keelmq.broker.store.archive.cloud import CloudBackend
    except ModuleNotFoundError as error:
        if error.name != "obstore":
            raise
        raise InvalidArgument(
            'an archive in S3, GCS or Azure needs obstore: pip install "keelmq[archive]"'
        ) from None
    return CloudBackend(location)
