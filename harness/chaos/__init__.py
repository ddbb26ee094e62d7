"""Real brokers and clients under real faults, with every message accounted for.

`make chaos` runs it, and docs/chaos.md explains it.

run.py           one run, from start to verdict
hosts.py         its processes
network.py       their namespaces, and the rules between them
faults.py        what is done to them
work.py          the kinds of message, and how long a run waits and keeps
bodies.py        what a message says
client.py        sends, consumes and handles them
pool.py          its member of the shared group
kafka_client.py  the Kafka producer, and the members of the Kafka group
history.py       what the clients wrote down, and what the final read found
checker.py       judges the messages by that alone
pool_checker.py  and likewise the shared group
kafka_checker.py and the Kafka clients' messages
recovery.py      measures the pauses
report.py        writes the results
"""
