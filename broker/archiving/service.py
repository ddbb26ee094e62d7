"""Runs each topic's retention while this broker leads, and answers `get_retention`."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random

from keelmq.broker.archiving.collector import Collector
from keelmq.broker.archiving.expiry import Expiry, first_unexpired
from keelmq.broker.archiving.gate import Gate
from keelmq.broker.archiving.policy import Policy
from keelmq.broker.archiving.reach import Reach, confirm_probe
from keelmq.broker.archiving.term import Chore, Term
from keelmq.broker.archiving.uploader import Uploader
from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import BrokerScheduler
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.changes import ArchiveChanged
from keelmq.broker.store.keeper import Keeper, QueueEnds
from keelmq.broker.store.reader import QueueReader
from keelmq.protocol.commands.topics import GetRetention, TopicLayout
from keelmq.protocol.errors import KeelError, StorageError
from keelmq.protocol.retention import DEFAULT_RETENTION, FOREVER
from keelmq.protocol.rpc.connection import Call, Handlers

log = logging.getLogger("keelmq.archive")

_LOOK_EVERY_TICKS = 10


class Leadership:
    """Owns the parts of archiving, and their chores, for one leadership."""

    def __init__(
        self, term: Term, may_lose: Callable[[QueueEnds], bool], checks_early: bool
    ) -> None:
        self.term = term
        self._checks_early = checks_early
        self._reach = Reach(term)
        self.collector = Collector(term, self._reach)
        self.uploader = Uploader(term, self._reach, self.collector)
        self._expiry = Expiry(term, self.collector, may_lose)
        self.gate = Gate(term, self.uploader, self._expiry)
        chore = partial(Chore, term.scheduler)
        self._checking = chore(self._reach.check, "the archive cannot be used")
        self._uploading = chore(self.uploader.run, "the log waits for the archive, and grows")
        self._expiring = chore(self._expiry.run, "some messages outlast their topic's retention")
        self._collecting = chore(self.collector.run, "old objects stay in the archive for now")

    @property
    def error(self) -> KeelError | None:
        if self.uploader.wanted:
            return self._uploading.error
        return None if self._reach.is_known else self._checking.error

    def tick(self, *, looks: bool) -> None:
        term = self.term
        if term.leader.refusal() is not None:
            return
        if self.uploader.wanted:
            self._uploading.start()
        if not looks or not term.policy.may_write:
            return
        if term.policy.default_ms != term.store.state.archive.settings.topic_retention_ms:
            with suppress(KeelError):
                term.append(ArchiveChanged(topic_retention_ms=term.policy.default_ms))
        if self._expiry.is_due:
            self._expiring.start()
        if term.store.archive.backend is None:
            return
        if self._checks_early and not self._reach.is_known and not self.uploader.wanted:
            self._checking.start()
        if self.collector.is_due:
            self._collecting.start()

    def close(self) -> None:
        for chore in self._checking, self._uploading, self._expiring, self._collecting:
            chore.cancel()


class ArchiveService(Keeper):
    """Owns the present `Leadership`, if any, and is the store's `Keeper`.

    A follower only checks that it reaches the archive, from which it may have to read.
    """

    def __init__(
        self,
        config: BrokerConfig,
        replica: Replica,
        scheduler: BrokerScheduler,
        topics: TopicLookup,
        reads: Reads,
        writes: Writes,
        may_lose: Callable[[QueueEnds], bool],
        random: Random,
    ) -> None:
        self.policy = Policy(replica.store, config.topic_retention_ms)
        self._config = config
        self._replica = replica
        self._store = replica.store
        self._topics = topics
        self._reads = reads
        self._writes = writes
        self._may_lose = may_lose
        self._new_term = partial(Term, replica, scheduler, reads, writes, self.policy, random)
        self._confirming = Chore(
            scheduler, partial(confirm_probe, self._store), "this replica cannot use the archive"
        )
        self._leadership: Leadership | None = None
        self._ticks = 0

    def handlers(self) -> Handlers:
        return {GetRetention: self._get_retention}

    @property
    def leadership(self) -> Leadership | None:
        self.role_changed()
        return self._leadership

    def role_changed(self) -> None:
        """A leadership must know which topics have objects before a request can delete one."""
        leader: Leader | None = self._replica.leader
        if self._leadership is not None and self._leadership.term.leader is not leader:
            self._leadership.close()
            self._leadership = None
        if self._leadership is None and leader is not None:
            self._leadership = Leadership(
                self._new_term(leader), self._may_lose, checks_early=self._config.names_archive
            )

    @property
    def problem(self) -> str | None:
        """Why this broker cannot use the archive, if it has to."""
        if leadership := self.leadership:
            error = leadership.error
        else:
            error = self._confirming.error if self._must_confirm else None
        return None if error is None else str(error)

    def uploads_done(self) -> int:
        """Count this leader's, for a trim that waits for them. Raise if they have stopped."""
        assert self.leadership is not None
        if self.leadership.uploader.wanted and (error := self.leadership.error):
            raise StorageError(f"the log cannot be trimmed until it is archived: {error}")
        return self.leadership.uploader.work_done

    @property
    def _must_confirm(self) -> bool:
        settings = self._store.state.archive.settings
        is_in_use = self._store.archive.backend or self._store.state.archive.has_objects
        return settings.probe_id not in (0, self._store.archive.confirmed_probe_id) and bool(
            is_in_use
        )

    def tick(self) -> None:
        self._ticks += 1
        if leadership := self.leadership:
            leadership.tick(looks=self._ticks % _LOOK_EVERY_TICKS == 0)
        elif self._replica.readable and self._must_confirm:
            self._confirming.start()

    def close(self) -> None:
        self._confirming.cancel()
        if self._leadership is not None:
            self._leadership.close()

    def share_used(self, layout: TopicLayout, offset: int, reader: QueueReader) -> float:
        """Tell how near a message is to expiring, by age or by the log's size, from 0 to 1."""
        options = self._store.options
        retention_ms = self.policy.retention_of(layout)
        steady_ms, position = reader.place_of(offset)
        now_ms = self._replica.check_leading().writer.clock.steady_ms()
        age_ms = 0 if steady_ms is None else now_ms - steady_ms
        share = age_ms / (retention_ms or options.retention_ms)
        is_held = retention_ms is not None and (
            self.policy.has_archive or retention_ms > options.retention_ms
        )
        if options.retention_bytes and position is not None and not is_held:
            share = max(share, (self._store.log.end - position) / options.retention_bytes)
        return share

    async def _get_retention(self, call: Call, request: GetRetention) -> None:
        steady_ms = self._replica.check_leading().writer.clock.steady_ms()
        reply = GetRetention.Reply(
            retention_ms=DEFAULT_RETENTION,
            log_retention_ms=self._store.options.retention_ms,
            log_retention_bytes=self._store.options.retention_bytes,
            has_archive=self.policy.has_archive,
            archived_bytes=0,
            expiring=0,
        )
        if request.topic_id is None:
            self._writes.reply_when_readable(call, reply)
            return
        layout = self._topics.with_id(request.topic_id).layout
        if request.proposed_ms is not None:
            layout = layout.model_copy(update={"retention_ms": request.proposed_ms})
        retention_ms = self.policy.retention_of(layout)
        if request.proposed_ms is not None:

            def count(_queue: int, reader: QueueReader) -> int:
                return first_unexpired(retention_ms, steady_ms, reader) - reader.start

            queues = self._topics.local_queues(layout)
            reply.expiring = sum(await self._reads.search_each(layout.topic_id, queues, count))
        is_forever = retention_ms == math.inf
        reply.retention_ms = FOREVER if is_forever else int(retention_ms or DEFAULT_RETENTION)
        reply.archived_bytes = self._store.state.archive.totals(layout.topic_id).size_bytes
        self._writes.reply_when_readable(call, reply)

    # The store's `Keeper`

    def passable(self, cuts: list[int]) -> list[int]:
        return self._gate().passable(cuts)

    def losses(self, cut: int, ends: QueueEnds) -> QueueEnds:
        return self._gate().losses(cut, ends)

    def give_up(self, losses: QueueEnds) -> bool:
        return self._gate().give_up(losses)

    def _gate(self) -> Gate:
        assert self.leadership is not None  # Only a leader's retention asks.
        return self.leadership.gate
