"""A topic's retention waits for the last broker of a group to be upgraded."""

import pytest

from keelmq.client import UnsupportedVersion, blocking
from support import eventually_blocking
from support.archives import SMALL_LOG, body_of, objects_in

from .marks import USES_A_RELEASE
from .raft_group import RaftGroup

pytestmark = USES_A_RELEASE


def test_a_group_with_an_old_replica_refuses_a_retention_and_archives_nothing(old, new, tmp_path):
    def upgrade(node_id):
        node = group.nodes[node_id]
        assert node.stop() == 0
        node.settings["archive"] = archive
        group.move(node_id, new)

    def outgrow_the_log(topic):
        for number in range(100):
            mq.producer().send(topic, body_of(number))

    def start_of(topic):
        return mq.admin.describe_topic(topic).queues[0].start_offset

    def kinds(node):
        return new.run("store", "dump", node.data, "--no-index", "--no-payloads").stdout

    archive = tmp_path / "archive"
    namesrv = old.namesrv()
    group = RaftGroup(old, **SMALL_LOG)
    new.take_over(namesrv)
    for node_id in 0, 1:
        upgrade(node_id)
    group.lead_with(0)
    with blocking.connect(group.address) as mq:
        # Once all are upgraded, dead letters go to the archive unasked.
        mq.admin.create_topic("g.dlq", queues=1)
        for retention in "1h", "forever":
            with pytest.raises(UnsupportedVersion, match="upgrade"):
                mq.admin.create_topic("audit", retention=retention)
            with pytest.raises(UnsupportedVersion, match="upgrade"):
                mq.admin.update_topic("g.dlq", retention=retention)
        outgrow_the_log("g.dlq")
        eventually_blocking(lambda: start_of("g.dlq") > 50)
        group.wait_in_sync()  # The release would have stopped at a record that it does not know.
        assert group.nodes[2].stop() == 0
        dump = kinds(group.nodes[2])
        assert b"kind=messages" in dump and b"archive" not in dump
        assert not archive.exists()

        upgrade(2)
        eventually_blocking(lambda: group.feature_levels() == {2})
        mq.admin.create_topic("audit", queues=1, retention="forever")
        outgrow_the_log("audit")
        eventually_blocking(lambda: objects_in(archive))
        assert start_of("audit") == 0
