"""The `keelmq` command. Its flags and output are public; these Python modules are not.

`main` loads the command that was asked for from `commands/`. The rest are the commands' helpers:

- `daemon/` gives a server its settings and runs it.
- `options` and `offset_spec` declare and parse the flags that several commands take.
- `connection` runs a command's work with a connected client.
- `output` prints tables, JSON, questions and the progress bar, and `logs` formats the log.
- `paging` serves the commands that list messages by the page, or choose them by id.
- `examples` formats the examples in `--help`, and `event_loop` picks the event loop.
"""
