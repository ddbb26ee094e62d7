"""The CommitLog and the files that are derived from it. docs/storage.md gives their formats.

    store.py         `Store`, which keeps the log, the state and the indexes consistent.
    Files            commitlog, consumequeue (the indexes), checkpoint, hard_state, space
    Time             clock (steady time, and searches after a clock has jumped)
    Writing          writer (on the leader), flusher (group commit), watermark (what is committed),
                     index_checkpoint
    Reading          reader (a queue), scan (the log in order), pending_records, bundles,
                     budget (what one read may take), archive/ (what has left the log)
    Starting         ownership (whose folder it is), recovery (replay and truncation), reindex
    Deleting         retention (the leader decides), relocator, housekeeping (each replica deletes),
                     index_trimmer, keeper (what retention must ask first)
    The outside      disk (the interfaces), local_disk, descriptors, system_calls, options

A write goes through `Writer`, or a follower, to `Store.write`, which appends and applies it. The
`Flusher` makes it durable, and replication then moves the `HighWatermark` past it.

The store touches the world only through a `Disk` and a `Scheduler`, so that tests can run it on
ones that lose, tear and delay writes.
"""
