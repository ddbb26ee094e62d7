"""A broker group of real `BrokerCore`s, on a seeded clock, network and disk.

`python -m simulator --help`, with `harness` on the path, runs many seeds or replays one.

world.py             `World` has the machines, the network, the clients and the checker
machine.py           `Machine` runs one broker, across its crashes
network.py           `SimNetwork` carries the replicas' messages
producer.py          `Producer` sends ordinary messages
pending_client.py    `PendingClient` sends delayed, transactional and parked ones
checker.py           `Checker` has the rules for the log and the queues
pending_checker.py   `check_pending` has the rules for pending messages
members.py           an operator who changes the members, and `MemberModel`
retention.py         `RetentionModel` says which messages may be gone
coroutines.py        `run_handler` runs a handler that awaits
faults.py            `Faults` injects random faults
seeds.py             `run_seed` runs one seed from start to finish
scenarios.py         helpers for the tests that script their own faults
member_scenarios.py  scripted faults around changes of members
cluster/             the simulator of whole clusters, with their clients
mutants/             planted bugs, for both simulators
"""
