"""The NameServer, which tells clients where the brokers and the queues are.

It keeps what brokers report in a `table` in memory, stores nothing, and never talks to another
NameServer. The table admits a broker only if it agrees with the `record` of its cluster.
`gateways` lists the Kafka gateways, and `server` puts both on the network.
"""
