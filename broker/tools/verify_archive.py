"""Checking the objects that a log lists, against an archive. It changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from keelmq.broker.state.machine import State
from keelmq.broker.store.archive.backend import FOLDER, Backend, FolderBackend
from keelmq.broker.store.archive.location import open_archive
from keelmq.broker.store.archive.names import object_name, parse_object, probe_name, root_of
from keelmq.broker.store.archive.objects import decode_object
from keelmq.broker.store.disk import Disk
from keelmq.broker.store.local_disk import LocalDisk
from keelmq.broker.tools.folder import Progress
from keelmq.protocol.errors import CorruptData

_MAX_PROBLEMS = 1000


@dataclass
class ArchiveVerdict:
    objects: int = 0  # These two count what was read, and is sound.
    size_bytes: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_archive(disk: Disk, location: str | None) -> Backend | None:
    if location is not None:
        return open_archive(location, partial(LocalDisk, read_only=True))
    return FolderBackend(disk, FOLDER) if disk.names_in(FOLDER) else None


def verify_archive(state: State, backend: Backend | None, progress: Progress) -> ArchiveVerdict:
    """An archive that is away raises, since that says nothing about its objects."""
    verdict = ArchiveVerdict(problems=list(islice(_holes(state), _MAX_PROBLEMS)))
    listed = state.archive.totals().objects
    if backend is None:
        if listed:
            verdict.problems.append(
                f"the log lists {listed:,} objects, which were not checked: name their archive "
                "with --archive"
            )
        return verdict
    _check_objects(state, backend, verdict, progress)
    has_probe = False
    unlisted = 0
    for page in backend.pages(root_of(state)):
        has_probe = has_probe or probe_name(state) in page
        unlisted += sum(_is_unlisted(state, name) for name in page)
    if listed and not has_probe:
        verdict.problems.append(
            f"{backend.location} lacks {probe_name(state)}, without which no broker adds to it"
        )
    if unlisted:
        verdict.notes.append(f"{backend.location} has {unlisted:,} unlisted objects")
    return verdict


def _holes(state: State) -> Iterator[str]:
    for topic_id, queues in state.archive.by_topic.items():
        topic = state.topics.by_id[topic_id]
        for queue, objects in queues.items():
            log_start = topic.log_starts[queue]
            reached = objects.start
            for first, end in [*((it.first, it.end) for it in objects), (log_start, log_start)]:
                if reached < (stop := min(first, log_start)):
                    yield (
                        f"offsets {reached} to {stop - 1} of {topic.layout.name}/{queue} are "
                        "neither in the log nor in the archive"
                    )
                reached = end


def _check_objects(
    state: State, backend: Backend, verdict: ArchiveVerdict, progress: Progress
) -> None:
    total_bytes = state.archive.totals().size_bytes
    done_bytes = 0
    for topic_id, queues in state.archive.by_topic.items():
        for queue, objects in queues.items():
            key = topic_id, queue
            for archived in objects:
                name = object_name(state, key, archived)
                try:
                    decode_object(backend.get(name, 0, archived.size), key, archived)
                except CorruptData as error:
                    if len(verdict.problems) < _MAX_PROBLEMS:
                        verdict.problems.append(
                            f"offsets {archived.first} to {archived.end - 1} of "
                            f"{state.topic_name(topic_id)}/{queue} cannot be read from "
                            f"{backend.location.rstrip('/')}/{name}: {error}"
                        )
                else:
                    verdict.objects += 1
                    verdict.size_bytes += archived.size
                done_bytes += archived.size
                progress(done_bytes, total_bytes)


def _is_unlisted(state: State, name: str) -> bool:
    if (parsed := parse_object(name)) is None:
        return False
    objects = state.archive.get(parsed.key)
    if objects is None or (at := objects.index_at(parsed.first)) == len(objects):
        return True
    return objects[at].id != parsed.id
