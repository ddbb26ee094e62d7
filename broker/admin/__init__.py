"""What operators ask of one replica.

cluster.py     `ClusterHandlers` reports status, and drains, trims, transfers and promotes
members.py     `MemberHandlers` begins a change of a Raft group's members
trim_plan.py   `TrimPlanner` works out how much of the log a trim may delete
"""
