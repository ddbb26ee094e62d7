"""A whole cluster of the real SDK, NameServers and brokers, on a seeded clock, network and disk.

`docs/simulation.md` says how to run it, and what it checks.

kernel.py            virtual time, and processes that can be paused and killed
network.py           TCP in memory
doors.py             puts those two in place of the product's sockets, clocks, threads and chance
hosts.py             a host with its disk and clock, and the daemons
plan.py              what a seed draws
world.py             the hosts of one seed, and the errors that they may meet
producers.py         the programs that send
consumers.py         the programs that consume
shared_consumers.py  the programs that consume as members of a shared group
faults.py            the faults
changes.py           the operator's changes to topics and groups
model.py             what must, may and must never be in the topics
reader_model.py      what each consumer group is owed
shared_model.py      who may hold each message of a shared group
archive_model.py     what the archive may hold in the end
excuses.py           what the faults and retention are allowed to lose
director.py          the phases of a run, and the final checks
seeds.py             runs seeds
"""
