"""What the store asks of a file system and of an event loop. Paths are relative to the folder."""

import errno
from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeVar

from keelmq.protocol.errors import Busy
from keelmq.protocol.packing import Buffer

T = TypeVar("T")

# The first three thread pools run their work in order. No pool ever waits for another.
Pool = Literal["flush", "persist", "housekeeping", "read", "archive_read", "archive_write"]


class File(Protocol):
    """A file closes when its last reference goes, so no thread is left with a closed one."""

    def size(self) -> int: ...

    def write(self, buffers: Sequence[Buffer], at: int) -> None:
        """Write everything or raise `OSError`, perhaps having written a part."""

    def read(self, at: int, size: int) -> bytes:
        """Return a copy, which is short at the end of the file. It may wait for the disk."""

    def view(self, at: int, size: int) -> Buffer | None:
        """Like `read`, but do not copy much, and return None rather than wait for the disk."""

    def release_views(self) -> None: ...

    def allocate(self, size: int) -> None: ...

    def truncate(self, size: int) -> None: ...

    def punch_hole(self, size: int) -> None:
        """Free the first bytes, if the file system can. They then read as zeros."""

    def sync(self) -> None: ...


class Disk(Protocol):
    """On the loop, whatever needs a descriptor may raise `OutOfDescriptors`. Threads wait."""

    def open(self, path: str, *, create: bool = False) -> File:
        """`create` makes missing folders too."""

    def size_of(self, path: str) -> int | None: ...

    def names_in(self, folder: str) -> list[str]:
        """Return the names in order, or none if the folder is missing."""

    def rename(self, path: str, new_path: str) -> None: ...

    def remove(self, path: str) -> None:
        """Remove a file or a whole tree, if it exists."""

    def sync_folder(self, folder: str) -> None: ...

    def free_bytes(self) -> int: ...

    def is_short_of_descriptors(self) -> bool:
        """If so, files must not be kept open merely to save opening them again."""

    def show(self, path: str) -> str:
        """Return the path as an operator would type it."""


class Scheduler(Protocol):
    def now_ms(self) -> int:
        """Return the wall-clock time."""

    def monotonic_ms(self) -> int:
        """Return a time that never steps, and that runs on while the process is paused."""

    def soon(self, callback: Callable[[], object]) -> None:
        """Call back after the sockets have had a turn."""

    def off_loop(
        self, pool: Pool, work: Callable[[], T], done: Callable[[T | Exception], object]
    ) -> None:
        """Run `work` on a thread, then `done` on the loop with its result or its exception."""


class CacheMiss(Exception):
    """These bytes are not in the page cache: read them on a thread, then try again."""

    def __init__(self, path: str, at: int, size: int) -> None:
        self.path = path
        self.at = at
        self.size = size


class OutOfDescriptors(Busy):
    """A file could not be opened, and nothing has changed."""


def is_disk_full(error: object) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def numbered(number: int) -> str:
    return f"{number:020d}"


def numbers_in(disk: Disk, folder: str) -> list[int]:
    """List the numbers of the files named by `numbered`. Other files are not ours."""
    names = disk.names_in(folder)
    return [int(name) for name in names if len(name) == 20 and name.isascii() and name.isdigit()]
