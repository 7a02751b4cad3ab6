"""What all the requests of one proxy share."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

import aiohttp

from pdtransfer.proxy.fleet import Fleet
from pdtransfer.proxy.metrics import Metrics
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.reports import Reports
from pdtransfer.runtime.proxy_link import ProxyLink

ATTEMPTS = 3  # For each side. A request that kills engines must not get to try them all.


@dataclass
class Context:
    options: ProxyOptions
    session: aiohttp.ClientSession
    fleet: Fleet
    link: ProxyLink
    reports: Reports = field(default_factory=Reports)
    metrics: Metrics = field(default_factory=Metrics)
    prefills: set[asyncio.Task[None]] = field(default_factory=set)
