"""What Kafka's clients ask about the cluster and its topics.

metadata.py   `MetadataHandlers` lists the gateways, and which of them leads each partition
topics.py     `TopicHandlers` creates, grows and deletes topics
configs.py    `ConfigHandlers` describes settings in Kafka's terms, and checks those of a new topic
retention.py  puts a topic's retention in Kafka's terms
acls.py       says that there are no ACLs
"""
