"""Kafka's classic group protocol. Members live in a gateway's memory, and offsets at the brokers.

membership.py   `MembershipHandlers` answers members: find, join, sync, heartbeat and leave
commits.py      `CommitHandlers` stores and reads offsets
listing.py      `ListingHandlers` lists, describes and deletes groups
coordinator.py  `Coordinator` has the groups that this gateway coordinates
hold.py         a `Hold` keeps one of them at the brokers, which fence any other coordinator
group.py        `Group` takes members through a rebalance
expulsion.py    `Expulsion` stops the last commit of a member that has lost its place
member.py       `Member`, and what a consumer's bytes say
"""
