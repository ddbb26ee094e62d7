"""The public `Admin`. It checks each call's arguments, and hands the call on by subject."""

import asyncio
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import Literal

from keelmq.client._admin.brokers import (
    MAX_BROKER_ID,
    STATUS_TIMEOUT_S,
    BrokerAdmin,
    BrokerInfo,
    Promotion,
    Trim,
)
from keelmq.client._admin.dead_letters import (
    DeadLetterPage,
    DeadLetterTopic,
    PageStart,
    Resender,
    ResendReport,
    checked_ids,
)
from keelmq.client._admin.forget import forget_broker_group
from keelmq.client._admin.groups import (
    GroupAdmin,
    GroupDescription,
    GroupInfo,
    OffsetChange,
    Skipped,
)
from keelmq.client._admin.messages import (
    MessageFinder,
    StoredMessage,
    checked_body_limit,
    checked_limit,
    checked_search,
)
from keelmq.client._admin.retention import RetentionPreview, preview_retention
from keelmq.client._admin.status import ClusterStatus
from keelmq.client._admin.stored_queue import OffsetSpec
from keelmq.client._admin.topics import TopicAdmin, TopicDescription, TopicInfo
from keelmq.client._admin.waiting import DelayedPage, Mark, RetryPage, TransactionPage, WaitingWork
from keelmq.client._aio import check_loop
from keelmq.client._handles import cancel_delayed
from keelmq.client._net.cluster import Cluster
from keelmq.client._net.leader import REQUEST_TIMEOUT_S
from keelmq.client._validate import Seconds, checked_bool, seconds, whole_number
from keelmq.protocol.addresses import check_address
from keelmq.protocol.batch import Key
from keelmq.protocol.commands.cluster import AddReplica, PlanTrim, Promote, RemoveReplica
from keelmq.protocol.commands.topics import CreateTopic, UpdateTopic
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.limits import DEFAULT_TOPIC_QUEUES, MAX_TOPIC_QUEUES
from keelmq.protocol.names import check_group_name, check_name
from keelmq.protocol.retention import parse_retention
from keelmq.protocol.text import safe_repr
from keelmq.protocol.units import parse_size


class Admin:
    """Inspects and changes a cluster. A client offers it as `mq.admin`.

    A call retries each of its requests for up to 10 s.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._loop = asyncio.get_running_loop()
        self._unchecked_cluster = cluster

    @property
    def _cluster(self) -> Cluster:
        """Every call comes through here, so none can wait on another event loop."""
        check_loop(self._loop)
        return self._unchecked_cluster

    @property
    def _topics(self) -> TopicAdmin:
        return TopicAdmin(self._cluster)

    @property
    def _brokers(self) -> BrokerAdmin:
        return BrokerAdmin(self._cluster)

    async def create_topic(
        self,
        name: str,
        queues: int = DEFAULT_TOPIC_QUEUES,
        brokers: Iterable[str] | None = None,
        *,
        retention: float | timedelta | str | None = None,
    ) -> TopicInfo:
        """Create a topic on the named broker groups, or on all. Repeating it does no harm.

        `retention` is seconds, a `timedelta`, or text such as `"30d"`, `"forever"` or `"default"`.
        """
        request = CreateTopic(
            name=check_name(name, "topic name"),
            queues=whole_number(queues, "queues", 1, MAX_TOPIC_QUEUES),
            brokers=None if brokers is None else _checked_broker_groups(brokers),
            retention_ms=None if retention is None else parse_retention(retention),
        )
        return await self._topics.create(request)

    async def update_topic(
        self,
        name: str,
        *,
        queues: int | None = None,
        retention: float | timedelta | str | None = None,
    ) -> TopicInfo:
        """Grow a topic to `queues` queues, which remaps its keys, or change its `retention`.

        A shorter retention deletes the older messages at once.
        """
        if queues is None and retention is None:
            raise InvalidArgument("say what to change: give queues, retention or both")
        request = UpdateTopic(
            name=check_name(name, "topic name"),
            queues=None if queues is None else whole_number(queues, "queues", 1, MAX_TOPIC_QUEUES),
            retention_ms=None if retention is None else parse_retention(retention),
        )
        return await self._topics.update(request)

    async def preview_retention(
        self, name: str, retention: float | timedelta | str
    ) -> RetentionPreview:
        """Tell how many messages this retention would delete at once. Nothing changes."""
        proposed_ms = parse_retention(retention)
        return await preview_retention(self._cluster, await self._topics.layout(name), proposed_ms)

    async def delete_topic(self, name: str) -> None:
        """Delete a topic with all its messages."""
        await self._topics.delete(check_name(name, "topic name"))

    async def list_topics(self) -> list[TopicInfo]:
        """List all topics, by name."""
        return await self._topics.summaries()

    async def describe_topic(self, name: str, *, partial: bool = False) -> TopicDescription:
        """Tell which broker group stores each queue, its offsets, and how long they are kept.

        With `partial`, the queues of a broker group that does not answer soon are `unreachable`.
        """
        return await self._topics.describe(name, allow_partial=partial)

    async def list_groups(self) -> list[GroupInfo]:
        """List all consumer groups that have offsets or members, by name."""
        groups = await self._group_admin()
        return await groups.summaries()

    async def describe_group(self, name: str) -> GroupDescription:
        """List a group's members, and how far it has come in each queue."""
        name = check_group_name(name)
        groups = await self._group_admin()
        return await groups.describe(name)

    async def reset_group(
        self,
        name: str,
        to: Literal["earliest", "latest"] | int | datetime,
        *,
        topic: str | None = None,
        queue: int | None = None,
        dry_run: bool = False,
    ) -> list[OffsetChange]:
        """Move a group's committed offsets, in all its topics and queues unless told which.

        With a topic, the group may be new. Running members go on from the new offsets. Nothing
        changes if any part of the request is invalid.
        """
        name = check_group_name(name)
        spec = OffsetSpec.checked(to, "to")
        layout = None if topic is None else await self._topics.layout(topic)
        groups = await self._group_admin()
        return await groups.reset(name, spec, layout, queue, dry_run)

    async def skip_messages(
        self, group: str, topic: str, queue: int, *, count: int = 1, dry_run: bool = False
    ) -> Skipped:
        """Move a group's committed offset in one queue past the next `count` messages.

        If the last of them is in a batch that cannot be read, the rest of that batch goes too.
        """
        group = check_group_name(group)
        count = whole_number(count, "count", least=1)
        layout = await self._topics.layout(topic)
        groups = await self._group_admin()
        return await groups.skip(group, layout, queue, count, dry_run)

    async def delete_group(self, name: str) -> None:
        """Forget a group's offsets. Raises `GroupConflict` while it has members."""
        name = check_group_name(name)
        groups = await self._group_admin()
        await groups.delete(name)

    async def find_messages(
        self,
        topic: str | None = None,
        *,
        key: Key | None = None,
        id: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 100,
        max_body_bytes: int | None = None,
    ) -> list[StoredMessage]:
        """Find the newest messages that match all that is given, the newest first.

        The brokers search backwards, into the archive, until they have `limit` or come to `since`.
        """
        request = checked_search(key, id, since, until, limit)
        if topic is None:
            layouts = await self._topics.layouts()
        else:
            layout = await self._topics.layout(topic)
            layouts = [layout]
            request.topic_id = layout.topic_id
        return await MessageFinder(self._cluster, layouts, max_body_bytes).find(request)

    async def get_message(self, topic: str, queue: int, offset: int) -> StoredMessage | None:
        """Read the message at an offset, or return None if the queue has none there."""
        offset = whole_number(offset, "the offset")
        finder = MessageFinder(self._cluster, [await self._topics.layout(topic)], None)
        return await finder.get(topic, queue, offset)

    async def browse_messages(
        self,
        topic: str,
        queue: int,
        start: Literal["earliest", "latest"] | int | datetime = "latest",
        *,
        limit: int = 100,
        max_body_bytes: int | None = None,
    ) -> list[StoredMessage]:
        """Read a queue's messages in order, from an offset or a time. "latest" gives its last."""
        spec = OffsetSpec.checked(start, "start")
        limit = checked_limit(limit)
        finder = MessageFinder(self._cluster, [await self._topics.layout(topic)], max_body_bytes)
        return await finder.browse(topic, queue, spec, limit)

    async def list_dead_letters(
        self,
        group: str,
        *,
        include_resent: bool = False,
        start: str | None = None,
        limit: int = 100,
        max_body_bytes: int | None = None,
    ) -> DeadLetterPage:
        """List a page of a group's dead letters. `start` is the `next` of the page before.

        `include_resent` adds those that were resent or dismissed.
        """
        page_start = PageStart.checked(start)
        limit = checked_limit(limit)
        include_resent = checked_bool(include_resent, "include_resent")
        max_body_bytes = checked_body_limit(max_body_bytes)
        dead_letters = await DeadLetterTopic.find(self._cluster, check_group_name(group))
        return await dead_letters.page(page_start, limit, include_resent, max_body_bytes)

    async def resend_dead_letters(
        self,
        group: str,
        ids: Iterable[str] | None = None,
        *,
        on_progress: Callable[[ResendReport], object] | None = None,
    ) -> ResendReport:
        """Give a group's dead letters back to it alone: all, or those with these ids.

        Each is resent once, so a call that failed half way can be repeated. A dismissed one is
        resent only by its id.
        """
        chosen = None if ids is None else checked_ids(ids)
        dead_letters = await DeadLetterTopic.find(self._cluster, check_group_name(group))
        return await Resender(self._cluster, dead_letters, chosen, on_progress).resend()

    async def dismiss_dead_letters(self, group: str, ids: Iterable[str] | None = None) -> int:
        """Give up a group's dead letters: all, or those with these ids. Return how many."""
        chosen = None if ids is None else checked_ids(ids)
        dead_letters = await DeadLetterTopic.find(self._cluster, check_group_name(group))
        return await dead_letters.dismiss(chosen)

    async def list_retries(
        self, group: str, *, topic: str | None = None, limit: int = 100, start: str | None = None
    ) -> RetryPage:
        """List a page of a group's parked messages, each queue's in the order of their offsets."""
        group = check_group_name(group)
        mark = Mark.checked(start)
        limit = checked_limit(limit)
        page = await (await self._waiting_work(topic)).retries(group, mark, limit)
        if not page.retries:
            await (await self._group_admin()).check_exists(group)
        return page

    async def retry_now(
        self, group: str, *, topic: str | None = None, ids: Iterable[str] | None = None
    ) -> int:
        """Make a group's parked messages due: all, or those with these ids. Return how many.

        The messages that a chosen one waits behind become due too, and come first.
        """
        group = check_group_name(group)
        chosen = None if ids is None else checked_ids(ids)
        count = await (await self._waiting_work(topic)).retry_now(group, chosen)
        if not count:
            await (await self._group_admin()).check_exists(group)
        return count

    async def list_delayed(
        self, topic: str | None = None, *, limit: int = 100, start: str | None = None
    ) -> DelayedPage:
        """List a page of the delayed messages, the soonest first."""
        mark = Mark.checked(start)
        limit = checked_limit(limit)
        return await (await self._waiting_work(topic)).delayed(mark, limit)

    async def cancel_delayed(self, handle: str) -> bool:
        """Cancel a delayed message by its `handle`. Return False if it has been delivered."""
        return await cancel_delayed(self._cluster, handle, REQUEST_TIMEOUT_S)

    async def list_transactions(
        self, topic: str | None = None, *, limit: int = 100, start: str | None = None
    ) -> TransactionPage:
        """List a page of the open transactions, the oldest first."""
        mark = Mark.checked(start)
        limit = checked_limit(limit)
        return await (await self._waiting_work(topic)).transactions(mark, limit)

    async def brokers(self) -> list[BrokerInfo]:
        """List the live brokers, or those last known if every NameServer is down."""
        return await self._brokers.brokers()

    async def cluster_status(self, timeout: Seconds = STATUS_TIMEOUT_S) -> ClusterStatus:
        """Ask every broker for its status. One that takes longer than `timeout` is unreachable."""
        return await self._brokers.status(seconds(timeout, "timeout"))

    async def transfer_leader(self, name: str, id: int) -> None:
        """Hand a Raft group's leadership to one of its brokers, and wait until that one leads."""
        name = check_name(name, "broker name")
        await self._brokers.transfer_leader(name, whole_number(id, "id", most=MAX_BROKER_ID))

    async def add_replica(self, name: str, id: int, address: str) -> None:
        """Add a running broker to a Raft group, or give a member a new address.

        It returns once that broker has copied the log, and votes. Repeating it does no harm.
        """
        name = check_name(name, "broker name")
        id = whole_number(id, "id", most=MAX_BROKER_ID)
        request = AddReplica(broker_id=id, address=check_address(address))
        await self._brokers.add_replica(name, request)

    async def remove_replica(self, name: str, id: int) -> bool:
        """Take a broker out of a Raft group, even its leader. Return whether it was a member.

        Raises `WouldLoseQuorum` if the others could not go on without it.
        """
        name = check_name(name, "broker name")
        request = RemoveReplica(broker_id=whole_number(id, "id", most=MAX_BROKER_ID))
        return await self._brokers.remove_replica(name, request)

    async def promote(
        self, name: str, id: int, *, min_in_sync: int | None = None, force: bool = False
    ) -> Promotion:
        """Make a slave the master. It is tried once.

        Raises `WouldLoseData` if acknowledged messages might be lost, unless `force` accepts that.
        """
        name = check_name(name, "broker name")
        id = whole_number(id, "id", most=MAX_BROKER_ID)
        if min_in_sync is not None:
            min_in_sync = whole_number(min_in_sync, "min_in_sync", 1, MAX_BROKER_ID + 1)
        request = Promote(force=checked_bool(force, "force"), min_in_sync=min_in_sync)
        return await self._brokers.promote(name, id, request)

    async def drain(self, name: str, *, undo: bool = False) -> None:
        """Make a broker group read-only, or with `undo` let it take messages again."""
        name = check_name(name, "broker name")
        await self._brokers.set_read_only(name, not checked_bool(undo, "undo"))

    async def forget_broker_group(self, name: str) -> None:
        """Free the name of a broker group that is gone for good, for another log to take."""
        check_name(name, "broker name")
        await forget_broker_group(self._cluster, name)

    async def trim(
        self,
        name: str,
        *,
        older_than: Seconds | None = None,
        to_size: int | str | None = None,
        consumed: bool = False,
        dry_run: bool = False,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> Trim:
        """Delete a broker group's oldest segments, as far as all the conditions given allow.

        With none it deletes what is `consumed`. `on_progress` gets the bytes freed, and the goal.
        """
        name = check_name(name, "broker name")
        age_s = None if older_than is None else seconds(older_than, "older_than")
        request = PlanTrim(
            older_than_ms=None if age_s is None else round(age_s * 1000),
            to_bytes=None if to_size is None else whole_number(parse_size(to_size), "to_size"),
            consumed=checked_bool(consumed, "consumed") or (older_than is None and to_size is None),
            dry_run=checked_bool(dry_run, "dry_run"),
        )
        return await self._brokers.trim(name, request, on_progress)

    async def _waiting_work(self, topic: str | None) -> WaitingWork:
        if topic is None:
            return WaitingWork(self._cluster, await self._topics.layouts(), one_topic=False)
        return WaitingWork(self._cluster, [await self._topics.layout(topic)], one_topic=True)

    async def _group_admin(self) -> GroupAdmin:
        return GroupAdmin(self._cluster, await self._topics.layouts())


def _checked_broker_groups(brokers: object) -> list[str]:
    names = [brokers] if isinstance(brokers, str) else brokers
    checked = []
    if isinstance(names, Iterable):
        checked = [check_name(name, "broker name") for name in names]
    if not checked:
        raise InvalidArgument(f"brokers is {safe_repr(brokers)}: list broker groups, or give None")
    return checked
