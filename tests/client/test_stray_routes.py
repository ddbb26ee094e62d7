"""Which brokers a running client believes."""

import pytest

from keelmq.client._net.routes import RouteTable
from support.routes import heartbeat, layout


def route(name="broker-a", **fields):
    return heartbeat(name, **{"catalog": name, "cluster_id": 1, "mode": "raft"} | fields).broker


@pytest.mark.parametrize(
    ("newcomer", "followed"),
    [
        (route("a-stray", cluster_id=2, began_empty=True), False),
        (route("a-stray", cluster_id=0, mode=""), False),
        (route(cluster_id=2), False),
        (route(cluster_id=0, catalog=None, mode="none", began_empty=True), False),
        (route(cluster_id=2, began_empty=True), True),
        (route("other", cluster_id=2, replaced_id=1), True),
        (route(cluster_id=0, mode="", epoch=2), True),
    ],
)
@pytest.mark.slow
def test_only_a_wipe_or_a_nameservers_word_moves_it_to_other_data(newcomer, followed):
    table = RouteTable()
    table.update("ns", [route()], [layout("t")])
    table.update("ns", [newcomer], [layout("t", version=9)])
    assert (table.leader(newcomer.name) == newcomer) == followed
    assert table.layouts["t"].version == (9 if followed else 1)
    assert table.catalog_broker_group() == (newcomer.name if followed else "broker-a")
