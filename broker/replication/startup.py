"""Opening a replica's data folder, and judging whether the replica is still intact."""

from functools import partial

from keelmq.broker.replication.config import ReplicationConfig
from keelmq.broker.replication.node import log
from keelmq.broker.state.epochs import epoch_of_next_term, leader_of
from keelmq.broker.store.hard_state import (
    PATH,
    HardState,
    check_owner,
    read_hard_state,
    write_hard_state,
)
from keelmq.broker.store.recovery import recover
from keelmq.broker.store.store import Store
from keelmq.protocol.commands.replication import FOUNDING
from keelmq.protocol.errors import CorruptData, StorageError


def open_replica(store: Store, new: HardState, config: ReplicationConfig) -> HardState:
    """Recover the store, and return the hard state as it then is on disk.

    `new` says which broker this is, and becomes the hard state of an empty folder. The replica
    stays intact only if its mode and founders are unchanged, no file is lost, it cannot have lost
    unflushed writes, and no damage has made it truncate its log.
    """
    stored = read_hard_state(store.disk)
    hard_state = stored or new
    check_owner(store.disk, hard_state, new)
    if stored is not None:
        _check_broker_group(store, stored, config)
    same_broker_group = hard_state.mode == config.mode and _has_same_members(hard_state, config)
    lost_files = not store.checkpoint.found
    intact = stored is not None and same_broker_group and not (hard_state.unflushed or lost_files)
    changes: dict[str, object] = {
        "intact": intact and hard_state.intact,
        "unflushed": not store.options.sync_flush,
        "mode": config.mode,
        "members": config.members,
    }
    if stored is None or not same_broker_group:
        changes |= {"quorum": config.quorum, "min_in_sync": None, "settled": FOUNDING}
    hard_state = hard_state.model_copy(update=changes)

    def persist() -> None:
        store.space.write_small(partial(write_hard_state, store.disk, hard_state), vital=True)

    # The log cannot tell yet whether a Raft group of one has grown.
    store.has_replicas = bool(config.peers) or config.joins or hard_state.quorum > 1
    if stored is not None and stored.intact and lost_files and store.has_replicas:
        persist()  # This must come before a new checkpoint hides the loss.
    while (position := _recover(store)) is not None:
        hard_state = hard_state.model_copy(update={"intact": False})
        persist()
        log.error("setting the log aside from %d on, to copy it from a replica", position)
        store.truncate(position, set_aside_as=f"damaged-{store.scheduler.now_ms()}")
    if store.state.broker_group != new.name:
        check_owner(store.disk, new.model_copy(update={"name": store.state.broker_group}), new)
    epoch = max(hard_state.epoch, store.state.epochs.last, key=config.rank)
    if config.is_raft and not config.joins and (stored is None or not same_broker_group):
        _check_may_found(store, config, has_hard_state=stored is not None)
        logged = store.state.configuration.latest
        hard_state = hard_state.model_copy(update={"overruled": logged and logged.stamp})
    if config.mode == "none" and leader_of(epoch) != config.me:
        epoch = epoch_of_next_term(epoch, config.me, store.scheduler.now_ms())
    hard_state = hard_state.model_copy(update={"epoch": epoch})
    persist()
    return hard_state


def _recover(store: Store) -> int | None:
    """Return where to truncate, if damage stops the replay or peers may have no copy of it."""
    try:
        recover(store)
    except CorruptData as error:
        if not store.has_replicas or "position" not in error.details:
            raise
        return int(error.details["position"])
    uncommitted = [position for position in store.damaged if position >= store.watermark.position]
    return min(uncommitted, default=None) if store.has_replicas else None


def _has_same_members(stored: HardState, config: ReplicationConfig) -> bool:
    """Once the members have changed, the log has them, and the settings no longer count."""
    members = stored.members or ([] if stored.mode == "raft" else [config.me])
    return members == config.members or stored.settled != FOUNDING


def _check_may_found(store: Store, config: ReplicationConfig, *, has_hard_state: bool) -> None:
    """A founder that has lost files must not go on alone beside the group that it has grown."""
    logged = store.state.configuration.latest
    if not config.peers and not has_hard_state and logged and list(logged.members) != [config.me]:
        raise StorageError(
            f"--peers lists only this broker, but {store.disk.show('')} has no {PATH}, and its log "
            f"has the members {list(logged.members)}: use --join in place of --peers to go back to "
            "them. If they are gone for good, start it once with --replication none"
        )
    if not config.peers and not store.state.topics.catalog_version:
        raise StorageError(
            f"--peers lists only this broker, which is for a lone broker that is to grow, but "
            f"{store.disk.show('')} has never had a topic: list 3 or 5 brokers to found a group, "
            "or use --join in place of --peers to enter one"
        )


def _check_broker_group(store: Store, stored: HardState, config: ReplicationConfig) -> None:
    if config.joins and stored.settled == FOUNDING and (stored.members or stored.mode != "raft"):
        raise StorageError(
            f"--join needs an empty data folder, or one of a group whose members have changed, "
            f"but {store.disk.show('')} was last used with --replication {stored.mode} and the "
            f"ids {stored.members}: give it --peers, or another --data"
        )
    if stored.mode == "raft":
        allowed = config.is_raft and _has_same_members(stored, config)
    else:
        allowed = stored.mode == "none" or config.mode != "none"
    if not allowed:
        raise StorageError(
            f"the data folder {store.disk.show('')} is a replica in a group with --replication "
            f"{stored.mode} and the ids {stored.members}, but the settings say {config.mode} and "
            f"{config.members}: correct --replication and --peers. To regroup on purpose, stop "
            f"every replica and delete each one's {PATH}"
        )
