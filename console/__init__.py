"""The web console, which `keelmq console` runs. Nothing here is a public interface.

`server` owns the port, and `on_demand` delays loading it. `site` answers each request, after the
checks in `guards`, with a file from `static/` or a call that `routes` names. Those in `calls`,
`tail`, `waiting` and `overview` read, and those in `changes` write. A call runs with the SDK client
that `viewers` keeps for its token, and `content` renders the messages that it returns.

The overview takes a `survey`, adds it to the token's `history`, and finds what needs `attention`.
"""
