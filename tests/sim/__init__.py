"""A seeded simulation of the production state machines and mover, over a fake device and link.

`python -m tests.sim FIRST COUNT` runs some seeds, or repeats one.
"""

from tests.sim.cache_scenario import simulate_cache
from tests.sim.progress_scenario import simulate_load
from tests.sim.scenario import simulate_fleet


def simulate(seed):
    """One seed in four is of the cache, and the others are of a fleet under faults. One in ten
    also runs whole engines under load."""
    seen = simulate_cache(seed) if seed % 4 == 3 else simulate_fleet(seed)
    return seen + simulate_load(seed // 10) if seed % 10 == 0 else seen
