"""The pytest plugin. Every pytest run loads it, so it imports KeelMQ only inside its fixtures.

It is a top-level module because pytest, finding none in a plugin's distribution, takes `client`,
`cli` and our other folders for top-level packages, and then rewrites the user's of those names.
"""

# Old releases of pytest lack some of the names in these annotations.
from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from keelmq.testing import LocalCluster
    from keelmq.testing._launcher import Launcher


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "keelmq(replicas=1): with 3, the test's KeelMQ cluster has a Raft group"
    )


@pytest.fixture(scope="session")
def _keelmq_launcher() -> Iterator[Launcher]:
    from keelmq.testing._launcher import Launcher

    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture
def keelmq_cluster(
    _keelmq_launcher: Launcher, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator[LocalCluster]:
    """A new, empty KeelMQ cluster, with `address`, `advance`, `kill`, `restart` and more."""
    from keelmq.testing import LocalCluster

    marker = request.node.get_closest_marker("keelmq")
    if marker is not None and (marker.args or marker.kwargs.keys() - {"replicas"}):
        raise TypeError("the marker takes only `replicas`, as in @pytest.mark.keelmq(replicas=3)")
    with LocalCluster(**(marker.kwargs if marker else {}), _launcher=_keelmq_launcher) as cluster:
        monkeypatch.setenv("KEELMQ_NAMESRV", cluster.address)
        for name in ("CLUSTER", "TLS", "TLS_CA", "TOKEN_FILE"):
            monkeypatch.delenv(f"KEELMQ_{name}", raising=False)
        yield cluster


@pytest.fixture
def keelmq(keelmq_cluster: LocalCluster) -> str:
    """The address of a new, empty KeelMQ cluster, which is also put in KEELMQ_NAMESRV."""
    return keelmq_cluster.address


@pytest.fixture
def keelmq_kafka(keelmq_cluster: LocalCluster) -> str:
    """The address at which Kafka clients reach a new, empty KeelMQ cluster."""
    return keelmq_cluster.kafka_address
