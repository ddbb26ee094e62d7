"""A broker group's state, which is a fold over its log. Nothing here does I/O.

    machine.py        `State`, and how each kind of record changes it
    changes.py        the payloads of the records that are not batches
    queries.py        the questions that features ask of the state
    retry_queries.py  what an operator is told of parked messages
    rows.py           how tables are cut into a snapshot's parts, and read back
    feature_level.py  which record formats the leader may write
    epochs.py         where each leadership began in the log
    clock_runs.py     where the wall clock jumped along the log

The other files are the tables: cluster, configuration (a Raft group's members), topics, deletions,
archive, producers (deduplication), offsets, shares (the progress of shared groups), and pending,
with its timers, cancellations, transactions, parking and letter_offsets (resent and dismissed dead
letters). Only `State.apply` changes them.
"""
