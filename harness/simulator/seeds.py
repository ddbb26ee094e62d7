"""One seed, from start to finish."""

from random import Random

from simulator.faults import Faults, world_for
from simulator.members import reach_voters

MODES = ("raft", "sync", "async", "members")  # The last is Raft, with members that change.


def run_seed(mode, seed, only_faults=()):
    """Return the world. A failure carries the list of the seed's faults."""
    world = world_for(seed, mode, Random(f"shape {seed}").choice)
    try:
        Faults(world).run(only_faults)
        if mode == "members":
            world.heal()
            reach_voters(world, world.random.sample(list(world.machines), 3))
        world.finish()
    except Exception as error:
        shape = f"{len(world.machines)} replicas, {world.config}, {world.options}"
        replay = f"replay with: make simulate ARGS='--mode {mode} --seed {seed}'"
        if only_faults:
            replay = f"replay with: run_seed({mode!r}, {seed}, {only_faults!r})"
        error.add_note("\n".join([shape, *world.story, replay]))
        raise
    return world
