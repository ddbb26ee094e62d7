"""Topics across broker groups. One broker group, the catalog, commits each change to a topic.

The other broker groups copy those changes. A copy loses a topic only to an explicit deletion. The
catalog is offered the topics and deletions that it lacks, and adopts them. So a catalog that was
wiped or restored costs no other broker group a message. Two clusters are never merged.

service.py        `CatalogService` wires the rest, and starts and stops its tasks
topics.py         `TopicHandlers` creates, grows, deletes and lists topics
leader.py         `CatalogLeader` is the catalog's side: it stores changes and serves them
follower.py       `CatalogFollower` is the other broker groups' side: it copies them
layouts.py        `assign_queues` chooses the broker group of each new queue
retention.py      `check_retention` refuses one that a topic's broker groups could not keep
registration.py   `Registration` sends heartbeats and topics to the NameServers
announced.py      `AnnouncedTopics` has the committed topics, and what a NameServer lacks of them
admission.py      `StrayGuard` stops a broker that the NameServers refuse
membership.py     `Membership` has the cluster's id and its broker groups
directory.py      `Directory` has the brokers that the NameServers list
"""
