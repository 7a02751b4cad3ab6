"""What all the requests of one proxy share."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from pdtransfer.proxy.fleet.fleet import Fleet
from pdtransfer.proxy.request.stored import StoredResponses

ATTEMPTS = 3  # For each side. A request that kills engines must not get to try them all.


@dataclass
class Context:
    fleet: Fleet
    prefills: set[asyncio.Task[None]] = field(default_factory=set)

    def __post_init__(self) -> None:
        fleet = self.fleet
        self.options = fleet.options
        self.session = fleet.session
        self.link = fleet.link
        self.reports = fleet.reports
        self.metrics = fleet.metrics
        self.stored = StoredResponses(fleet)
