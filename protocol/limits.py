"""The bounds that both ends of a connection must agree on."""

from keelmq.protocol.units import KIB, MIB

MAX_FRAME_HEADER_BYTES = 1 * MIB
MAX_FRAME_PAYLOAD_BYTES = 16 * MIB
MAX_HELLO_BYTES = 8 * KIB
MAX_TOKEN_BYTES = 4 * KIB
MAX_UNANSWERED_REQUESTS = 1024

MAX_BODY_BYTES = 4 * MIB
MAX_KEY_BYTES = 1 * KIB
MAX_TAG_BYTES = 128
MAX_ID_BYTES = 128
MAX_HEADERS = 256
MAX_HEADERS_BYTES = 64 * KIB

# Batch sizes count the bytes before compression, so they also cap what a bomb can expand to.
MAX_BATCH_BYTES = 8 * MIB
MAX_BATCH_MESSAGES = 65_536
MAX_SEND_BYTES = 12 * MIB
MAX_SEND_BATCHES = 1024
MAX_SEND_MESSAGES = 262_144

# A producer keeps at most this many unresolved batches on one queue, and retries none for longer
# than the timeout. Brokers size and expire their deduplication table by these two.
DEDUPLICATION_WINDOW = 16
MAX_SEND_TIMEOUT_S = 900

MAX_PULL_BYTES = 4 * MIB
MAX_PULL_QUEUES = 16_384
MAX_PULL_WAIT_MS = 60_000

MAX_GROUP_MEMBERS = 1500
MAX_GROUP_TOPICS = 500
MAX_GROUP_QUEUES = 16_384  # This counts the queues of one member's topics.
MAX_GROUP_TAGS = 1024
MIN_SESSION_TIMEOUT_MS = 100
MAX_SESSION_TIMEOUT_MS = 3_600_000

MAX_SHARED_MEMBERS = 10_000
MAX_LEASES = 10_000  # This is for one member, at one broker group.
MAX_RECEIVE_MESSAGES = 1000
MAX_REASON_CHARACTERS = 2000
MAX_TRACEBACK_CHARACTERS = 12_000

MAX_NAME_LENGTH = 200
MAX_GROUP_NAME_LENGTH = 190  # This leaves room to name topics after a group.
MAX_TOPIC_QUEUES = 10_000
DEFAULT_TOPIC_QUEUES = 4
MAX_TOPICS_PER_PAGE = 500

MAX_DELAY_MS = 366 * 86_400_000
# A record's header must have room for the timers of a bundle, or for those that it fires.
MAX_BUNDLE_MESSAGES = 200
MAX_BUNDLED_BYTES = 8 * KIB  # This bounds each message of a bundle, with its columns.
MAX_SEND_BUNDLED = 1600  # Each message of a bundle costs the broker some Python statements.
CHECK_TIMEOUT_MS = 60_000
MAX_CHECKS = 15
MAX_SETTLEMENTS = 256
MAX_BUSY_LINES = 16_384
