"""Producing. Every batch is stored as safely as the SDK's, whatever `acks` the client asks for.

handler.py    `ProduceHandlers` transcodes one connection's batches, in order
stream.py     a `Stream` sends one producer's batches for one partition, through failovers
numbering.py  maps a producer's sequences onto the broker's deduplication
allowance.py  an `Allowance` bounds the bytes that wait for brokers
"""
