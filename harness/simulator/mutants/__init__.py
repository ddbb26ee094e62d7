"""Planted bugs, which prove that the simulators notice a broken rule. `make mutants` runs them.

bugs.py       the list, which takes in archive_bugs.py and member_bugs.py
ambushes.py   scripted faults, for the bugs that random ones seldom meet
planting.py   edits a function of the product in memory, and hunts for the seed that shows it
"""
