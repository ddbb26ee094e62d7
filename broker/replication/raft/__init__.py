"""The `LeaderPolicy` of a Raft group, which `policy.py` puts together from the others.

election.py   `Election` runs pre-votes and votes
transfer.py   `LeaderTransfer` hands the lead to another replica
members.py    `MemberChanges` adds, removes and moves members, one voter at a time
"""
