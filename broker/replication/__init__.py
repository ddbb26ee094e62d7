"""Replication, with one engine for every mode. Followers store the leader's bytes unchanged.

    replica.py       `Replica`, which the rest of the broker calls. It routes ticks and messages.
    node.py          What all roles share: the hard state (epoch and vote), members, sending.
    roles.py         Which role the replica has now, and the changes between roles.
    leader.py        The leader's role, with a `FollowerProgress` (progress.py) for each peer.
    follower.py      The follower's role: it matches its log to the leader's, and then appends.
    commit_rules.py  `CommitRule`: when a record is committed.
    policy.py        `LeaderPolicy`: how a replica becomes the leader, and how it stops being one.
      raft/          By election, with pre-vote, check-quorum, leader transfer and member changes.
      master/        By an operator's promotion.
    repair/          Truncating, scrubbing, and rejoining after a loss of data.
    config.py        The mode, the founders and the timeouts.
    startup.py       Opening the data folder.
    peers.py         The sockets.

    --replication    CommitRule    LeaderPolicy
    none, async      LeaderOnly    ManualPolicy
    sync             AllInSync     ManualPolicy
    raft             Majority      RaftPolicy

Beyond those two objects, the mode decides only how epochs are ranked (`ReplicationConfig.rank`),
and which mismatched data folders and peers are refused. Only `peers` touches a socket. The rest is
driven by ticks and messages, and runs unchanged in the simulator.
"""
