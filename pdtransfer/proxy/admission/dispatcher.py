"""Lets each request wait until the queue starts it or turns it away."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection
from time import monotonic

from pdtransfer.proxy.admission.hints import Hints
from pdtransfer.proxy.admission.rooms import TICK_S, Rooms
from pdtransfer.proxy.admission.tenants import Standing
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.roster import Roster
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.queue.machine import Queue
from pdtransfer.proxy.queue.ticket import State, Ticket
from pdtransfer.proxy.routing.policies import POLICIES
from pdtransfer.runtime.network.proxy_link import ProxyLink

_IDLE_TICK_S = 1.0
# The queue looks at the engines' answers all at once, so long after it has asked.
_ANSWERS_S = 0.01


class Dispatcher:
    def __init__(self, options: ProxyOptions, roster: Roster, link: ProxyLink) -> None:
        self._origin = os.urandom(6).hex()
        self.queue: Queue[Engine] = Queue(
            POLICIES[options.routing],
            origin=self._origin,
            target_s=options.first_token_target,
            token_target_s=options.token_target,
        )
        self._hints = Hints(self.queue, self._origin)
        self.rooms = Rooms(roster, link, self._hints, self.queue)
        self._turns: dict[Ticket[Engine], asyncio.Future[None]] = {}
        self._loop = asyncio.get_running_loop()
        self._is_idle = True
        self._timer = self._loop.call_later(_IDLE_TICK_S, self._tick)

    def close(self) -> None:
        self._timer.cancel()

    def origin_at(self, engine: Engine) -> str | None:
        """Return the name under which an engine should count our requests, if it counts any."""
        return self._origin if self.rooms.is_reporting(engine) else None

    def is_paused(self, engine: Engine) -> bool:
        station = self.queue.stations.get(engine)
        return engine.is_paused or bool(station and station.is_paused)

    async def wait_for_turn(self, ticket: Ticket[Engine], timeout: float) -> None:
        """Return when the ticket's state has changed, or time is up. The caller must `end` it."""
        self.queue.submit(ticket, monotonic())
        self._wake(self.queue.take_decided())
        if self._is_idle:
            self._is_idle = False
            self._timer.cancel()
            self._timer = self._loop.call_later(TICK_S, self._tick)
        if ticket.state is not State.WAITING:
            return
        turn = self._loop.create_future()
        self._turns[ticket] = turn
        try:
            await asyncio.wait([turn], timeout=timeout)
        finally:
            del self._turns[ticket]

    def prefilled(self, ticket: Ticket[Engine]) -> None:
        self.queue.prefilled(ticket, monotonic())
        self._advance()

    def first_token(self, ticket: Ticket[Engine]) -> None:
        self.queue.first_token(ticket, monotonic())
        # The token goes to its client first.
        if self.queue.waiting:
            self._loop.call_soon(self._advance)

    def end(self, ticket: Ticket[Engine], output_tokens: int = 0) -> None:
        self.queue.end(ticket, monotonic(), output_tokens)
        self._advance()

    def change_prefiller(self, ticket: Ticket[Engine], tried: Collection[Engine]) -> Engine | None:
        return self.queue.change_prefiller(ticket, tried)

    def make_way(self, standing: Standing) -> bool:
        """Turn away a waiting request that has less claim than a newcomer, if there is one."""
        has_made_way = self.queue.make_way(priority=standing.priority, tenant=standing.tenant)
        self._wake(self.queue.take_decided())
        return has_made_way

    def on_changed(self, engine: Engine) -> None:
        """The engine has left, gone down or restarted."""
        self.queue.forget(engine)
        self.rooms.renew(engine)

    def _tick(self) -> None:
        self._is_idle = self.queue.is_idle and not self._hints.has_others
        self._timer = self._loop.call_later(_IDLE_TICK_S if self._is_idle else TICK_S, self._tick)
        self._advance()
        if self.rooms.ask(self._is_urgent) and self.queue.waiting:
            self._loop.call_later(_ANSWERS_S, self._advance)

    def _is_urgent(self, engine: Engine) -> bool:
        """Tell whether the queue needs the engine's news often."""
        if self.queue.waiting or self._hints.has_others or self._hints.has_unsent(engine):
            return True
        station = self.queue.stations.get(engine)
        if self._is_idle or station is None:
            return False
        return station.is_shared or station.backlog > 0

    def _advance(self) -> None:
        if self.queue.waiting:
            self._wake(self.queue.advance(monotonic()))

    def _wake(self, tickets: list[Ticket[Engine]]) -> None:
        for ticket in tickets:
            if ticket.decoder:
                self._hints.tell(ticket.decoder, ticket.prompt.blocks, as_decoder=True)
            if ticket.prefiller:
                self._hints.tell(ticket.prefiller, ticket.prompt.blocks, as_decoder=False)
            if turn := self._turns.get(ticket):
                turn.set_result(None)
