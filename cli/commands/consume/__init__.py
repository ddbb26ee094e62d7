"""`keelmq consume`: `stdout_writer` prints messages, and `offsets` commits what was printed.

With `--shared`, `jobs` acknowledges it instead.
"""
