"""The admin calls.

`admin.py` is the public `Admin`, which checks arguments and hands each call to one of these:

- `topics.py` creates, changes and describes topics, and gives the others their layouts.
- `retention.py` asks a topic's broker groups how long they keep it.
- `groups.py` describes consumer groups and moves their offsets.
- `messages.py` finds and browses messages, and `story.py` tells what became of them.
- `dead_letters.py` lists, resends and dismisses dead letters.
- `waiting.py` lists retries, delayed messages and open transactions, and makes retries due.
- `brokers.py` steers broker groups, and `status.py` asks every broker for its status.
- `members.py` changes a Raft group's members, and waits until the change is finished.
- `forget.py` has the cluster forget a broker group that is gone for good.

`stored_queue.py` reads one queue without a consumer, for groups, messages and dead letters.
"""
