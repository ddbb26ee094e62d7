"""What the injected faults are documented to lose, and what retention may have deleted.

This knows only what the simulation did and when. `docs/replication.md` has the rules.
"""

import math
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

FLUSH_INTERVAL_S = 0.2
# A broker group that is left alone for this long has flushed and copied all that came before.
SETTLE_S = 0.8
# Connections take up to this long to come back after a fault has ended.
_AFTERMATH_S = 0.5
_MISREAD_S = 15


@dataclass
class Span:
    since: float
    until: float = math.inf


@dataclass
class Loss(Span):
    """What was written in this span, to this broker group or to this topic, may be gone."""

    broker_group: str | None = None
    topic: str | None = None


@dataclass
class Retention(Span):
    """A topic may have had this retention in this span. The next was asked for at `left_at`."""

    kept_s: float = math.inf
    left_at: float = math.inf


class Excuses:
    """Owns the spans in which each broker group was disturbed, and the losses that were risked."""

    def __init__(self, kernel, retention_s):
        self.losses = []
        self.clock_steps_s = 0.0  # Timers may be early by this much.
        self.homes = defaultdict(dict)  # each topic's queues' broker groups, as the admin was told
        # These are the spans in which each client, or a broker of each broker group, was mute.
        self.silences = defaultdict(list)
        self.misreads = []  # In these spans the archive returned wrong bytes.
        self._kernel = kernel
        self._retentions = defaultdict(list)  # of the topics that were given any
        self._retention_s = retention_s
        self._disturbances = defaultdict(list)

    def disturb(self, broker_group):
        """Return a span, which the fault must pass to `end`."""
        span = Span(self._kernel.now)
        self._disturbances[broker_group].append(span)
        return span

    def end(self, span):
        span.until = self._kernel.now + _AFTERMATH_S

    @contextmanager
    def silencing(self, *names):
        span = Span(self._kernel.now)
        for name in names:
            self.silences[name].append(span)
        yield
        span.until = self._kernel.now

    def was_disturbed(self, broker_group, since):
        return any(span.until > since for span in self._disturbances[broker_group])

    def safe_before(self, broker_group):
        """What was acknowledged before the time returned is fsynced on all the replicas."""
        time = self._kernel.now
        for span in sorted(self._disturbances[broker_group], key=lambda span: -span.until):
            if span.until > time - SETTLE_S:
                time = min(time, span.since)
        return time - SETTLE_S

    def risk(self, since, **where):
        """Return a loss, which the fault must pass to `end`."""
        self.losses.append(Loss(since, **where))
        return self.losses[-1]

    def may_be_lost(self, topic, queue, begun_at, told_at):
        """Whether a loss covers a write between these times. The queue is None if unknown."""
        homes = self.homes[topic]
        at = [homes[queue]] if queue in homes else homes.values()
        return any(
            (loss.topic == topic or loss.broker_group in at)
            and told_at > loss.since
            and begun_at < loss.until
            for loss in self.losses
        )

    def retain(self, topic, kept_s):
        """Call this before asking. It returns the earlier retentions, for `end` afterwards."""
        now = self._kernel.now
        earlier = [it for it in self._retentions[topic] if it.until == math.inf]
        for it in earlier:
            it.left_at = now
        self._retentions[topic].append(Retention(now, kept_s=kept_s or self._retention_s))
        return earlier

    def retention_of(self, topic):
        return self._retentions[topic][-1].kept_s

    def may_have_expired(self, sent):
        """This goes by the true time, whatever any host's clock has shown."""
        if self._retention_s is None:
            return False
        enqueued_at = max(sent.begun_at, sent.due_at - self.clock_steps_s)
        retentions = self._retentions.get(sent.topic) or [Retention(0, kept_s=self._retention_s)]
        return any(self._held_until(it) >= enqueued_at + it.kept_s for it in retentions)

    def _held_until(self, retention):
        """A change that a broker group may have lost has not ended the retention before it."""
        is_undone = any(
            loss.broker_group and retention.until > loss.since and retention.left_at < loss.until
            for loss in self.losses
        )
        return self._kernel.now if is_undone else min(self._kernel.now, retention.until)

    def may_be_misread(self):
        """A broker remembers a failed read for a second, and a client may be slow to hear of it."""
        return any(self._kernel.now < span.until + _MISREAD_S for span in self.misreads)
