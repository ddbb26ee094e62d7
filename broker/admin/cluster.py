"""What an operator asks of one replica: its status, a transfer, a promotion, a trim."""

import logging
from functools import partial

from keelmq.broker.admin.trim_plan import TrimPlanner
from keelmq.broker.archiving.service import ArchiveService
from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.scheduler import BrokerScheduler
from keelmq.broker.core.writes import Writes, reply_or_fail
from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.master.promotion import Promotion, PromotionRequest
from keelmq.broker.replication.raft.members import MemberChanges
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.changes import AccessChanged, Member
from keelmq.protocol.commands.cluster import (
    GetStatus,
    Learner,
    PlanTrim,
    Promote,
    ReplicaProgress,
    Role,
    SetReadOnly,
    TransferLeader,
    TrimLog,
)
from keelmq.protocol.errors import InvalidArgument, KeelError, WouldLoseData
from keelmq.protocol.rpc.connection import Call, Handlers

log = logging.getLogger("keelmq.broker")


class ClusterHandlers:
    def __init__(
        self,
        config: BrokerConfig,
        replica: Replica,
        scheduler: BrokerScheduler,
        writes: Writes,
        archive: ArchiveService,
    ) -> None:
        self._archive = archive
        self._config = config
        self._replica = replica
        self._store = replica.store
        self._scheduler = scheduler
        self._writes = writes

    def handlers(self) -> Handlers:
        return {
            GetStatus: self.status,
            TransferLeader: self.transfer,
            Promote: self.promote,
            SetReadOnly: self.set_read_only,
            PlanTrim: self.plan_trim,
            TrimLog: self.trim,
        }

    def status(self, call: Call, request: GetStatus) -> GetStatus.Reply:
        replica = self._replica
        store = self._store
        leader = replica.check_leading() if request.of_leader else replica.leader
        configuration = replica.node.configuration
        return GetStatus.Reply(
            mode=replica.config.mode,
            flush="sync" if store.options.sync_flush else "async",
            role=self._role(),
            standing_in=replica.standing_in,
            epoch=replica.node.epoch,
            leader_id=replica.leader_id,
            members=list(configuration.members),
            addresses=[it.address for it in configuration.members.values() if it.address],
            log_start=store.log.start,
            log_end=store.log.end,
            flushed=store.flusher.position,
            committed=store.watermark.position,
            read_only=store.state.read_only,
            min_in_sync=leader.quorum if leader else replica.node.hard_state.quorum,
            replicas=self._progress(leader) if leader else [],
            free_disk_bytes=max(0, store.space.free_bytes),
            feature_level=store.state.feature_level.level,
            problem=replica.node.problem or self._archive.problem,
            configuration=configuration.stamp,
            learners=[self._describe_learner(each) for each in configuration.learners],
        )

    def _describe_learner(self, learner: Member) -> Learner:
        obstacle = None
        if self._replica.leader is not None and learner.state == "joining":
            obstacle = MemberChanges(self._replica.node, self._replica.leader).obstacle_for(learner)
        return Learner(learner.id, learner.state, obstacle)

    def set_read_only(self, call: Call, request: SetReadOnly) -> None:
        self._replica.writer().append(AccessChanged(read_only=request.read_only))
        self._store.flusher.flush()
        log.info("the broker group is now %s", "read-only" if request.read_only else "writable")
        self._writes.reply_when_committed(call, SetReadOnly.Reply())

    async def plan_trim(self, call: Call, request: PlanTrim) -> PlanTrim.Reply:
        return await TrimPlanner(self._replica).plan(request)

    async def trim(self, call: Call, request: TrimLog) -> TrimLog.Reply:
        store = self._store
        retention = self._replica.check_leading().retention
        position = request.position
        if position > store.state.log_start:
            ends = retention.ends_at(position) if position in store.log.starts else None
            if ends is None:
                raise InvalidArgument(f"no sound segment begins at {position}: plan the trim again")
            losses = store.keeper.losses(position, ends)
            if request.consumed and (unread := await TrimPlanner(self._replica).unread(losses)):
                raise InvalidArgument(
                    f"the trim has stopped, since topic {unread[0].topic!r} now has unread "
                    f"messages before position {position}: plan it again"
                )
            self._replica.writer()  # This raises unless the broker may write now.
            retention.trim_toward(position)
            store.flusher.flush()
        work = retention.relocator.work_done + self._archive.uploads_done()
        return TrimLog.Reply(log_start=store.log.start, work=work)

    def transfer(self, call: Call, request: TransferLeader) -> None:
        if not self._replica.config.is_raft:
            raise InvalidArgument(
                f"broker group {self._config.broker_group!r} is not a Raft group: to change a "
                "master, use `keelmq cluster promote`"
            )
        done = partial(reply_or_fail, call, TransferLeader.Reply())
        self._replica.transfer_leadership(request.broker_id, done)

    def promote(self, call: Call, request: Promote) -> Promote.Reply | None:
        self._check_promotion(request)
        leader = self._replica.leader
        if leader is not None and request.min_in_sync in (None, leader.quorum):
            replicas = self._progress(leader)
            reached = [each.broker_id for each in replicas if each.position is not None]
            return self._promotion_reply(reached, lossless=True)
        done = partial(self._promotion_ended, call)
        promotion = PromotionRequest(request.force, request.min_in_sync, done)
        self._scheduler.guarded(self._replica.promote, promotion)
        return None

    def _check_promotion(self, request: Promote) -> None:
        config = self._replica.config
        name = self._config.broker_group
        if config.mode not in ("async", "sync"):
            fix = "use `keelmq cluster transfer`" if config.is_raft else "it has no slaves"
            raise InvalidArgument(f"broker group {name!r} has --replication {config.mode}: {fix}")
        if request.min_in_sync is not None and config.mode != "sync":
            raise InvalidArgument("--min-in-sync is only for groups with --replication sync")
        if (request.min_in_sync or 0) > len(config.members):
            raise InvalidArgument(f"--min-in-sync is more than the {len(config.members)} replicas")

    def _promotion_ended(self, call: Call, promotion: Promotion, error: KeelError | None) -> None:
        if isinstance(error, WouldLoseData):
            error = WouldLoseData(
                f"promoting broker {self._replica.config.me} might lose acknowledged messages: "
                f"{error}. Start the other replicas, or accept that with --force",
                details=error.details,
            )
        if error is not None:
            call.fail(error)
            return
        if promotion.forced:
            log.warning("promoted by force: acknowledged messages may have been lost")
        call.reply(self._promotion_reply(sorted(promotion.answers), lossless=not promotion.forced))

    def _promotion_reply(self, reached: list[int], *, lossless: bool) -> Promote.Reply:
        leader = self._replica.check_leading()
        return Promote.Reply(
            epoch=leader.epoch, lossless=lossless, reached=reached, min_in_sync=leader.quorum
        )

    def _role(self) -> Role:
        replica = self._replica
        if replica.leading:
            return "leader"
        if not replica.node.hard_state.intact:
            return "recovering"
        return "candidate" if replica.campaigning or replica.leader else "follower"

    def _progress(self, leader: Leader) -> list[ReplicaProgress]:
        replicas = [ReplicaProgress(self._replica.config.me, self._store.durable, True)]
        for peer, follower in leader.progress.items():
            position = follower.durable if follower.streaming else None
            replicas.append(ReplicaProgress(peer, position, follower in leader.in_sync.followers))
        return sorted(replicas)
