"""Checking every record and index entry of a data folder, and its archive. It changes nothing."""

from dataclasses import dataclass, field
from pathlib import Path

from keelmq.broker.state.machine import State
from keelmq.broker.store.consumequeue import ENTRY, QueueName, spans
from keelmq.broker.store.recovery import is_torn_tail
from keelmq.broker.store.scan import Damage, Record, walk
from keelmq.broker.store.store import Store
from keelmq.broker.tools.folder import Progress, data_folder, replay_whole_log, unrecovered_store
from keelmq.broker.tools.verify_archive import find_archive, verify_archive
from keelmq.protocol.record import Kind

_MAX_PROBLEMS = 1000


@dataclass
class Verdict:
    """Its fields are the keys of `keelmq store verify --json`."""

    segments: int
    log_bytes: int
    records: int = 0
    messages: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what a broker will fix by itself
    objects: int = 0  # These two count what is sound in the archive.
    archived_bytes: int = 0
    archive_problems: list[str] = field(default_factory=list)  # These are in `problems` too.


def verify(path: Path, progress: Progress, archive: str | None = None) -> Verdict:
    store = unrecovered_store(data_folder(path, read_only=True))
    backend = find_archive(store.disk, archive)
    log = store.log
    checkpoint = store.checkpoint
    state = State(store.options.broker_group)
    verdict = Verdict(len(log.starts), log.end - log.start)
    for found in replay_whole_log(store, state, progress):
        if isinstance(found, Record):
            verdict.records += 1
            verdict.messages += found.header.messages if found.header.kind == Kind.MESSAGES else 0
        elif is_torn_tail(store, found):
            verdict.notes.append(
                f"an unflushed tail is torn in {log.describe_position(found.position)}"
            )
            break
        elif len(verdict.problems) < _MAX_PROBLEMS:
            verdict.problems.append(_describe(store, found))
    if checkpoint.flushed > log.end:
        verdict.problems.append(
            f"the log ends in {log.describe_position(log.end)}, but was flushed up to "
            f"{checkpoint.flushed}"
        )
    if state.log_start < log.start:
        verdict.problems.append(f"the segments from {state.log_start} to {log.start} are missing")
    for name in _wrong_indexes(store, state)[:_MAX_PROBLEMS]:
        verdict.problems.append(f"the index in {store.disk.show(name.folder)} is wrong or missing")
    archived = verify_archive(state, backend, progress)
    verdict.objects = archived.objects
    verdict.archived_bytes = archived.size_bytes
    verdict.archive_problems = archived.problems
    verdict.problems += archived.problems
    verdict.notes += archived.notes
    return verdict


def _describe(store: Store, damage: Damage) -> str:
    size = damage.end - damage.position
    where = store.log.describe_position(damage.position)
    return f"{size} bytes are damaged in {where}: {damage.reason}"


def _wrong_indexes(store: Store, state: State) -> list[QueueName]:
    """Entries after the checkpoint's snapshot are not judged, since each start writes them anew."""
    wrong: dict[QueueName, None] = {}
    for found in walk(store.disk, store.log.segments(), state.log_start, payloads=False):
        if isinstance(found, Damage):
            continue
        header = found.header
        if header.position >= store.checkpoint.snapshot:
            break
        if topic := state.topics.by_id.get(header.topic_id):
            name = QueueName(topic.layout.name, header.queue)
            entry = ENTRY.pack(header.position, header.size, header.tag_bits)
            for start, stop in spans(header.first_offset, header.first_offset + header.messages):
                count = stop - start
                if store.indexes.read(name, start, count, may_wait=True) != entry * count:
                    wrong[name] = None
    return list(wrong)
