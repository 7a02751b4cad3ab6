"""The loads that each system gets, and how its routers are set for them."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import NamedTuple

from load.client import PRIORITY_HEADER, TENANT_HEADER
from load.workload import Request, arrivals, merged

SCENARIOS = "sweep", "burst", "two-proxies", "priorities", "tenants", "no-target"
HIGH_PRIORITY = -1
FLOODER = "flooder"
OTHER_TENANT = "other"
_HIGH_PRIORITY_SHARE = 0.1
# These rates are multiples of the capacity.
_OVERLOAD = 2
_HALF_LOAD = 0.5
_AROUND_BURST = 0.8
_BURST = 10
_OTHER_TENANTS_LOAD = 0.75


class Load(NamedTuple):
    scenario: str
    requests: list[Request]
    # A burst keeps the engines full from the first of these times to the second.
    rush_s: tuple[float, float] | None = None


class Setup(NamedTuple):
    """Loads that go through the same routers."""

    # This follows the system's name in the rows.
    variant: str
    flags: list[str]
    loads: list[Load]
    routers: int = 1


def setups(args: argparse.Namespace, system: str) -> list[Setup]:
    """List what that system runs, of the scenarios that are asked for."""
    possible = _ours(args) if system == "ours" else _peers(args, system)
    chosen = [
        setup._replace(loads=[load for load in setup.loads if load.scenario in args.scenarios])
        for setup in possible
    ]
    return [setup for setup in chosen if setup.loads]


def steady(args: argparse.Namespace, rate: float) -> list[Request]:
    return arrivals(args, rate, args.seconds)


def _peers(args: argparse.Namespace, system: str) -> Iterator[Setup]:
    burst = _burst(args)
    if system in ("pull", "push"):
        # The router counts a request only until its answer's headers, which an undivided engine
        # sends at once. Up to the capacity a limit can only lose requests.
        overloads = _sweep(args, [rate for rate in args.rates if rate > args.capacity])
        for limit in args.router_limits:
            flags = ["--max-concurrent-requests", str(limit), "--queue-size", "0"]
            flags += ["--rate-limit-tokens-per-second", "1"]  # It admits so many more each second.
            yield Setup(f"limit {limit}", flags, [*overloads, burst])
    yield Setup("", [], [*_sweep(args, args.rates), burst])


def _ours(args: argparse.Namespace) -> Iterator[Setup]:
    target = ["--first-token-target", str(args.first_token_target), *args.proxy_flags]
    overload = steady(args, _OVERLOAD * args.capacity)
    loads = [*_sweep(args, args.rates), _burst(args)]
    yield Setup("", target, loads)

    shared = [load._replace(scenario="two-proxies") for load in loads]
    yield Setup("two proxies", target, shared, routers=2)

    ranked = [Load("priorities", _ranked(args, share)) for share in (_HALF_LOAD, _OVERLOAD)]
    yield Setup("", [*target, "--priority-header", PRIORITY_HEADER], ranked)

    flood = [request._replace(tenant=FLOODER) for request in overload]
    fair = arrivals(args, _OTHER_TENANTS_LOAD * args.capacity, args.seconds, name=OTHER_TENANT)
    tenants = merged(flood, (request._replace(tenant=OTHER_TENANT) for request in fair))
    yield Setup("", [*target, "--tenant-header", TENANT_HEADER], [Load("tenants", tenants)])

    yield Setup("no target", args.proxy_flags, [Load("no-target", overload)])


def _sweep(args: argparse.Namespace, rates: list[float]) -> list[Load]:
    return [Load("sweep", steady(args, rate)) for rate in rates]


def _burst(args: argparse.Namespace) -> Load:
    """A third of the way into a normal load, the rate rises to ten times the capacity."""
    normal = arrivals(args, _AROUND_BURST * args.capacity, args.seconds, name="normal")
    added_rate = (_BURST - _AROUND_BURST) * args.capacity
    start_s = args.seconds / 3
    added = arrivals(args, added_rate, args.burst_seconds, start_s=start_s)
    end_s = start_s + args.burst_seconds + args.first_token_target
    return Load("burst", merged(normal, added), rush_s=(start_s, end_s))


def _ranked(args: argparse.Namespace, share: float) -> list[Request]:
    rate = share * args.capacity
    high = arrivals(args, _HIGH_PRIORITY_SHARE * rate, args.seconds, name="high")
    plain = arrivals(args, (1 - _HIGH_PRIORITY_SHARE) * rate, args.seconds, name="plain")
    return merged(plain, (request._replace(priority=HIGH_PRIORITY) for request in high))
