"""Consumer groups: which member owns which queue, and each group's committed offsets.

service.py          `GroupService` answers the members: join, sync, commit and leave
admin.py            `GroupAdminHandlers` lists, describes, resets and deletes groups
external.py         `ExternalGroupHandlers` fences and stores the offsets of groups at gateways
coordinator.py      `Coordinator` has the groups of one leadership, their sessions and their grants
group.py            `Group` and `Member` say who owns each queue, and who should
assignor.py         `Balancer` spreads queues evenly over members
offset_store.py     `OffsetStore` keeps offsets and grants, and `LogOffsetStore` does so in the log
reserve.py          `Reserve` keeps the last room for offsets from those who have many
stand_in.py         `VolatileOffsetStore` does so in memory, while nothing can be written
unstored_starts.py  `UnstoredStarts` keeps where a stand-in's new groups start, for the next leader

The coordinator, the groups and the assignor do no I/O and read no clock.
"""
