"""Consuming. Offsets are the queues' own.

fetch.py      `FetchHandler` answers one connection's fetches
reads.py      `Reads` keeps that connection's requests to the brokers under way
partition.py  a `Partition` knows where the client is in one queue, and fills its part of a response
offsets.py    `OffsetHandlers` finds a partition's ends, and the offset of a time
"""
