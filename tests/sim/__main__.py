import logging
import sys

from tests.sim import simulate

logging.disable(logging.WARNING)  # Each planted fault would be logged.
first, count = map(int, sys.argv[1:])
failed = 0
for seed in range(first, first + count):
    try:
        simulate(seed)
    except Exception as error:
        failed += 1
        print(f"seed {seed}: {error!r}", flush=True)
print(f"{count - failed} of {count} seeds kept every invariant")
sys.exit(failed > 0)
