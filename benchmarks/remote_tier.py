"""The remote tier, over a Mooncake Store of two nodes in a network namespace. It needs root.

python -m benchmarks.remote_tier [--trace TRACE]
"""

from __future__ import annotations

import argparse
import subprocess
import sys

from pdtransfer.cache.format.entry import HEADER_BYTES
from pdtransfer.cache.format.messages import ALIGNMENT
from tests.mooncake.store import running

SHARED_BLOCKS = 16_000


def bench(*flags: object) -> None:
    command = [sys.executable, "-m", "pdtransfer", "bench", "cache", *map(str, flags)]
    subprocess.run(command, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trace", help="replay it, in place of timing a hit")
    trace = parser.parse_args().trace
    if not trace:
        with running(2 << 30) as store:
            return bench("--device", "cpu", "--remote", store.address)
    fleet = "--trace", trace, "--servers", 4, "--disk-blocks", 0
    print("Four separate caches of 4,000 blocks:", flush=True)
    bench(*fleet, "--ram-blocks", SHARED_BLOCKS // 4)
    print("Four of 500 blocks, over a store of 16,000:", flush=True)
    with running(SHARED_BLOCKS // 2 * (HEADER_BYTES + ALIGNMENT)) as store:
        bench(*fleet, "--ram-blocks", 500, "--remote", store.address)


if __name__ == "__main__":
    main()
