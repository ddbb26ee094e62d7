"""Finding messages by key, id or time. There is no index for that, so sends pay nothing for it.

handlers.py        `LookupHandlers` runs searches
progress.py        `ProgressHandler` tells which groups have consumed a message
scan.py            `LogScan` searches one stretch of the log, on a thread
archive_search.py  `ArchiveSearch` chooses the objects for one page of a search of the archive
archive_scan.py    `ObjectScan` searches a part of one object, on a thread
query.py           `Query` says which records, and which messages in them, a search wants
"""
