"""Writes a set of private files: all of them or none, and never over anything."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from keelmq.protocol.errors import InvalidArgument

Files = dict[str, str | bytes]


def within(folder: str, files: Mapping[str, str | bytes]) -> Files:
    return {f"{folder}/{name}": content for name, content in files.items()}


def write_new(root: Path, files: Files) -> None:
    """Write the files in order. After a failure, remove what this call made, and only that."""
    with contextlib.ExitStack() as undo:
        folders = {root.parent}
        for name, content in files.items():
            path = root / name
            for parent in reversed(Path(name).parents):
                _make_folder(root / parent, undo)
                folders.add(root / parent)
            _create(path, content.encode() if isinstance(content, str) else content, undo)
        for folder in folders:
            _sync(folder)
        undo.pop_all()


def _make_folder(path: Path, undo: contextlib.ExitStack) -> None:
    if not path.is_dir():
        path.mkdir(mode=0o700)
        undo.callback(_remove_if_empty, path)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _create(path: Path, content: bytes, undo: contextlib.ExitStack) -> None:
    """A link gives the file its name only once it is whole, and fails if the name is taken."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".unfinished-") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        try:
            os.link(file.name, path)
        except FileExistsError:
            raise InvalidArgument(f"{path} exists, so nothing was written") from None
        undo.callback(path.unlink)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
