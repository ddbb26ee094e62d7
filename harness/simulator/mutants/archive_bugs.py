"""The planted bugs of each topic's retention, and of the archive."""

import math

from simulator.cluster.plan import BrokerGroupPlan, draw_archive_plan
from simulator.mutants.planting import Bug, Edit

_COLLECTOR = "broker.archiving.collector:Collector"
_EXPIRY = "broker.archiving.expiry:Expiry"
_WRITE = "broker.archiving.uploader:_write"


class ArchiveBug(Bug):
    """Each of its seeds has an archive."""

    draw = staticmethod(draw_archive_plan)


def _forever(*faults, mode="none", replicas=1, **changes):
    """Return a plan in which one topic is kept for ever, by a log of a second."""
    return {
        "broker_groups": (BrokerGroupPlan("broker-b", mode, replicas, "sync"),),
        "topics": {"orders": 1},
        "retention_s": 1,
        "log_bytes": None,
        "retentions_s": {"orders": math.inf},
        "faults": faults,
        "faults_at_once": 1,
        "duration_s": 4,
    } | changes


ARCHIVE_BUGS = [
    ArchiveBug(
        "the log does not wait for the archive",
        [Edit("broker.archiving.gate:Gate.passable", "return cuts[:count]", "return cuts")],
        kinds="lost",
        within=20,
        traits="forever",
    ),
    ArchiveBug(
        "the archive is believed when it drops an object",
        [Edit(_WRITE, "len(copy) != archived.size or crc32(copy) != crc", "False")],
        kinds="lost",
        within=20,
        plan=_forever("store_drops"),
    ),
    ArchiveBug(
        "the archive's copy is checked only by its size",
        [Edit(_WRITE, " or crc32(copy) != crc", "")],
        kinds="lost",
        within=20,
        plan=_forever("store_garbles"),
    ),
    ArchiveBug(
        "the archive's object is deleted before the commit of its successor",
        [
            Edit(f"{_COLLECTOR}.run", "await self._renew_presence()", "pass"),
            Edit(f"{_COLLECTOR}.run", "await self._term.outlast_failover()", "pass"),
        ],
        kinds="lost",
        within=20,
        plan=_forever("cut_an_upload_off", mode="sync", replicas=2, producers=0, duration_s=0),
    ),
    ArchiveBug(
        "the archive's object is deleted while a slave still lists it",
        [Edit(f"{_COLLECTOR}.run", "await self._term.outlast_failover()", "pass")],
        kinds="lost",
        within=20,
        plan=_forever("archive_behind_a_cut", mode="async", replicas=2, duration_s=0),
    ),
    ArchiveBug(
        "a copy of the log deletes from the archive what the original lists",
        [Edit(f"{_COLLECTOR}.supersede", "if is_own or", "if True or")],
        kinds="lost",
        within=20,
        plan=_forever("copy_with_the_archive", producers=0, duration_s=0),
    ),
    ArchiveBug(
        "an object that the archive has misread is taken for an empty range",
        [
            Edit(
                "broker.store.reader:QueueReader.read",
                "return self._archive().read(first, budget, tag_bits)",
                "try: return self._archive().read(first, budget, tag_bits)\n"
                "            except CorruptData: return ReadResult(first, self.log_start)",
            )
        ],
        kinds="skipped stuck",
        within=20,
        plan=_forever("misread_old_messages", duration_s=0),
        readers={"style": "poll", "start": "earliest", "joins_after_s": 5, "tags": None},
    ),
    ArchiveBug(
        "a retention that is lengthened does not reach the archive",
        [
            Edit(
                "broker.archiving.policy:Policy.retained",
                "topics.changes.revision",
                "len(topics.by_id)",
            )
        ],
        kinds="lost",
        within=20,
        plan=_forever(
            "change_retention", retentions_s={"orders": None}, later_retentions_s=(math.inf,)
        ),
    ),
    ArchiveBug(
        "the archive's messages expire at half their retention",
        [
            Edit(
                "broker.archiving.expiry:first_unexpired",
                "int(retention_ms)",
                "int(retention_ms / 2)",
            )
        ],
        kinds="lost",
        within=20,
        plan=_forever("kill_consumer", retentions_s={"orders": 10}),
    ),
    ArchiveBug(
        "the archive's messages never expire",
        [Edit(f"{_EXPIRY}._expire", "if any(map(int.__gt__, starts, topic.starts))", "if False")],
        kinds="kept",
        within=20,
        plan=_forever("kill_consumer", retentions_s={"orders": 2}, duration_s=12),
    ),
    ArchiveBug(
        "a snapshot leaves out the archive's objects",
        [Edit("broker.state.archive:Archive.restore", "start, packed)", 'start, b"")')],
        kinds="lost",
        within=20,
        plan=_forever("kill_broker"),
    ),
    ArchiveBug(
        "the archive is never swept",
        [Edit(f"{_COLLECTOR}._sweep", "self._discarded.add(name)", "pass")],
        kinds="orphan",
        within=20,
        plan=_forever("store_late", "kill_broker"),
    ),
    ArchiveBug(
        "the archive keeps a deleted topic",
        [Edit(f"{_COLLECTOR}._delete", "in sorted(topic_ids)", "in ()")],
        kinds="orphan",
        within=20,
        plan=_forever(
            "let_the_log_pass",
            "delete_topic",
            topics={"orders": 1, "audit": 1},
            retentions_s={"orders": math.inf, "audit": math.inf},
        ),
    ),
]
