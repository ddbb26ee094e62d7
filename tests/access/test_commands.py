"""Every command of the table, over a socket, with and without its right."""

import contextlib
import importlib
import pkgutil

import pytest

from keelmq.daemon.auth.rules import RULES
from keelmq.protocol import commands
from keelmq.protocol.addresses import split_address
from keelmq.protocol.commands.replication import PEER_MESSAGES
from keelmq.protocol.errors import KeelError, PermissionDenied, ProtocolError, Unauthenticated
from keelmq.protocol.features import FEATURES
from keelmq.protocol.rpc.connection import Connection
from keelmq.protocol.rpc.resolve import connect_by_name
from keelmq.protocol.wire_model import COMMANDS
from support.credentials import EVERYTHING
from support.wire import Wire, dial_as

for module in pkgutil.iter_modules(commands.__path__):
    importlib.import_module(f"{commands.__name__}.{module.name}")

# About the connection itself, or from a server to a client.
UNGUARDED = {"hello", "ping", "cancel", "routes_changed", "group_changed"}
GUARDED = {
    op
    for op, command in COMMANDS.items()
    if command.__module__.startswith(commands.__name__) and op not in UNGUARDED
}

# The topic is "t" and the group "g".
ALL = EVERYTHING | {"cluster": True}
TOKENS = {
    "empty": {},
    "elsewhere": {right: ["u*", "tt", "gg", "T", "G"] for right in EVERYTHING},
    "broker": {"cluster": True},
    "operator": {"admin": ["*"]},
    "no-cluster": EVERYTHING,
    "no-groups": ALL | {"groups": ["gg"]},
    "no-topics": {"produce": ["tt"], "consume": ["tt"], "admin": ["tt"], "groups": ["g"]},
    "narrow-admin": ALL | {"admin": ["t*"]},
}
for right in "produce", "consume", "admin":
    TOKENS[right] = {right: ["t"]}
    TOKENS[f"{right}-g"] = {right: ["t"], "groups": ["g"]}
    TOKENS[f"no-{right}"] = ALL | {right: []}
    TOKENS[f"{right}-elsewhere"] = ALL | {right: ["tt"]}

# The least token that will do, and some that will not. An empty one never does.
ANY = "produce", []
SEES = "produce", ["elsewhere", "no-topics"]
IN_GROUP = "consume-g", ["no-groups", "elsewhere"]
BROKER = "broker", ["no-cluster"]
OPERATOR = "operator", ["narrow-admin", "no-admin", "broker"]


def on_topic(right):
    return right, [f"no-{right}", f"{right}-elsewhere", "elsewhere"]


def in_group(right):
    return f"{right}-g", [*on_topic(right)[1], "no-groups"]


def cases(t):
    """Each command with a need and its fields, of which `filled` adds the dull ones."""
    batch, cursor, topic, group = (t, 0, 1, 0, 0, 0), (t, 0, 0, 0), {"topic_id": t}, {"group": "g"}
    route = {"cluster": "c", "name": "b", "broker_id": 0, "epoch": 0, "leader": False}
    join = group | {"session_timeout_ms": 1000, "topics": [(t, 0)]}
    letter = 0, t, 0, 0, 0, 0, 0
    yield from ((op, ANY, {}) for op in ("get_routes", "list_topics", "list_groups", "get_status"))
    yield "get_route_changes", ANY, {"after": 0, "cluster": "c"}
    yield "get_topic", SEES, {}
    yield "get_topic", on_topic("produce"), {"auto_create": True}
    yield from ((op, SEES, topic) for op in ("get_offsets", "get_resent", "get_progress"))
    yield "get_retention", SEES, topic
    yield "get_group", IN_GROUP, group
    yield "get_group_offsets", ("consume-g", ["no-groups", "no-topics"]), topic | group
    yield "send", on_topic("produce"), {"batches": [batch]}
    yield "send", in_group("produce"), {"batches": [batch], "holds": [group | {"transaction": 1}]}
    yield "close_producer", ("produce", ["no-produce"]), {}
    yield "end_transaction", on_topic("produce"), topic
    yield "cancel_delayed", on_topic("produce"), topic | {"timer": (1, 1)}
    yield "await_checks", ("produce-g", ["no-groups", "no-produce"]), group
    yield "run_check", in_group("produce"), topic | group | {"number": 1}
    yield "pull", on_topic("consume"), {"cursors": [cursor]}
    yield "pull", in_group("consume"), group | {"cursors": [cursor], "grants": [1]}
    yield "find_messages", on_topic("consume"), topic
    yield "find_messages", ("consume", ["no-consume"]), {"topic_id": None}
    yield "find_archived", on_topic("consume"), topic
    yield "find_archived", ("consume", ["no-consume"]), {"topic_id": None}
    yield "join_group", in_group("consume"), join
    yield "join_group", in_group("consume"), join | {"topics": [], "claims": [(t, 0, 1)]}
    yield from ((op, ("consume", ["no-consume"]), {}) for op in ("sync_group", "leave_group"))
    share = group | {"lease_ms": 1000}
    yield "join_share", in_group("consume"), share | {"topics": [(t, 0, 0)]}
    yield "join_share", in_group("consume"), share | {"claims": [((t, 0, 0, 0, 1), 1, 1, True)]}
    for op in "receive", "update_leases", "leave_share":
        yield op, ("consume", ["no-consume"]), {}
    yield "nack", ("consume", ["no-consume"]), {"failures": [(t, 0, 0, 0, 1, None, "")]}
    yield "commit_offsets", in_group("consume"), group | {"offsets": [(t, 0, 1, 0, 0, False)]}
    yield "commit_external", in_group("consume"), group | {"offsets": [(t, 0, 1, "")]}
    yield "coordinate_group", ("consume-g", ["no-groups", "no-consume"]), group
    yield "settle", in_group("consume"), group | {"settlements": [("finish", t, 0, 1, 0)]}
    yield from ((op, in_group("consume"), topic | group) for op in ("list_lines", "take_parked"))
    yield "reset_offsets", in_group("admin"), topic | group | {"offsets": [(0, 0)]}
    for op in "list_delayed", "list_transactions":
        yield op, on_topic("consume"), topic
        yield op, ("consume", ["no-consume"]), {}
    yield "list_retries", in_group("consume"), topic | group
    yield "list_retries", ("consume-g", ["no-groups", "no-consume"]), group
    yield from ((op, in_group("admin"), topic | group) for op in ("retry_now", "dismiss"))
    yield "retry_now", ("admin-g", ["no-groups", "no-admin"]), group
    yield "delete_group", in_group("admin"), group
    yield "resend", in_group("admin"), topic | group | {"letters": [letter]}
    yield "resend", in_group("admin"), group | {"topic_id": 1, "letters": [letter]}
    for op in "create_topic", "update_topic":
        yield op, on_topic("admin"), {"queues": 1}
    yield "delete_topic", on_topic("admin"), {}
    for op in (
        "transfer_leader",
        "promote",
        "set_read_only",
        "advance_clock",
        "plan_trim",
        "trim_log",
        "forget_broker_group",
    ):
        yield op, OPERATOR, {}
    yield "add_replica", OPERATOR, {"address": "127.0.0.1:1"}
    yield "remove_replica", OPERATOR, {}
    yield "heartbeat", BROKER, {"broker": route | {"addresses": ["127.0.0.1:1"]}}
    yield "announce_gateway", BROKER, {"addresses": ["127.0.0.1:1"]}
    yield "store_starts", BROKER, {}
    yield "join_catalog", BROKER, {}
    yield "provide_queue", BROKER, {"broker": "broker-a"}
    yield "introduce", BROKER, {"mode": "raft"}
    yield from ((op, BROKER, {}) for op in ("register_topics", "watch_topics", "offer_topics"))
    yield from ((it.op, BROKER, {"kind": "vote", "settled": (0, 0)}) for it in PEER_MESSAGES)


def filled(op, fields):
    command = COMMANDS[op]
    dull = {
        name: {int: 1, bool: False, str: "t"}.get(field.annotation, [])
        for name, field in command.model_fields.items()
        if field.is_required()
    }
    return command.parse(dull | fields)


def test_every_command_has_a_rule_and_a_case():
    assert {command.op for command in RULES} == GUARDED
    assert {op for op, _, _ in cases(1)} == GUARDED


@pytest.fixture
async def servers(empty_cluster, credentials):
    """Real daemons, but that a guarded command only says that it got through."""
    for name, rights in TOKENS.items():
        credentials.token(name, **rights)
    cluster = await credentials.start(empty_cluster)
    wire = await Wire.to(cluster.broker, credentials=credentials)
    topic_id = await wire.create("t")
    await wire.call(
        filled("reset_offsets", {"group": "g", "topic_id": topic_id, "offsets": [(0, 0)]})
    )
    wire.connection.close()

    def got_through(call, request):
        raise KeelError("got through")

    await cluster.stop(cluster.namesrv)  # so that the broker's own requests meet no stand-in
    namesrv = await cluster.add_namesrv(**credentials.namesrv())
    owners = {}
    for server in cluster.broker._server, namesrv._server:
        for command in server._handlers:
            server._handlers[command], owners[command.op] = got_through, server
    for message in PEER_MESSAGES:  # served once a peer has introduced itself
        cluster.broker._server._handlers[message] = got_through
        owners[message.op] = cluster.broker._server
    return owners, topic_id


async def outcome(connection, request):
    """A notice is sent as a request, so that its refusal can be seen."""
    with pytest.raises(KeelError) as caught:
        await connection.call(request, timeout_s=20)
    return "denied" if type(caught.value) is PermissionDenied else str(caught.value)


async def test_each_command_needs_its_right(servers, credentials):
    owners, topic_id = servers
    wrong = []
    with contextlib.ExitStack() as stack:
        connections = {}
        for server in set(owners.values()):
            for name in TOKENS:
                connection = await dial_as(credentials, server.address, server.identity, name)
                connections[server, name] = connection
                stack.callback(connection.close)
        for op, (enough, short), fields in cases(topic_id):
            wanted = {enough: "got through"} | dict.fromkeys([*short, "empty"], "denied")
            for name, expected in wanted.items():
                got = await outcome(connections[owners[op], name], filled(op, fields))
                if got != expected:
                    wrong.append((op, name, got))
    assert wrong == []


async def test_a_producer_is_closed_only_with_the_right_to_its_topics(empty_cluster, credentials):
    credentials.token("other", produce=["other"])
    cluster = await credentials.start(empty_cluster)
    wire = await Wire.to(cluster.broker, credentials=credentials)
    topic_id = await wire.create("t")
    await wire.send(topic_id, b"once", sequence=1)
    other = await Wire.to(cluster.broker, credentials=credentials, token="other")
    with pytest.raises(PermissionDenied):
        await other.call(filled("close_producer", {"producer_id": wire.producer_id}))
    assert await wire.send(topic_id, b"once", sequence=1) == 0


async def test_no_command_is_served_without_a_known_token(servers, credentials):
    owners, topic_id = servers
    credentials.tokens |= {"none": None, "blank": "", "wrong": credentials.root[:-1]}
    for server in set(owners.values()):
        for name in "none", "blank", "wrong":
            with pytest.raises(Unauthenticated):
                await dial_as(credentials, server.address, server.identity, name)
    for op, _, fields in cases(topic_id):
        _, connection = await connect_by_name(
            lambda: Connection({}), *split_address(owners[op].address), ssl=None
        )
        connection.peer_features = FEATURES  # Otherwise some requests would not be sent at all.
        with pytest.raises(ProtocolError, match="must be hello"):
            await connection.call(filled(op, fields), timeout_s=20)


async def test_a_command_without_a_rule_is_refused_to_all(servers, credentials, monkeypatch):
    server = servers[0]["get_status"]
    monkeypatch.delitem(RULES, COMMANDS["get_status"])
    for name in "root", "brokers":
        connection = await dial_as(credentials, server.address, server.identity, name)
        assert await outcome(connection, filled("get_status", {})) == "denied"
        connection.close()
