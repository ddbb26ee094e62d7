"""Each topic's own retention: what goes to the archive, and what expires.

service.py    `ArchiveService` runs the parts below, and answers `get_retention`
policy.py     `Policy` says how long each topic is kept
term.py       a `Term` is one leadership, as those parts write to the log and call the archive
reach.py      checks that every replica reaches the same archive
gate.py       `Gate` keeps the log's start from passing what has yet to be archived
uploader.py   `Uploader` archives that: it writes an object, reads it back, and then lists it
expiry.py     `Expiry` moves each queue's start past what is too old
collector.py  `Collector` deletes the objects that the log does not list
presence.py   `Presence` stops it while another copy of the log uses the same archive

`state/archive.py` has the list of objects, and `store/archive/` reads them.
"""
