"""The tools that dump, verify and repair a data folder without a broker.

`folder.py` opens the folder for all three. `pending_rows.py` and `archive_rows.py` give a dump
some of its rows, and `verify_archive.py` checks the objects that the log lists.
"""
