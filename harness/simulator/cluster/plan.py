"""What a seed draws: a small world, and a few kinds of work and of fault.

Leaving most kinds out of each seed (swarm testing) keeps it cheap, and lets the rest meet often.
"""

import math
from dataclasses import dataclass, field, replace
from random import Random

_LONGEST_GAP = 200_000
_SHARED_EVERY = 3
_ARCHIVE_EVERY = 5
_SHARED_STYLES = ("receive", "shared_run")
_REPLICAS = {"none": [1], "async": [2], "sync": [2, 2, 3], "raft": [3]}
_SENDS = ("send", "enqueue", "batch", "delay", "transaction")
# These are the weights of the faults in `faults.py`, and of the changes in `changes.py`.
_FAULTS = {
    "kill_broker": 3,
    "restart_broker": 1,
    "cut_power": 3,
    "blackout": 2,
    "pause_broker": 2,
    "isolate_leader": 3,
    "partition": 3,
    "slow_link": 1,
    "slow_disk": 1,
    "lose_followers": 3,
    "restart_namesrv": 2,
    "wipe_replica": 2,
    "promote": 2,
    "lose_tail": 4,
    "restore_backup": 2,
    "jump_clock": 2,
    "stray_broker": 1,
    "copied_broker": 1,
    "usurper": 1,
    "kill_consumer": 5,
    "kill_in_a_row": 1,
    "restart_consumer": 2,
    "pause_client": 2,
    "kill_producer": 2,
    "drain": 1,
    "reset_group": 2,
    "resend_dead_letters": 2,
    "grow_topic": 2,
    "recreate_topic": 2,
    "delete_topic": 1,
    "add_broker_group": 1,
}
_ARCHIVE_FAULTS = {
    "store_down": 3,
    "store_slow": 2,
    "store_full": 2,
    "store_drops": 2,
    "store_garbles": 2,
    "store_misreads": 1,
    "store_late": 3,
    "change_retention": 7,
}
_NEEDS_MODE = {
    "isolate_leader": ("raft", "sync", "async"),
    "lose_followers": ("raft", "sync"),
    "wipe_replica": ("raft", "sync", "async"),
    "promote": ("sync",),
    "lose_tail": ("async",),
}


@dataclass(frozen=True)
class BrokerGroupPlan:
    name: str
    mode: str
    replicas: int
    flush: str


@dataclass(frozen=True)
class ReaderPlan:
    """A consumer group, or with the style "alone" one consumer that has no group."""

    name: str
    style: str  # "alone", "iterate", "poll", "manual", "pipelined", "run", or in _SHARED_STYLES
    members: int
    start: str
    tags: tuple[str, ...] | None
    order: str
    seeks: bool
    joins_after_s: float
    session_timeout_s: float  # This is a shared consumer's lease.
    retry_delay_s: float
    work_s: float

    @property
    def is_shared(self):
        return self.style in _SHARED_STYLES


@dataclass(frozen=True)
class Plan:
    broker_groups: tuple[BrokerGroupPlan, ...]
    namesrvs: int
    topics: dict[str, int]  # how many queues each has
    last_topic_on_last_group: bool
    producers: int
    tasks: int  # of each producer
    sends: tuple[str, ...]
    keys: int
    send_gap_s: float
    send_timeout_s: float
    fates: tuple[str, ...]  # what handlers may do with a message, besides finishing it
    fate_share: float
    readers: tuple[ReaderPlan, ...]
    faults: tuple[str, ...]
    faults_at_once: int
    duration_s: float  # Faults repeat for this long, and each strikes at least once.
    retention_s: float | None
    segment_bytes: int
    latency_s: float
    disk_latency_s: float
    narrow_link: bool  # Consumers have 1 Mbit/s throughout, and some messages are large.
    has_archive: bool = False
    # These are topics' own retentions at first, and those that the operator may give "orders".
    # A topic that has None follows the log.
    retentions_s: dict[str, float | None] = field(default_factory=dict)
    later_retentions_s: tuple[float | None, ...] = ()
    log_bytes: int | None = None  # This limit is set only if no topic ever follows the log.

    @property
    def traits(self):
        """The words by which seeds can be chosen."""
        flags = {
            "retention": self.retention_s,
            "archive": self.has_archive,
            "forever": self.retentions_s.get("orders") == math.inf,
            "size_limit": self.log_bytes,
            "narrow_link": self.narrow_link,
            "no_timers": not self.has_timers,
            "early_readers": not any(it.joins_after_s or it.tags for it in self.readers),
            "frequent_fates": self.fate_share > 0.3,
            "slow_handlers": any(reader.work_s > 0.05 for reader in self.readers),
            "slow_retries": any(reader.retry_delay_s > 1 for reader in self.readers),
            "shared": any(reader.is_shared for reader in self.readers),
            "two_groups": len(self.broker_groups) > 1,
            "seeks": any(reader.seeks for reader in self.readers),
        }
        return {
            *(group.mode for group in self.broker_groups),
            *(word for reader in self.readers for word in (reader.style, reader.start)),
            *self.sends,
            *self.fates,
            *self.faults,
            *(flag for flag, is_set in flags.items() if is_set),
        }

    @property
    def has_timers(self):
        retries = any(reader.style == "run" or reader.is_shared for reader in self.readers)
        return retries or not {"delay", "cancel", "transaction"}.isdisjoint(self.sends)


def seeds_with(traits, first=0, draw=None):
    """Yield the seeds whose plans have all these traits. It gives up after a long gap."""
    seed = found_at = first
    while seed < found_at + _LONGEST_GAP:
        if (draw or draw_plan)(seed).traits.issuperset(traits):
            found_at = seed
            yield seed
        seed += 1
    raise ValueError(f"no plan has all of {traits}: `Plan.traits` says which there are")


def draw_plan(seed):
    is_shared = seed % _SHARED_EVERY == _SHARED_EVERY - 1
    plan = draw_shared_plan(seed) if is_shared else draw_ordinary_plan(seed)
    return with_archive(plan, seed) if seed % _ARCHIVE_EVERY == 1 else plan


def draw_archive_plan(seed):
    return with_archive(draw_ordinary_plan(seed), seed)


def with_archive(plan, seed):
    """Make the log short, give topics retentions of their own, and add the archive's faults."""
    random = Random(f"archive plan {seed}")
    choice = random.choice
    log_s = choice([1, 1, 2, 6])
    own_s = [math.inf, math.inf, math.inf, 3600, 5 * log_s, log_s / 2]
    log_bytes = choice([None, 16_384])
    if log_bytes is None:
        own_s.append(None)
    weights = list(_ARCHIVE_FAULTS.values())
    faults = random.choices(list(_ARCHIVE_FAULTS), weights, k=choice([0, 1, 1, 2]))
    return replace(
        plan,
        has_archive=True,
        retention_s=log_s,
        log_bytes=log_bytes,
        retentions_s={topic: choice(own_s) for topic in plan.topics},
        later_retentions_s=tuple(own_s),
        faults=tuple(random.sample(plan.faults + tuple(faults), len(plan.faults) + len(faults))),
        duration_s=choice([3, 5]),
        narrow_link=False,
    )


def draw_shared_plan(seed):
    """Make the first group of the seed's ordinary plan a shared one, and maybe add cancels."""
    plan = draw_ordinary_plan(seed)
    random = Random(f"shared plan {seed}")
    choice = random.choice
    first, *others = plan.readers
    shared = replace(first, style=choice(_SHARED_STYLES), members=choice([1, 2, 2, 3]), seeks=False)
    return replace(
        plan,
        readers=(shared, *others),
        sends=plan.sends + choice([(), (), ("cancel",)]),
        # Only a job that outlasts a fault shows what that does to a lease.
        fates=plan.fates + choice([(), ("slow",), ("slow",)]),
        faults=plan.faults + choice([(), (), (), ("restart_consumer",), ("pause_client",)]),
    )


def draw_ordinary_plan(seed):
    random = Random(f"plan {seed}")
    choice = random.choice
    modes = [choice(["none", "async", "sync", "raft"])]
    if random.random() < 0.3:
        modes.append(choice(["none", "none", "none", "async", "sync", "raft"]))
    names = random.sample(["broker-b", "broker-c"], len(modes))
    broker_groups = tuple(
        BrokerGroupPlan(name, mode, choice(_REPLICAS[mode]), choice(["sync", "sync", "async"]))
        for name, mode in zip(names, modes, strict=True)
    )
    possible = [name for name in _FAULTS if set(_NEEDS_MODE.get(name, modes)) & set(modes)]
    faults = random.choices(possible, [_FAULTS[name] for name in possible], k=choice([1, 1, 2, 3]))
    if random.random() < 0.3:
        faults.append("kill_consumer")  # A wrong commit shows only when another member takes over.
    topics = {"orders": choice([1, 2, 3])}
    if "recreate_topic" in faults or "delete_topic" in faults or random.random() < 0.15:
        topics["audit"] = choice([1, 2])
    fates = random.sample(["fail once", "fail once", "fail", "reject"], choice([0, 1, 2, 3]))
    if random.random() < 0.05:
        fates.append("crash")
    if "resend_dead_letters" in faults:
        fates.append("reject")
    if "kill_in_a_row" in faults or random.random() < 0.1:
        fates.append("slow")
    retention_s = choice([2, 3, 4]) if random.random() < 0.12 else None
    return Plan(
        broker_groups=broker_groups,
        namesrvs=choice([1, 1, 2]),
        topics=topics,
        last_topic_on_last_group=random.random() < 0.4,
        producers=choice([1, 1, 1, 2]),
        tasks=choice([1, 2, 2, 3]),
        sends=tuple(random.sample(_SENDS, choice([1, 2, 3]))),
        keys=choice([0, 1, 2, 5]),
        send_gap_s=choice([0.08, 0.15, 0.25]),
        send_timeout_s=choice([0.5, 2, 10]),
        fates=tuple(fates),
        fate_share=choice([0.15, 0.5]),
        readers=tuple(_draw_reader(random, f"g{n}") for n in range(choice([1, 1, 1, 2]))),
        faults=tuple(faults),
        faults_at_once=choice([1, 2, 2]),
        duration_s=choice([1, 2, 3]),
        retention_s=retention_s,
        segment_bytes=choice([4096, 16_384, 1 << 20, 1 << 20]),
        latency_s=choice([0.0002, 0.001, 0.005]),
        disk_latency_s=choice([0.001, 0.005, 0.04]),
        narrow_link=retention_s is None and random.random() < 0.03,
    )


def _draw_reader(random, name):
    choice = random.choice
    style = choice(["alone", "iterate", "poll", "manual", "pipelined", "run", "run", "run"])
    return ReaderPlan(
        name=name,
        style=style,
        members=1 if style == "alone" else choice([1, 1, 2]),
        start=choice(["earliest", "earliest", "earliest", "latest"]),
        tags=choice([None, None, None, ("red",), ("red", "blue")]),
        order=choice(["key", "key", "queue", "none"]),
        seeks=random.random() < 0.12,
        joins_after_s=choice([0, 0, random.uniform(0, 4)]),
        session_timeout_s=choice([1, 3, 10]),
        retry_delay_s=choice([0.05, 0.3, 2]),
        work_s=choice([0, 0.01, 0.06]),
    )
