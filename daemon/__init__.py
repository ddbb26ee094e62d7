"""What every daemon needs and the SDK does not.

`server` is the RPC server of brokers and NameServers. It, the metrics endpoint and the console each
bind a socket with `listener`, accept on it with `acceptor`, and load a certificate with `tls`.
The server's end of each `connection` shares the loop through `fair_queue`, and memory through
`memory`, and `shares` keeps one client from taking all the connections.
`auth/` has tokens and their rights, `metrics/` has the metrics and health checks, and
`settings` has the settings for all of these. `http` is the connection of the metrics endpoint and
the console, `watch` notices changed files, and `ports` reserves ports for local brokers.
"""
