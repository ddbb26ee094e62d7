"""The archive, which keeps messages after the log has deleted them. This is its reading side.

names.py    where each thing lies in an archive
objects.py  the format of an object: a run of one queue's records, with an index
backend.py  `Backend` is what is asked of a store, and `FolderBackend` is a folder
cloud.py    `CloudBackend` is S3, GCS or Azure, and needs the `archive` extra
location.py opens either
cache.py    `ArchiveCache` loads indexes and blocks on threads, and keeps some
reader.py   `ArchiveReader` reads and searches one queue, from that cache

`broker/archiving/` decides what goes in and what goes out.
"""
