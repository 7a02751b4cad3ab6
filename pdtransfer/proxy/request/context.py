"""What all the requests of one proxy share."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

import aiohttp

from pdtransfer.proxy.admission.dispatcher import Dispatcher
from pdtransfer.proxy.admission.tenants import Tenants
from pdtransfer.proxy.fleet.fleet import Fleet
from pdtransfer.proxy.fleet.reports import Reports
from pdtransfer.proxy.metrics import Metrics
from pdtransfer.proxy.models.adapters import Adapters
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.request.stored import StoredResponses
from pdtransfer.runtime.network.proxy_link import ProxyLink

# A request tries so many engines of each side. One that kills engines must not get to try them all.
ATTEMPTS = 3


@dataclass(frozen=True, kw_only=True)
class Context:
    options: ProxyOptions
    session: aiohttp.ClientSession
    link: ProxyLink
    fleet: Fleet
    reports: Reports
    metrics: Metrics
    stored: StoredResponses
    dispatcher: Dispatcher
    tenants: Tenants
    adapters: Adapters
    # These prefills are under way. One may outlast its request.
    prefills: set[asyncio.Task[None]] = field(default_factory=set)
