"""The planted bugs. When the product's text changes under an edit, write the edit anew."""

from simulator.cluster.plan import BrokerGroupPlan
from simulator.mutants.archive_bugs import ARCHIVE_BUGS
from simulator.mutants.member_bugs import MEMBER_BUGS
from simulator.mutants.planting import Bug, Edit, ReplicationBug, SharedBug
from simulator.scenarios import lose_the_leader_once_a_wiped_replica_counts

_BROKEN_LOG = "commits another record|lost |not fsynced|is early|state differs"

_PLAN_BATCH = "broker.messages.send_plan:SendPlan._plan_batch"
_GRANT = "broker.share.joining:JoinHandler._grant"
_LIST_LINES = "broker.pending.parking:ParkingHandlers.list_lines"
_SKIP_BY_OFFSET = Edit(
    "client._consumer.handlers.window:InFlightWindow._join_retry_line",
    "self.retries.park(",
    "self.finish(number) if message.offset <= max(self.retries.lines[line_of_key(key)]) else "
    "self.retries.park(",
)
_TRUST_LOST_PARKS = Edit(
    "broker.groups.service:GroupService._commit_some", "if index in unfounded:", "if False:"
)

# In this plan one key's messages come fast, and most of them fail.
_ONE_FAILING_KEY = {
    "topics": {"orders": 1},
    "sends": ("send",),
    "keys": 1,
    "send_gap_s": 0.08,
    "fates": ("fail once",),
    "fate_share": 0.9,
    "retention_s": None,
    "narrow_link": False,
    "faults_at_once": 1,
    "duration_s": 1,
}
_FROM_THE_START = {
    "members": 1,
    "start": "earliest",
    "tags": None,
    "seeks": False,
    "joins_after_s": 0,
}
_SLOW_RETRIES = _FROM_THE_START | {"style": "run", "order": "key", "retry_delay_s": 5}
_WORKERS = _FROM_THE_START | {"style": "receive", "members": 3, "work_s": 0.06}


def _broker_groups(*shapes):
    names = "broker-b", "broker-c"
    return tuple(
        BrokerGroupPlan(name, *shape, "sync") for name, shape in zip(names, shapes, strict=False)
    )


def _ambush(name, *shapes, **changes):
    """Return a plan with one fault, as a rule from `ambushes.py`, and by default no producers."""
    return {
        "broker_groups": _broker_groups(*shapes),
        "topics": {"orders": 1},
        "producers": 0,
        "faults": (name,),
        "faults_at_once": 1,
        "duration_s": 0,
        "retention_s": None,
        "narrow_link": False,
        "disk_latency_s": 0.001,
    } | changes


BUGS = [
    # Replication
    Bug(
        "Raft commits one short of a majority",
        [
            Edit(
                "broker.replication.commit_rules:Majority.position",
                "-self.quorum",
                "1 - self.quorum",
            )
        ],
        kinds="lost twice",
        within=100,
        traits="raft isolate_leader",
    ),
    ReplicationBug(
        "a vote goes to a shorter log",
        [
            Edit(
                "broker.replication.raft.election:Election.is_up_to_date",
                "LastLog.of(request) >= self._node.last_log",
                "True",
            )
        ],
        kinds=_BROKEN_LOG,
        within=300,
        traits="raft",
    ),
    Bug(
        "a reply does not wait for the fsync",
        [Edit("broker.store.store:Store.durable", "if self.options.sync_flush", "if False")],
        kinds="lost twice",
        within=300,
        plan=_ambush(
            "blackout", ("none", 1), producers=1, sends=("send",), disk_latency_s=0.04, duration_s=3
        ),
    ),
    ReplicationBug(
        "a replica counts before it has caught up",
        [
            Edit(
                "broker.replication.repair.rejoin:Rejoin.is_complete",
                "node = self._node",
                "return True",
            )
        ],
        kinds=_BROKEN_LOG,
        within=1,
        scenario=lose_the_leader_once_a_wiped_replica_counts,
    ),
    Bug(
        "a master does not wait for its slaves",
        [
            Edit(
                "broker.replication.commit_rules:AllInSync.position",
                "min(durable) if len(durable) >= self.quorum else 0",
                "self._store.durable",
            )
        ],
        kinds="lost twice",
        within=30,
        plan=_ambush("promote_behind_a_cut", ("sync", 2), producers=1),
    ),
    Bug(
        "readers see uncommitted messages",
        [
            Edit(
                "broker.store.watermark:HighWatermark.visible_end",
                "return first_uncommitted",
                "return end_offset",
            ),
            Edit(
                "broker.store.watermark:HighWatermark.hide",
                "self._hidden.append(",
                "self._wake(queue); self._hidden.append(",
            ),
            Edit("broker.store.reader:QueueReader._entry", "watermark.position", "log.end"),
        ],
        kinds="lost twice",
        within=100,
        traits="raft isolate_leader",
    ),
    # The store
    Bug(
        "retention drops every message",
        [
            Edit(
                "broker.store.retention:Retention.enforce",
                "age_ms >= store.options.retention_ms",
                "True",
            )
        ],
        kinds="lost",
        within=30,
    ),
    ReplicationBug(
        "retention keeps half of its size",
        [
            Edit(
                "broker.store.retention:Retention.enforce",
                "store.log.end - oldest > max_bytes",
                "store.log.end - oldest > max_bytes // 2",
            )
        ],
        kinds="before retention was due",
        within=100,
        traits="raft",
    ),
    ReplicationBug(
        "retention deletes pending messages",
        [
            Edit(
                "broker.store.relocator:PendingRelocator._draft_for",
                "message is None or message.position >= self._goal",
                "True",
            )
        ],
        kinds=_BROKEN_LOG,
        within=300,
        traits="raft",
    ),
    Bug(
        "a snapshot leaves out the timers",
        [Edit("broker.state.timers:Timers.parts", "self._packed_runs()", "()")],
        kinds="lost",
        within=100,
        traits="none delay kill_broker",
    ),
    Bug(
        "a delayed message is due at once",
        [Edit("broker.store.store:Store.due_in", " + delay_ms + 1", "")],
        kinds="early",
        within=30,
        traits="delay",
    ),
    Bug(
        "retention goes by a wrong clock",
        [Edit("broker.store.clock:LeaderClock.read", "> JUMP_TOLERANCE_MS", "< 0")],
        kinds="lost",
        within=100,
        traits="jump_clock no_timers",
    ),
    Bug(
        "a search by time trusts the stamps of a wrong clock",
        [Edit("broker.store.clock:Timeline.latest_ms", "return max(", "return min(")],
        kinds="hidden",
        within=100,
        traits="jump_clock no_timers",
    ),
    # Identities
    Bug(
        "a restored catalog ignores deletions",
        [Edit("broker.catalog.leader:CatalogLeader._join", "in request.deleted:", "in ():")],
        kinds="lost",
        within=20,
        plan=_ambush("restore_catalog", ("none", 1), ("none", 1))
        | {"topics": {"orders": 1, "audit": 1}, "last_topic_on_last_group": True},
    ),
    Bug(
        "another cluster's broker is let in",
        [
            Edit(
                "namesrv.record:ClusterRecord._other_cluster",
                "route.catalog is None or self.catalog is None",
                "True",
            )
        ],
        kinds="lost stuck error",
        within=100,
        traits="stray_broker",
    ),
    Bug(
        "a copied folder passes for a restart",
        [
            Edit(
                "namesrv.table:_is_same_process",
                "one.claim.process_id == other.claim.process_id",
                "one.node_id == other.node_id",
            ),
            Edit("namesrv.record:ClusterRecord.check", "self._stale_copy(heartbeat)", "None"),
        ],
        kinds="lost",
        within=100,
        traits="none copied_broker",
    ),
    Bug(
        "a lone broker takes a Raft group's name",
        [
            Edit(
                "namesrv.record:ClusterRecord._other_log",
                "claim is None or known is None or known.log_id in (0, claim.log_id)",
                "True",
            )
        ],
        kinds="lost",
        within=100,
        traits="raft usurper",
    ),
    Bug(
        "a new broker group becomes a second catalog",
        [
            Edit("namesrv.table:RouteTable._publish_broker_group", "remembered | ", ""),
            Edit(
                "broker.catalog.leader:CatalogLeader.wait_for_offers",
                "if missing := ahead():",
                "if missing := set():",
            ),
        ],
        kinds="lost stuck error",
        within=100,
        traits="add_broker_group",
    ),
    # Producers
    Bug(
        "one flush takes another task's failures",
        [
            Edit(
                "client._producer.failures:Failures.report",
                "self._flushing.get(owner, self._untold), owner, lost",
                "self._untold, owner, lost",
            ),
            Edit(
                "client._producer.failures:Failures._tell", "self._reports.append(report)", "pass"
            ),
        ],
        kinds="untold",
        within=100,
        traits="enqueue drain",
    ),
    Bug(
        "a check counts when it is handed over",
        [
            Edit(
                "broker.pending.transactions:TransactionHandlers.await_checks",
                "if not request.will_report:",
                "if True:",
            )
        ],
        kinds="miscounted",
        within=100,
        traits="transaction kill_producer",
    ),
    Bug(
        "a batch overtakes the one before",
        [
            Edit(
                "client._producer.sender:SenderPool.submit",
                "sealed.append(",
                "sealed.insert(sum(bool(it.sequence) for it in queue.sealed), ",
            )
        ],
        kinds="order",
        within=100,
        traits="enqueue kill_broker",
    ),
    Bug(
        "a broker lets a batch overtake the one before",
        [
            Edit(_PLAN_BATCH, "if previous > last:", "if False:"),
            Edit(
                _PLAN_BATCH,
                "if sequence <= last:",
                "if producers.offset_of(stream, sequence) is not None:",
            ),
        ],
        kinds="order",
        within=30,
        plan=_ambush("refuse_for_a_moment", ("sync", 2)),
    ),
    Bug(
        "a retried batch is stored again",
        [Edit(_PLAN_BATCH, "if sequence <= last:", "if False:")],
        kinds="twice",
        within=60,
        traits="raft lose_followers",
    ),
    Bug(
        "a commit rolls back",
        [
            Edit(
                "broker.pending.transactions:TransactionHandlers.decide",
                "self._writes.release(batch, [",
                "self._replica.writer().append_steps([",
            )
        ],
        kinds="lost",
        within=30,
        traits="transaction",
    ),
    Bug(
        "a rollback commits",
        [
            Edit(
                "broker.pending.transactions:TransactionHandlers.decide",
                "None if outcome == Outcome.ROLLED_BACK else ",
                "",
            )
        ],
        kinds="uncommitted",
        within=30,
        traits="transaction",
    ),
    # Consumers
    Bug(
        "a group's offsets are never stored",
        [
            Edit(
                "broker.groups.offset_store:LogOffsetStore.store",
                "(*key, *stored.fields()) for",
                "(*key, *stored._replace(offset=0).fields()) for",
            )
        ],
        kinds="redelivered",
        within=30,
        traits="manual kill_consumer",
    ),
    Bug(
        "a deleted topic starves the other",
        [
            Edit(
                "client._consumer.core:ConsumerCore._wait_for_messages",
                "raise_new_error()",
                "raise_any_error()",
            )
        ],
        kinds="stuck",
        within=30,
        traits="poll delete_topic",
    ),
    Bug(
        "one topic's backlog starves another",
        [
            Edit(
                "client._consumer.fetch.sequential:SequentialTracker.share_time",
                "now < self._switch_at",
                "True",
            )
        ],
        kinds="starved",
        within=20,
        plan=_ambush("send_behind_a_backlog", ("none", 1), topics={"orders": 1, "audit": 1}),
        readers=_FROM_THE_START | {"style": "iterate", "work_s": 0.06},
    ),
    Bug(
        "heartbeats wait behind a pull's reply",
        [
            Edit(
                "client._consumer.fetch.long_poll:LongPoll.__init__",
                "if is_member else",
                "if False else",
            )
        ],
        kinds="stuck",
        within=100,
        traits="narrow_link",
    ),
    Bug(
        "a bare offset passes for proof of a park",
        [_SKIP_BY_OFFSET, _TRUST_LOST_PARKS],
        kinds="skipped",
        within=30,
        plan=_ambush("reuse_parked_offsets", ("async", 2)),
        readers=_SLOW_RETRIES | {"work_s": 0, "session_timeout_s": 10},
    ),
    Bug(
        "a stand-in lists parks that never committed",
        [
            _SKIP_BY_OFFSET,
            Edit(_LIST_LINES, "_check_knows_parked()", "_replica.check_reading()"),
            Edit(_LIST_LINES, "when_committed", "when_readable"),
        ],
        kinds="skipped",
        within=30,
        plan=_ambush("change_owner_at_a_stand_in", ("raft", 3)),
        readers=_SLOW_RETRIES | {"work_s": 0.5, "session_timeout_s": 10},
    ),
    Bug(
        "a commit passes a park that was lost",
        [_TRUST_LOST_PARKS],
        kinds="skipped",
        within=30,
        plan=_ambush("lose_parks", ("async", 2)),
        readers=_SLOW_RETRIES | {"work_s": 0.4, "session_timeout_s": 10},
    ),
    Bug(
        "a lost message displaces its successor",
        [
            Edit(
                "broker.pending.parking:_is_same_message",
                "settlement.time_ms in (0, parked.time_ms)",
                "True",
            )
        ],
        kinds="skipped",
        within=40,
        plan=_ambush("reuse_offsets_in_hand", ("async", 2)),
        readers=_SLOW_RETRIES | {"work_s": 1.5, "session_timeout_s": 10},
    ),
    Bug(
        "a reset drops the only copy of a parked message",
        [Edit("broker.groups.admin:GroupAdminHandlers.reset", "start_of(key) or 0", "0")],
        kinds="skipped",
        within=60,
        plan=_ambush("reset_during_retention", ("none", 1), retention_s=4, segment_bytes=4096),
        readers=_SLOW_RETRIES | {"work_s": 0, "retry_delay_s": 10},
    ),
    Bug(
        "a stale commit undoes a reset",
        [
            Edit(
                "client._consumer.group.offsets:OffsetManager.commit",
                "or self._is_stale(self._queues[key], wanted[key])",
                "",
            ),
            Edit(
                "client._consumer.group.offsets:OffsetManager._refuse_ambiguous",
                "return refused",
                "return set()",
            ),
        ],
        kinds="skipped",
        within=100,
        traits="pipelined reset_group",
    ),
    Bug(
        "a commit from before a reset passes messages that were handed out again",
        [
            Edit(
                "client._consumer.group.ambiguity:AmbiguousOffsets.on_tried",
                "is_stale and offset > held.read_from.offset",
                "False",
            )
        ],
        kinds="skipped",
        within=100,
        traits="pipelined reset_group",
    ),
    Bug(
        "a commit finishes retries that are not processed",
        [
            Edit(
                "client._consumer.retries.polled:PolledRetries._covered_by",
                " and (owned.key in reached or names_later_message)",
                "",
            )
        ],
        kinds="skipped",
        within=40,
        plan=_ambush("resend_backwards", ("none", 1)),
        readers=_FROM_THE_START | {"style": "pipelined", "work_s": 0.3},
    ),
    Bug(
        "the latest start applies afresh on a new broker group",
        [
            Edit(
                "client._consumer.group.starts:StartPlan.subscribed_at",
                "Subscribed(self.topic_id, start_below=0)",
                "with_start",
            )
        ],
        kinds="skipped",
        within=150,
        traits="latest add_broker_group kill_consumer early_readers",
    ),
    Bug(
        "a stand-in forgets the latest start",
        [
            Edit(
                "broker.groups.service:GroupService._store_first_offsets",
                "self._unstored_starts.remember(member.group, starts)",
                "pass",
            )
        ],
        kinds="skipped",
        within=100,
        plan=_ONE_FAILING_KEY
        | {
            "broker_groups": _broker_groups(("sync", 2)),
            "faults": ("lose_followers", "kill_consumer", "kill_consumer", "kill_consumer"),
            "fates": (),
            "faults_at_once": 2,
        },
        readers=_FROM_THE_START | {"style": "poll", "start": "latest", "joins_after_s": 1},
    ),
    Bug(
        "a row of kills is blamed on a message",
        [Edit("client._consumer.group.crashes:CrashRecord.__init__", " + _PROBATION_S", "")],
        kinds="miscounted",
        within=100,
        traits="run kill_in_a_row",
    ),
    # Shared groups
    SharedBug(
        "an ack is answered before its commit",
        [Edit("broker.share.settling:SettleHandlers.update", "not done and not lost", "not lost")],
        kinds="redelivered",
        within=30,
        plan=_ambush("promote_behind_acks", ("sync", 2)),
        readers=_WORKERS,
    ),
    SharedBug(
        "a new leader does not wait for claims",
        [Edit("broker.share.leadership:Leadership.awaits_claims", "bool(awaited)", "False")],
        kinds="doubled revoked",
        within=30,
        plan=_ambush("kill_broker", ("none", 1), producers=1, duration_s=3),
        readers=_WORKERS | {"work_s": 0.5},
    ),
    SharedBug(
        "a claim from a lost tail is granted",
        [Edit(_GRANT, "offset >= surviving_end or ", "")],
        kinds="skipped",
        within=30,
        plan=_ambush("reuse_leased_offsets", ("async", 2)),
        readers=_WORKERS | {"work_s": 1.5},
    ),
    SharedBug(
        "a claim overlooks that its own nack was stored",
        [Edit(_GRANT, "parked.attempts >= claim.attempt", "False")],
        kinds="revoked miscounted early",
        within=30,
        plan=_ambush("nack_behind_a_cut", ("sync", 2)),
        readers=_WORKERS | {"retry_delay_s": 0.05},
    ),
    SharedBug(
        "a lease outlives a reset",
        [
            Edit(
                "broker.share.group:ShareGroup.queue_of",
                " and queue.progress.generation == named.generation",
                "",
            )
        ],
        kinds="skipped",
        within=30,
        plan=_ambush("reset_before_a_restart", ("none", 1)),
        readers=_WORKERS | {"members": 1, "work_s": 1.5},
    ),
    SharedBug(
        "a dead member keeps its leases",
        [Edit("broker.share.leadership:Leadership._remove", "list(member.leases.items())", "()")],
        kinds="stuck",
        within=30,
        traits="none kill_consumer slow",
    ),
    SharedBug(
        "an ack finishes the next message too",
        [Edit("broker.share.settling:SettleHandlers._finishing", "*run)", "run[0], run[1] + 1)")],
        kinds="skipped",
        within=30,
        traits="kill_consumer",
    ),
    SharedBug(
        "a heartbeat renews no lease",
        [Edit("broker.share.leadership:Leadership.renew", "member.renewed_ms = self.now_ms", "")],
        kinds="doubled revoked",
        within=30,
        traits="slow",
    ),
    SharedBug(
        "a lease ends while its message is arriving",
        [
            Edit(
                "client._consumer.shared.session:ShareSession._beat", " or connection.mid_frame", ""
            )
        ],
        kinds="doubled revoked miscounted redelivered",
        within=30,
        plan=_ambush("send_large_jobs", ("none", 1), narrow_link=True),
        readers=_WORKERS | {"session_timeout_s": 1},
    ),
    SharedBug(
        "a nack's delay is halved",
        [
            Edit(
                "broker.share.settling:SettleHandlers._nack_one",
                "in(delay_ms)",
                "in(delay_ms // 2)",
            )
        ],
        kinds="early",
        within=30,
        traits="fail",
    ),
    SharedBug(
        "a member that leaves is taken for dead",
        [
            Edit(
                "broker.share.settling:SettleHandlers.leave",
                "leadership.leave(member)",
                "leadership._die(member, 'it left')",
            )
        ],
        kinds="miscounted",
        within=30,
        traits="restart_consumer slow",
    ),
    SharedBug(
        "a cancelled message fires with its batch",
        [
            Edit(
                "broker.state.cancellations:Cancellations.indexes_in",
                "if not self._marks.count:",
                "if True:",
            )
        ],
        kinds="cancelled",
        within=30,
        traits="cancel",
    ),
    SharedBug(
        "a cancel that is repeated says that the message was delivered",
        [
            Edit(
                "broker.pending.cancelling:CancelHandler.cancel",
                "state.pending.cancellations.has(*request.timer, request.index)",
                "False",
            )
        ],
        kinds="cancelled",
        within=30,
        traits="cancel",
    ),
    *ARCHIVE_BUGS,
    *MEMBER_BUGS,
]
