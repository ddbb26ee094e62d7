"""A leader's work on pending messages, which wait for a time, a transaction's end or a retry.

service.py        `PendingService` wires the rest, and advances the clock for tests
room.py           shares out the room for pending messages, and warns when it is full
deferral.py       `held_draft` checks what a batch that is sent asks to wait for
timers.py         `TimerService` puts delayed batches in their queues when they are due
releases.py       `ReleasePlan` drafts the records for that, with many timers in each
cancelling.py     `CancelHandler` cancels a delayed message, which `timers_at` has named
transactions.py   `TransactionHandlers` ends transactions, and asks producers about open ones
parking.py        `ParkingHandlers` parks failed messages, returns them and dead-letters them
dead_letters.py   `DeadLetterQueues` finds or creates a group's dead-letter queue
resend.py         `ResendHandlers` gives dead letters back to their group
dismissal.py      `DismissHandler` marks dead letters that nobody needs to see to
retry_now.py      `RetryNowHandler` makes parked messages due before their time
listings.py       `ListingHandlers` lists retries, delayed messages and open transactions
"""
