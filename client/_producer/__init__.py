"""The producer. A send goes through these files in order:

1. `producer.py`: `Producer`, the public calls. A plain message joins an open batch right here.
2. `message.py`: `MessageValidator` checks the arguments of any other.
3. `core.py`: `ProducerCore` owns the parts below, and passes the message to them.
4. `admission.py`: `Admission` makes it wait in line if its topic is unknown or the buffer is full.
5. `partitioner.py`: `TopicPartitioner` chooses its queue, by CRC-32 or `murmur2.py` if it has
   a key.
6. `accumulator.py`: `Accumulator` adds it to that queue's open batch, and later seals the batch.
   `bundles.py` says when delayed messages with different times may share one.
7. `batch.py`: the `OutgoingBatch` waits, in order, among its `QueueBatches`.
8. `sender.py`: a `Sender` for each broker group transmits sealed batches, and retries them.
   `window.py` limits what it has in flight, by how quickly the broker answers.
   The broker goes on in its `messages/send.py`, and answers once its `store/` has committed them.
9. `delivery.py`: `DeliveryTracker` ends the batch at its acknowledgement, failure or deadline, and
   frees its room in the buffer. `progress.py` postpones the deadline while sends are moving.
10. `results.py`: the caller gets a `Receipt`, or else an error or a `FailedMessage`.
11. `failures.py`: `Failures` keeps that for the right flush. `callers.py` tells whose it is.

`options.py` has the settings. `transactions.py` commits transactions and answers checks, and
`pool.py` keeps a client's producers, shares connections among them, and lets go of those that are
not used.

A batch is *open* while it takes messages, then *sealed*, and at last *resolved*, which means
acknowledged or failed.
"""
