"""What this release can do beyond wire version 1, so that different releases can work together.

Each end of a connection lists its *features* in the hello. A request that needs one is never sent
to an end that lacks it, because that end would ignore the field and do something else.

A broker group's *feature level* is the same idea for its log. See `broker/state/feature_level.py`.
"""

# Items beyond the known ones, at the end of a tuple, are ignored.
EXTRA_ITEMS = "extra_items"
# A producer says when it runs a check, and only then does the check count.
RUN_CHECK = "run_check"

# Clusters and logs have ids, which NameServers and the catalog check.
IDENTITY = "identity"
# A NameServer takes and gives only the topics that have changed.
ROUTE_CHANGES = "route_changes"
# A broker forgets a producer that says it has closed.
CLOSE_PRODUCER = "close_producer"

# A broker keeps a reader's cursors from one pull to the next.
FETCH_SESSIONS = "fetch_sessions"
# The messages of a delayed batch can each have a time of their own.
BUNDLES = "bundles"
# A broker names the timer of a delayed message, by which that can be cancelled.
CANCEL_DELAYED = "cancel_delayed"
# A broker leases single messages to the members of a shared group.
SHARED_GROUPS = "shared_groups"
# A NameServer lists Kafka gateways, and a broker keeps the offsets of their groups.
GATEWAYS = "gateways"
# A topic can have a retention of its own, and outlive the log in an archive.
RETENTION = "retention"
# A Raft group's members can change while it runs.
MEMBER_CHANGES = "member_changes"
# A broker lists what waits, makes retries due, and dismisses dead letters.
WAITING_WORK = "waiting_work"

FEATURES = frozenset(
    {
        BUNDLES,
        CANCEL_DELAYED,
        CLOSE_PRODUCER,
        EXTRA_ITEMS,
        FETCH_SESSIONS,
        GATEWAYS,
        IDENTITY,
        MEMBER_CHANGES,
        RETENTION,
        ROUTE_CHANGES,
        RUN_CHECK,
        SHARED_GROUPS,
        WAITING_WORK,
    }
)

FIRST_FEATURE_LEVEL = 1  # The level of a log that names none.
FEATURE_LEVEL = 2  # The highest level that this release can read.
