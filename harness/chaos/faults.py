"""Each fault is a context manager that applies it, and checks that it had an effect."""

import json
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager
from itertools import permutations, product
from typing import NamedTuple

from chaos import members
from chaos.hosts import GATEWAYS, MAIN, NODES, SECOND, SECOND_NODE
from chaos.network import Rules
from support.waiting import eventually_blocking

_FIXED_NODE = 0
_LOSS_PERCENT = 80
_PING_WAIT_S = 7
_LATE_S = 2  # A new leader waits for longer than this for the members to come back.
_HOLD_S = 0.25  # This is several sends long, and shorter than an election timeout.


class Fault(NamedTuple):
    apply: Callable  # It takes the hosts, the victims and a Random.
    choose: Callable  # It takes the hosts, the leader and a Random, and returns the victims.
    stops: str | None = None  # This broker group can take no writes meanwhile.
    freezes_gateway: bool = False

    @property
    def stops_kafka(self):
        """A Kafka client waits 30 s or more for a gateway that is silent."""
        return self.stops == MAIN or self.freezes_gateway

    @property
    def may_end_leases(self):
        """Whether a leader may seem dead to its clients, and yet go on leading."""
        return self.apply is lose_packets or (self.stops is not None and self.apply is not kill)


@contextmanager
def killed(processes):
    for process in processes:
        process.kill()
    yield
    for process in processes:
        process.start()
    for process in processes:
        process.wait_ready()


def kill(hosts, victims, random):
    return killed([hosts.nodes[node] for node in victims])


def kill_nameservers(hosts, victims, random):
    return killed(hosts.nameservers)


def kill_clients(hosts, victims, random):
    return killed(random.sample(hosts.clients, 2))


@contextmanager
def kill_with_late_clients(hosts, victims, random):
    """Otherwise all clients reach the new leader at once, and it need not wait for any."""
    late = random.sample(hosts.clients, 2)
    for client in late:
        client.signal(signal.SIGSTOP)
    with kill(hosts, victims, random):
        time.sleep(_LATE_S)
        for client in late:
            assert client.is_frozen, f"{client.name} was not frozen"
            client.signal(signal.SIGCONT)
        yield


@contextmanager
def suspend(hosts, victims, random):
    processes = [hosts.nodes[node] for node in victims]
    for process in processes:
        process.signal(signal.SIGSTOP)
    yield
    for process in processes:
        assert process.is_frozen, f"{process.name} was not frozen"
        process.signal(signal.SIGCONT)


def kill_before_answers(hosts, victims, random):
    """The gateway dies with batches stored but not acknowledged, so the other gets them again."""
    gateway, leader = victims
    with suspend(hosts, [leader], random):
        time.sleep(_HOLD_S)
        hosts.nodes[gateway].signal(signal.SIGSTOP)
    time.sleep(_HOLD_S)
    return kill(hosts, [gateway], random)


@contextmanager
def wipe(hosts, victims, random):
    """The victim restarts at once with an empty folder, and has the period to copy the log."""
    (node,) = victims
    identity = hosts.data_of(node) / "identity.json"
    before = json.loads(identity.read_text())["node_id"]
    with kill(hosts, victims, random):
        shutil.rmtree(hosts.data_of(node))
    yield
    assert json.loads(identity.read_text())["node_id"] != before, "the disk was not wiped"


@contextmanager
def dropping(rules):
    def each_has_dropped():
        dropped = rules.dropped()
        assert dropped and all(dropped), f"some rules dropped no packet: {dropped}"
        return True

    yield
    # Two followers exchange only pings, and a short period can fall between two of those.
    eventually_blocking(each_has_dropped, _PING_WAIT_S)
    rules.lift()


def _remove_and_start_empty(hosts, node):
    members.remove(node)
    with killed([hosts.nodes[node]]):
        shutil.rmtree(hosts.data_of(node))
        hosts.nodes[node].replace_flag("--peers", "--join")


@contextmanager
def replace(hosts, victims, random):
    """The new broker takes the old one's id and address, so that other faults can find it."""
    (node,) = victims
    _remove_and_start_empty(hosts, node)
    members.add(node)
    yield


@contextmanager
def replace_interrupted(hosts, victims, random):
    """The leader dies while the new broker is a learner. The next must finish the change."""
    (node,) = victims
    _remove_and_start_empty(hosts, node)
    with dropping(Rules({}, {node: ["tcp dport 10911"]})):  # It can acknowledge nothing.
        leader = hosts.nodes[members.begin_to_add(node).id]
        leader.kill()
    yield
    members.leader_once(node, "voter")
    leader.start()
    leader.wait_ready()


@contextmanager
def return_when_removed(hosts, victims, random):
    """It is removed while it is down, so it comes back as a voter by its own log."""
    (node,) = victims
    with kill(hosts, victims, random):
        members.remove(node)
    epoch = members.leader_once(node, "outside").epoch
    yield
    assert members.leader_once(node, "outside").epoch == epoch, "it deposed the leader"
    members.add(node)


def _others(victims):
    return [node for node in NODES if node not in victims]


def partition(hosts, victims, random):
    others = _others(victims)
    return dropping(Rules.cutting([*product(victims, others), *product(others, victims)]))


def cut_inbound(hosts, victims, random):
    return dropping(Rules.cutting(product(_others(victims), victims)))


def cut_outbound(hosts, victims, random):
    return dropping(Rules.cutting(product(victims, _others(victims))))


def unplug(hosts, victims, random):
    """Cut the victims off from clients and NameServers too, as when a machine loses power."""
    incoming = {node: ["iifname wire"] for node in victims}
    return dropping(Rules(incoming, {node: ["oifname wire"] for node in victims}))


def lose_packets(hosts, victims, random):
    some = {node: [f"numgen random mod 100 < {_LOSS_PERCENT}"] for node in victims}
    return dropping(Rules(some, some))


def bridge(hosts, victims, random):
    """The victims are the two pairs."""
    left = victims[:2]
    right = victims[2:]
    return dropping(Rules.cutting([*product(left, right), *product(right, left)]))


def ring(hosts, victims, random):
    seats = permutations(range(len(victims)), 2)
    apart = [(a, b) for a, b in seats if (a - b) % len(victims) not in (1, len(victims) - 1)]
    return dropping(Rules.cutting((victims[a], victims[b]) for a, b in apart))


def some(count):
    return lambda hosts, leader, random: random.sample(NODES, count)


def the_leader(hosts, leader, random):
    return [leader]


def the_fixed(hosts, leader, random):
    return [_FIXED_NODE]


def the_second(hosts, leader, random):
    return [SECOND_NODE]


def a_gateway(hosts, leader, random):
    """Choose the older one, since a producer may take minutes to return to one that restarted."""
    return [min(GATEWAYS, key=lambda node: hosts.nodes[node].started_at)]


def a_gateway_and_the_leader(hosts, leader, random):
    return [*a_gateway(hosts, leader, random), leader]


FAULTS = {
    **{
        f"{whom}-{hold.__name__}": Fault(hold, choose, stops=MAIN if whom == "major" else None)
        for hold in (kill, suspend)
        for whom, choose in {
            "minor": some(2),
            "major": some(3),
            "random": some(1),
            "fixed": the_fixed,
            "leader": the_leader,
        }.items()
    },
    "leader-kill-late": Fault(kill_with_late_clients, the_leader),
    "random-partition": Fault(partition, some(2)),
    "fixed-partition": Fault(partition, the_fixed),
    "leader-partition": Fault(partition, the_leader),
    "leader-deaf": Fault(cut_inbound, the_leader),
    "leader-mute": Fault(cut_outbound, the_leader),
    "leader-unplugged": Fault(unplug, the_leader),
    "random-loss": Fault(lose_packets, some(1)),
    "leader-loss": Fault(lose_packets, the_leader),
    "bridge": Fault(bridge, some(4)),
    "partition-majorities-ring": Fault(ring, some(5)),
    "second-kill": Fault(kill, the_second, stops=SECOND),
    "second-suspend": Fault(suspend, the_second, stops=SECOND),
    "second-unplugged": Fault(unplug, the_second, stops=SECOND),
    "nameservers-kill": Fault(kill_nameservers, some(0)),
    "consumers-kill": Fault(kill_clients, some(0)),
    "random-wipe": Fault(wipe, some(1)),
    "random-replace": Fault(replace, some(1)),
    "leader-replace": Fault(replace, the_leader),
    "leader-replace-interrupted": Fault(replace_interrupted, the_leader),
    "leader-removed-returns": Fault(return_when_removed, the_leader),
    "gateway-kill": Fault(kill, a_gateway),
    "gateway-kill-unanswered": Fault(kill_before_answers, a_gateway_and_the_leader),
    "gateway-and-leader-kill": Fault(kill, a_gateway_and_the_leader),
    "gateway-suspend": Fault(suspend, a_gateway, freezes_gateway=True),
}
