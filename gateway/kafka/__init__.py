"""Kafka's bytes. kafka-python has the schemas, and aiokafka the codec for records.

apis.py         the requests and versions that are served
frames.py       decodes a request within bounds, and encodes a response
errors.py       turns an error into Kafka's code
new_groups.py   has just enough of the new group protocol to refuse it
produced.py     turns Kafka's records into a batch
fetched.py      turns batches into Kafka's records
remainder.py    keeps what a batch's other columns cannot say of a record
compression.py  expands records within a bound
"""
