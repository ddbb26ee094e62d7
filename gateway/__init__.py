"""The Kafka gateway, which `keelmq gateway` runs. Nothing here is a public interface.

It is a client of the cluster, and stores nothing. A partition is a queue, with the same offsets.

server.py         `Gateway` starts and stops the parts below, and `extra.py` loads it
listeners.py      `Listeners` accepts sockets, within a bound
connection.py     `KafkaConnection` reads one client's requests, and answers them in order
client_socket.py  `ClientSocket` moves that client's frames, within the memory budget
login.py          `Login` learns a connection's token by SASL/PLAIN
session.py        `Session` has a handler for each request, from one of these folders:
  produce/        batches, and their producers' sequences
  consume/        fetches, and searches for offsets
  groups/         Kafka's group protocol, and commits
  admin/          metadata, topics, configs and retention
caller.py         `Caller` is what a handler knows of its client
outcomes.py       lets the parts of a request fail one by one
tenants.py        a `Tenant` has the connections to the cluster for one token
directory.py      `Directory` knows the other gateways, and which of them serves what
settings.py       its settings, which need no extra
metrics.py        what it counts
kafka/            Kafka's bytes and error codes
"""
