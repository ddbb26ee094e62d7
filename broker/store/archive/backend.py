"""What the archive asks of a store, and a folder that does it."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Protocol

from keelmq.broker.store.disk import Disk
from keelmq.protocol.errors import CorruptData, Unavailable
from keelmq.protocol.packing import Buffer
from keelmq.protocol.units import MIB

FOLDER = "archive"  # A lone broker's default, in its data folder.
NAMES_PER_PAGE = 1000

# The folder may share a disk with the log, which needs room to note that a segment can go.
_SPARE_BYTES = 4 * MIB


class ObjectMissing(CorruptData):
    """The store answers, and does not have that name."""


class ArchiveFailed(Unavailable):
    """The store is away, or refuses."""


class Backend(Protocol):
    """Every call blocks. One that fails raises `ArchiveFailed`, in words that hold no secret."""

    @property
    def location(self) -> str: ...

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        """Return once it is durable. A failure may leave a part of it, even later."""

    def get(self, name: str, at: int, size: int) -> Buffer:
        """The result is short at the end of the object. Raise `ObjectMissing` if there is none."""

    def pages(self, folder: str) -> Iterator[list[str]]:
        """List the names at any depth under a folder."""

    def delete(self, names: Sequence[str]) -> None:
        """A missing name is no error."""

    def delete_folder(self, folder: str) -> None:
        """Delete all under a folder that nobody will use again."""


class FolderBackend:
    """A `Backend` in a folder of a disk. A file needs no renaming, since only the log lists it."""

    def __init__(self, disk: Disk, folder: str = "") -> None:
        self.location = disk.show(folder).rstrip("/")
        self._disk = disk
        self._folder = PurePosixPath(folder)

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        path = self._folder / name
        with self._reporting():
            file = self._disk.open(str(path), create=True)
            if self._disk.free_bytes() < sum(map(len, parts)) + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, "No space left on device")
            file.write(parts, 0)
            file.sync()
            for folder in path.parents:
                self._disk.sync_folder("/".join(folder.parts))

    def get(self, name: str, at: int, size: int) -> Buffer:
        with self._reporting():
            try:
                return self._disk.open(str(self._folder / name)).read(at, size)
            except (FileNotFoundError, NotADirectoryError):
                raise ObjectMissing("it is missing") from None

    def pages(self, folder: str) -> Iterator[list[str]]:
        """An empty folder is listed as if it were a file."""
        with self._reporting():
            names = [f"{folder}/{name}" for name in self._disk.names_in(str(self._folder / folder))]
        for first in range(0, len(names), NAMES_PER_PAGE):
            files = []
            for name in names[first : first + NAMES_PER_PAGE]:
                with self._reporting():
                    is_folder = bool(self._disk.names_in(str(self._folder / name)))
                if is_folder:
                    yield from self.pages(name)
                else:
                    files.append(name)
            yield files

    def delete(self, names: Sequence[str]) -> None:
        with self._reporting():
            for name in names:
                self._disk.remove(str(self._folder / name))

    def delete_folder(self, folder: str) -> None:
        self.delete([folder])

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ArchiveFailed(f"the archive {self.location} failed: {error.strerror}") from None
