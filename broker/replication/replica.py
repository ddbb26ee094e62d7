"""This broker as a member of its broker group."""

from collections.abc import Callable, Sequence
from functools import partial

from keelmq.broker.replication.follower import Follower, describe_unrelated_log
from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.master.policy import ManualPolicy
from keelmq.broker.replication.master.promotion import PromotionRequest
from keelmq.broker.replication.node import Node
from keelmq.broker.replication.policy import LeaderPolicy
from keelmq.broker.replication.raft.policy import RaftPolicy
from keelmq.broker.replication.raft.transfer import TransferDone
from keelmq.broker.replication.repair.rejoin import Rejoin
from keelmq.broker.replication.repair.scrub import Scrubber
from keelmq.broker.replication.repair.truncation import Truncator
from keelmq.broker.replication.roles import Roles, not_leader_error
from keelmq.broker.state.epochs import leader_of
from keelmq.broker.store.reindex import Reindexer
from keelmq.broker.store.writer import Writer
from keelmq.protocol.commands import replication as wire
from keelmq.protocol.errors import Busy, KeelError, StorageError, Unavailable, UnsupportedVersion
from keelmq.protocol.packing import Buffer


class Replica:
    """Tells the handlers whether they may read and write, and routes ticks and peers' messages.

    Three checks come before any message is routed. One about an unrelated log is refused, and so is
    one from a removed replica. One with a higher epoch makes this replica adopt that epoch and drop
    its role. After every event it calls `on_role_changed` if anything that clients can see of its
    role has changed, and `on_members_changed` if another configuration is in force.
    """

    def __init__(self, node: Node, reindexer: Reindexer) -> None:
        self.node = node
        self.store = node.store
        self.config = node.config
        self.scrubber = Scrubber(node, partial(reindexer.begin, "the log was repaired"))
        self.on_role_changed: Callable[[], None] = lambda: None
        self.on_members_changed: Callable[[], None] = lambda: None
        self._reindexer = reindexer
        self._truncator = Truncator(node, self._on_truncated, self._on_durable)
        self._roles = Roles(node, self._truncator)
        policy_class = RaftPolicy if node.config.is_raft else ManualPolicy
        self.policy: LeaderPolicy = policy_class(node, self._roles)
        self._rejoin: Rejoin | None = None  # exists while the replica is not intact
        self._had_leader_at_tick = 0
        self._announced_role: tuple[object, ...] = ()
        self._announced_configuration = node.configuration
        self._indexes_checked = False
        self._stopped = False
        self.store.on_durable = self._on_durable
        self.store.on_written = self._on_written
        node.on_persisted = self._after_event

    # What the handlers ask

    @property
    def leader(self) -> Leader | None:
        """The leader's role, if this replica has it. Each epoch has a new object."""
        return self._roles.leader

    @property
    def leading(self) -> bool:
        """Whether clients should come here."""
        leader = self._roles.leader
        return leader is not None and (leader.established or self.policy.leads_before_established)

    @property
    def leader_id(self) -> int | None:
        return self.policy.leader_id

    @property
    def campaigning(self) -> bool:
        return self.policy.campaigning

    @property
    def elections_started(self) -> int:
        return self.policy.election.campaigns if isinstance(self.policy, RaftPolicy) else 0

    @property
    def readable(self) -> bool:
        """This is false while it rebuilds its state, or has yet to copy the start of a log."""
        store = self.store
        has_start = store.state.complete and store.state.log_start >= store.log.start
        return self._roles.leader is not None or (has_start and not store.replaying)

    @property
    def standing_in(self) -> bool:
        """Whether it serves readers while the broker group can take no writes."""
        if self._roles.leader is not None:
            return self._roles.leader.below_min_in_sync
        return (
            self.node.ticks - self._had_leader_at_tick >= self.policy.stand_in_after_ticks
            and self.leader_id is None
            and self.readable
            and self.node.is_voter
            and not self.node.shutting_down
        )

    def check_reading(self) -> None:
        if not self.standing_in:
            self.check_leading()

    def check_leading(self) -> Leader:
        leader = self._roles.leader
        if leader is None:
            raise not_leader_error(self.node, self.leader_id, outcome_unknown=False)
        if not self.leading:
            raise Busy("the broker group's leadership is changing hands")
        return leader

    def writer(self) -> Writer:
        """Return the leader's writer, or raise the reason why nothing may be written now."""
        leader = self.check_leading()
        if refusal := leader.refusal():
            raise refusal
        return leader.writer

    def check_feature_level(self, level: int, what: str) -> None:
        """Do as `writer` does, and raise too unless the log may have records of this level."""
        self.writer()
        if self.store.state.feature_level.level >= level:
            return
        followers = self.check_leading().progress.values()
        name = self.store.options.broker_group
        problem = f"{what} needs feature level {level} in broker group {name!r}"
        if any(each.streaming and each.feature_level < level for each in followers):
            raise UnsupportedVersion(f"{problem}: upgrade all its brokers")
        raise Unavailable(f"{problem}, which it gets once all its brokers have been up together")

    def when_committed(self, callback: Callable[[KeelError | None], object]) -> None:
        """Call back once all that is in the log now is committed, or with why it may never be."""
        if self._roles.leader is None:
            callback(not_leader_error(self.node, self.leader_id, outcome_unknown=True))
        else:
            self.store.watermark.when_past(self.store.log.end, callback)

    # What operators and the server ask

    def transfer_leadership(self, target: int, done: TransferDone) -> None:
        """The caller must have checked that this is a Raft group."""
        assert isinstance(self.policy, RaftPolicy)
        self.policy.transfer.request(self.check_leading(), target, done)

    def hand_over(self, done: TransferDone) -> None:
        """Transfer a Raft group's leadership to whichever follower is best able to take it."""
        assert isinstance(self.policy, RaftPolicy)
        successor = self.policy.transfer.successor(self.check_leading())
        if successor is None:
            raise Unavailable("no other broker can take over from the leader now")
        self.policy.transfer.request(self.check_leading(), successor.peer, done, pins=False)

    def promote(self, request: PromotionRequest) -> None:
        """The caller must have checked that this is not a Raft group."""
        assert isinstance(self.policy, ManualPolicy)
        self.policy.promote(request)

    def begin_shutdown(self) -> None:
        """Transfer the leadership, or let the slaves catch up. Wait for `ready_to_stop` next."""
        self.node.mark_shutting_down()
        if self._roles.leader is not None:
            self.policy.begin_shutdown(self._roles.leader)

    @property
    def ready_to_stop(self) -> bool:
        return self._roles.leader is None or self.policy.ready_to_stop(self._roles.leader)

    def stop(self) -> None:
        """Ignore ticks and messages from here on, so that the log no longer grows."""
        self._roles.resign()
        self._stopped = True
        self.policy.on_stopped()
        self._after_event()

    # Events from the clock and the network

    def tick(self) -> None:
        if self._stopped:
            return
        self.node.tick()
        self.scrubber.tick()
        self._truncator.tick()
        if self.leader_id is not None:
            self._had_leader_at_tick = self.node.ticks
        if self._roles.leader is not None:
            self._roles.leader.tick()
        self.policy.tick()
        if self._rejoin is not None:
            self._rejoin.tick()
        self._roles.tick_collector()
        self._after_event()

    def receive(self, peer: int, message: wire.PeerMessage, payload: memoryview) -> None:
        node = self.node
        if self._stopped:
            return
        if message.lineage and node.log_id not in (0, message.lineage):
            self._refuse_unrelated_log(peer, message)
            return
        if isinstance(message, wire.NotAMember):
            node.note_settled(message.settled)
            return
        if self._is_from_outsider(peer, message):
            self._answer_outsider(peer, message)
            return
        if self.config.rank(message.epoch) > self.config.rank(node.epoch):
            node.persist(epoch=message.epoch, min_in_sync=None)
            self._roles.drop()
            self.policy.on_higher_epoch(message.epoch)
        match message:
            case wire.LeaderHeartbeat():
                self._on_heartbeat(peer, message)
            case wire.Append() | wire.CommitNotice():
                self._on_stream(peer, message, payload)
            case wire.Ack() if message.epoch == node.epoch:
                self._on_ack(peer, message)
            case wire.Resign() if message.epoch == node.epoch:
                self.disconnected(peer)
            case _ if not self.store.replaying:
                self._on_other(peer, message, payload)
        self._after_event()

    def disconnected(self, peer: int) -> None:
        roles = self._roles
        if roles.leader is not None:
            roles.leader.disconnected(peer)
        elif roles.follower is not None and roles.follower.source == peer:
            roles.follower.disconnected()
            self.policy.on_source_lost()
        self._after_event()

    def _is_from_outsider(self, peer: int, message: wire.PeerMessage) -> bool:
        """A leader or a candidate may be a member by a record that this log has yet to get."""
        return (
            peer not in self.node.configuration.members
            and self.leader_id not in (None, peer)
            and not isinstance(message, wire.LeaderHeartbeat)
        )

    def _answer_outsider(self, peer: int, message: wire.PeerMessage) -> None:
        """It may be a voter that cannot become intact until this learner has answered."""
        node = self.node
        node.send(peer, wire.NotAMember(settled=node.hard_state.settled))
        if isinstance(message, wire.VoteRequest) and not self.store.replaying:
            node.send(
                peer, node.vote_reply(message.round, granted=False, leading=self.leader is not None)
            )

    def _on_heartbeat(self, peer: int, heartbeat: wire.LeaderHeartbeat) -> None:
        follower = self._follow(peer, heartbeat.epoch)
        if follower is None:
            self.node.send(peer, wire.Ack())  # Its epoch tells the sender that it is deposed.
            return
        if peer == leader_of(heartbeat.epoch):
            self.node.persist(quorum=heartbeat.quorum)
            self.node.note_settled(heartbeat.settled)
        follower.on_heartbeat(heartbeat, is_sign_of_life=self.policy.on_heartbeat(heartbeat))

    def _follow(self, peer: int, epoch: int) -> Follower | None:
        """Follow the sender of a heartbeat. Return None if it must not be followed."""
        is_current = self.config.rank(epoch) == self.config.rank(self.node.epoch)
        if not is_current or not self.policy.may_follow(peer, epoch):
            return None
        if self._roles.follower is None or self._roles.follower.epoch != epoch:
            self.policy.follow(peer, epoch)
            if self._rejoin is not None:
                self._rejoin.survey()
        return self._roles.follower

    def _on_stream(
        self, peer: int, message: wire.Append | wire.CommitNotice, payload: memoryview
    ) -> None:
        """These are no sign of life, since records may still arrive from a leader that has died."""
        follower = self._roles.follower
        if follower is None or follower.source != peer or follower.epoch != message.epoch:
            return
        if isinstance(message, wire.Append):
            follower.on_append(message, payload)
        else:
            follower.on_commit(message.commit)

    def _on_ack(self, peer: int, ack: wire.Ack) -> None:
        roles = self._roles
        if roles.leader is not None:
            roles.leader.on_ack(peer, ack)
            self.policy.on_ack()
        elif roles.collector is not None and roles.collector.peer == peer:
            roles.collector.on_ack(ack)

    def _on_other(self, peer: int, message: wire.PeerMessage, payload: memoryview) -> None:
        """Handle the messages that need a state which is up to date with the log."""
        match message:
            case wire.VoteRequest():
                granted = message.kind == "survey" or self.policy.on_vote_request(peer, message)
                leading = self._roles.leader is not None
                reply = self.node.vote_reply(message.round, granted=granted, leading=leading)
                self.node.send(peer, reply)
            case wire.VoteReply():
                if self._rejoin is not None:
                    self._rejoin.on_vote_reply(peer, message)
                self.policy.on_message(peer, message)
            case wire.TimeoutNow() | wire.CollectLog():
                self.policy.on_message(peer, message)
            case wire.RepairRequest():
                self.scrubber.on_repair_request(peer, message)
            case wire.RepairReply():
                self.scrubber.on_repair_reply(peer, message.position, payload)

    def _refuse_unrelated_log(self, peer: int, message: wire.PeerMessage) -> None:
        problem = describe_unrelated_log(self.node, peer)
        self.node.report_problem("log", problem)
        peer_leads = isinstance(message, wire.LeaderHeartbeat) or (
            isinstance(message, wire.VoteReply) and message.leading
        )
        if peer_leads and not self.node.in_touch and self._roles.leader is None:
            raise StorageError(problem)  # This broker is the newcomer, so it is the one at fault.

    # Events from the store

    def _on_truncated(self) -> None:
        self._reindexer.cancel()
        self._indexes_checked = False
        self.scrubber.on_truncated()

    def _on_written(self, position: int, size: int, buffers: Sequence[Buffer]) -> None:
        if self._roles.leader is not None:
            self._roles.leader.on_written(position, size, buffers)

    def _on_durable(self) -> None:
        if self._roles.leader is not None:
            self._roles.leader.advance_commit()
        elif self._roles.follower is not None:
            self._roles.follower.send_ack()
        self._after_event()

    def _after_event(self) -> None:
        """Act on what the last event has made true."""
        node = self.node
        follower = self._roles.follower
        if node.hard_state.intact:
            self._rejoin = None
        elif self._rejoin is None:
            self._rejoin = Rejoin(node)
        elif follower is not None and self._rejoin.is_complete(follower):
            node.persist(intact=True)
            follower.send_ack()
        self.policy.after_event()
        if node.configuration is not self._announced_configuration:
            self._announced_configuration = node.configuration
            self.on_members_changed()
        if not self._indexes_checked and self.readable:
            self._indexes_checked = True
            self._reindexer.check_files()
        role = self._roles.leader, self.leading, self.standing_in, node.epoch, self.readable
        if role != self._announced_role:
            self._announced_role = role
            self.on_role_changed()
