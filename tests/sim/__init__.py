"""A seeded simulation of the production state machines and mover, over a fake device and link.

`python -m tests.sim FIRST COUNT` runs some seeds, or repeats one.
"""

from tests.sim.cache_scenario import simulate_cache
from tests.sim.scenario import simulate_fleet


def simulate(seed):
    """Three seeds in four are of a fleet, and the fourth of the cache."""
    return simulate_cache(seed) if seed % 4 == 3 else simulate_fleet(seed)
