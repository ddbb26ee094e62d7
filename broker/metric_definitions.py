"""A broker's own metrics. Each also has the labels `broker` and `broker_id`."""

from keelmq.daemon.metrics.definitions import counter, gauge, histogram

MESSAGES_IN = counter(
    "messages_in_total", "Messages stored from producers, delayed and held ones too.", "topic"
)
BYTES_IN = counter("bytes_in_total", "Their size, as sent.", "topic")
MESSAGES_OUT = counter(
    "messages_out_total", "Offsets that pulls have covered, filtered ones too.", "topic"
)
BYTES_OUT = counter("bytes_out_total", "The size of what pulls have returned.", "topic")
BATCHES_REFUSED = counter(
    "batches_refused_total", "Batches refused within a send that was answered.", "code"
)
DEAD_LETTERS = counter(
    "dead_letters_total", "Messages and transactions put in a dead-letter topic."
)
FSYNC_SECONDS = histogram("fsync_seconds", "Flushes of the log.")
FSYNC_RUNNING_SECONDS = gauge("fsync_running_seconds", "The age of the flush under way, or 0.")
LOG_BYTES = gauge("log_bytes", "The size of the log.")
LOG_DAMAGED_RECORDS = gauge(
    "log_damaged_records", "Damaged records that were found and are not mended."
)
DISK_FREE_BYTES = gauge("disk_free_bytes", "Free space for the data folder.")
DISK_MIN_FREE_BYTES = gauge("disk_min_free_bytes", "The free space at which messages are refused.")
DISK_FULL = gauge("disk_full", "1 while messages are refused for lack of space.")
LEADER = gauge("leader", "1 if it leads its broker group.")
TERM = gauge("term", "Rises with each election or promotion.")
ELECTIONS = counter("elections_total", "Elections that it has stood in.")
SERIES_OMITTED = gauge(
    "series_omitted", "Topics, or pairs of group and topic, beyond the limit.", "kind"
)

REPLICA_LAG_BYTES = gauge(
    "replica_lag_bytes", "On a leader: the log that a replica is not known to have.", "replica"
)
REPLICA_IN_SYNC = gauge("replica_in_sync", "On a leader: 1 if that replica keeps up.", "replica")
GROUP_LAG_MESSAGES = gauge(
    "group_lag_messages", "On a leader: messages past the committed offsets.", "group", "topic"
)
GROUP_PARKED_MESSAGES = gauge(
    "group_parked_messages", "On a leader: messages that wait for a retry.", "group", "topic"
)
GROUP_OUTSTANDING_MESSAGES = gauge(
    "group_outstanding_messages",
    "On a leader: those of the lag and the parked, each once.",
    "group",
    "topic",
)
GROUP_JOBS = gauge(
    "group_jobs",
    "On a leader: a shared group's messages that are ready, running or waiting for a retry.",
    "group",
    "topic",
    "state",
)
GROUP_OLDEST_JOB_SECONDS = gauge(
    "group_oldest_job_seconds",
    "On a leader: the age of a shared group's oldest job in its first attempt, or 0.",
    "group",
    "topic",
)
GROUP_DEAD_LETTERS = gauge(
    "group_dead_letters",
    "On a leader: those that are kept, and neither resent nor dismissed.",
    "group",
)
GROUP_UNREAD_EXPIRY_RATIO = gauge(
    "group_unread_expiry_ratio",
    "On a leader: how near the oldest unread message is to expiring, from 0 to about 1.",
    "group",
    "topic",
)
DEAD_LETTER_EXPIRY_RATIO = gauge(
    "dead_letter_expiry_ratio",
    "On a leader: the same for the oldest dead letter that still waits.",
    "topic",
)
KEPT_DEAD_LETTERS = gauge(
    "kept_dead_letters", "On a leader: those of all groups that are neither resent nor dismissed."
)
GROUP_MEMBERS = gauge("group_members", "On a leader: connected consumers.", "group")
PARKED_MESSAGES = gauge(
    "parked_messages", "On a leader: those of all groups that wait for a retry."
)
TIMERS = gauge("timers", "On a leader: the timers of delayed messages.")
TIMERS_OVERDUE_SECONDS = gauge(
    "timers_overdue_seconds", "On a leader: how late the first of them is, or 0."
)
OPEN_TRANSACTIONS = gauge("open_transactions", "On a leader: transactions that are undecided.")

ARCHIVE_BYTES = gauge("archive_bytes", "On a leader: the size of the objects that its log lists.")
ARCHIVE_OBJECTS = gauge("archive_objects", "On a leader: their number.")
ARCHIVE_LAG_BYTES = gauge(
    "archive_lag_bytes", "On a leader: the log that is due to go, and waits for the archive."
)
ARCHIVE_LAG_SECONDS = gauge("archive_lag_seconds", "On a leader: how long that has waited, or 0.")
ARCHIVE_DELETIONS_PAUSED = gauge(
    "archive_deletions_paused",
    "On a leader: 1 while a backup or another copy of its log uses the archive.",
)
ARCHIVE_ERRORS = counter(
    "archive_errors_total",
    "Failures to check, write, read, list or delete, and reads that found damage.",
    "operation",
)
ARCHIVE_PROBLEM = gauge("archive_problem", "1 while it needs the archive, and cannot use it.")
