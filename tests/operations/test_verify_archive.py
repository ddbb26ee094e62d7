"""`keelmq store verify` on a log that lists objects."""

import json
import shutil
from pathlib import Path

import pytest

from keelmq.broker.state.changes import ArchiveChanged, QueueStart
from keelmq.broker.tools.verify import verify
from keelmq.protocol.errors import Unavailable
from support.archives import objects_in, send_numbered

SAMPLE = Path(__file__).parents[1] / "formats/samples/0.2/data"


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "data")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def verdict_of(data, archive=None):
    before = contents(data)
    verdict = verify(data, lambda done, total: None, archive)
    assert contents(data) == before
    return verdict


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path, other: path.unlink(), "is missing"),
        (lambda path, other: path.write_bytes(b""), "cut short"),
        (lambda path, other: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path, other: path.write_bytes(path.read_bytes()[:-1] + b"\xff"), "checksum"),
        (lambda path, other: shutil.copy(other, path), "another object"),
    ],
    ids=["missing", "empty", "short", "last byte", "swapped"],
)
def test_a_harmed_object_is_named_with_its_offsets(data, harm, words):
    path, other = objects_in(data / "archive")
    harm(path, other)
    verdict = verdict_of(data)
    (problem,) = verdict.problems
    assert f"offsets 0 to 2 of audit/0 cannot be read from {path}: " in problem and words in problem
    assert (verdict.objects, verdict.archived_bytes) == (1, other.stat().st_size)


def test_an_unlisted_object_is_a_note_and_a_missing_probe_a_problem(data):
    path, _ = objects_in(data / "archive")
    shutil.copy(path, path.with_name(f"{0:020}-{1:016x}"))
    path.with_name("notes.txt").write_text("somebody else's")
    verdict = verdict_of(data)
    assert (verdict.problems, verdict.notes) == ([], [f"{data}/archive has 1 unlisted objects"])
    (probe,) = (data / "archive").glob("*/probe-*")
    probe.unlink()
    (problem,) = verdict_of(data).problems
    assert probe.name in problem


def test_an_archive_that_fails_gives_no_verdict(data):
    path, _ = objects_in(data / "archive")
    path.unlink()
    path.symlink_to(path)
    with pytest.raises(Unavailable, match=r"the archive .* failed"):
        verify(data, lambda done, total: None)


@pytest.mark.slow
def test_an_outside_archive_must_be_named(data, processes, tmp_path):
    outside = shutil.move(data / "archive", tmp_path / "outside")
    done = processes.run("store", "verify", data, check=False)
    assert done.returncode == 1
    assert b"lists 2 objects, which were not checked" in done.stdout
    assert b"store repair" not in done.stdout
    done = processes.run("store", "verify", data, "--archive", outside, "--json")
    assert json.loads(done.stdout)["objects"] == 2
    error = processes.fails("store", "verify", data, "--archive", "ftp://me:secret@place/x")
    assert "--archive" in error and "secret" not in error


async def test_offsets_that_no_object_has_are_a_problem(cluster, mq):
    await mq.admin.create_topic("t", queues=1)
    await send_numbered(mq, "t", range(3))
    await mq.admin.trim("broker-a", to_size=1)
    await mq.admin.update_topic("t", retention="forever")
    await send_numbered(mq, "t", range(3, 5))
    await mq.admin.trim("broker-a", to_size=1)
    core, data = cluster.broker.core, cluster.broker.settings.data
    # As if a repair had given up the record that listed the first object.
    topic_id = core.store.state.topics.named("t").layout.topic_id
    core.replica.writer().append(ArchiveChanged(starts=[QueueStart(topic_id, 0, 1)]))
    await cluster.stop(cluster.broker)
    assert verdict_of(data).problems == [
        "offsets 1 to 2 of t/0 are neither in the log nor in the archive"
    ]
