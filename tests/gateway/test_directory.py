"""What gateways know of each other."""

import pytest

from keelmq.client._config import Bootstrap
from keelmq.gateway.directory import Directory
from support.waiting import eventually


@pytest.mark.slow
async def test_a_restarted_nameserver_drops_only_the_gateway_that_stays_away(empty_cluster):
    await empty_cluster.add_namesrv()
    bootstrap = Bootstrap.of(empty_cluster.address)
    directories = [Directory(bootstrap, None, None, [f"127.0.0.1:{port}"]) for port in (1, 2, 3)]
    *staying, leaving = directories
    sizes = []
    try:
        for directory in directories:
            await directory.start()
        await eventually(lambda: all(len(it.nodes) == 3 for it in directories))
        for directory in staying:
            directory.on_change = lambda it=directory: sizes.append(len(it.nodes))
        await empty_cluster.stop(empty_cluster.namesrv)
        await eventually(lambda: all(it.problem for it in directories))
        await leaving.close()
        await empty_cluster.restart(empty_cluster.namesrv)
        await eventually(lambda: all(it.nodes == sorted(x.me for x in staying) for it in staying))
        assert sizes == [2, 2]
    finally:
        for directory in directories:
            await directory.close()
