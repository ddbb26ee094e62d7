"""The broker daemon. Its command line and its bytes are public; these modules are not.

Each layer imports only the layers below it:

    server.py       `Broker` adds sockets, threads, real time and metrics to a `BrokerCore`
    wiring.py       `BrokerCore` opens the store and the replica, and wires the features
    the features    messages/, share/, lookup/ and admin/; then pending/ and archiving/; then
                    groups/ and catalog/
    core/           what the features share: reads, writes, topic look-ups, counters and time
    replication/    who leads, and when a record is committed
    store/          the log and its indexes, on disk
    state/          what the log's records add up to, in memory

The server has its `settings`, its `credentials` for other daemons, and real time in
`loop_scheduler`. `metrics` and `archive_metrics` report what `metric_definitions` lists.
`tools/` works on a data folder while its broker is stopped.
"""
