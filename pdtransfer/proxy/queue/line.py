"""Whose turn it is. A lower priority number goes first, and then the tenant that has had least.

Each tenant has an account of the tokens that it has been served at each priority. A refused
request is not charged, so a tenant's share does not depend on how much it asks for.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdtransfer.proxy.queue.forecast import Mean
from pdtransfer.proxy.queue.ticket import Ticket

# The line remembers so many accounts that have nothing waiting.
_MOST_IDLE_ACCOUNTS = 4096
# A tenant saves up at most so many requests' worth of its share. That lets one whose requests come
# at random times use all of it.
_CREDIT_REQUESTS = 16
# A priority is taken to be out of use after so many requests that it outranks.
_PRIORITY_MEMORY = 1024

AnyTicket = Ticket[Any]


class Ahead(NamedTuple):
    requests: int
    tokens: int


@dataclass(eq=False)
class _Account:
    served: float = 0.0
    # These wait, the oldest first, and have so many tokens.
    tickets: dict[AnyTicket, None] = field(default_factory=dict)
    tokens: int = 0


class _Turn(NamedTuple):
    # The account had been served so much when it took this place. It may have had more since.
    served: float
    order: int
    account: _Account


class _Lane:
    """The requests that have one priority, and equal needs."""

    def __init__(self) -> None:
        self._tickets: dict[_Account, OrderedDict[AnyTicket, None]] = {}
        self._turns: list[_Turn] = []
        self.count = 0

    def add(self, ticket: AnyTicket, account: _Account, order: int) -> None:
        if account not in self._tickets:
            self._tickets[account] = OrderedDict()
            heapq.heappush(self._turns, _Turn(account.served, order, account))
        self._tickets[account][ticket] = None
        if ticket.is_retry:  # It has waited its turn once, and may be in mid-answer.
            self._tickets[account].move_to_end(ticket, last=False)
        self.count += 1

    def remove(self, ticket: AnyTicket, account: _Account) -> None:
        del self._tickets[account][ticket]
        self.count -= 1
        if len(self._turns) > 2 * self.count:  # Most turns are those of accounts that have left.
            self._tickets = {each: its for each, its in self._tickets.items() if its}
            self._turns = sorted(turn for turn in self._turns if turn.account in self._tickets)

    def first(self) -> tuple[_Turn, AnyTicket]:
        while True:
            turn = self._turns[0]
            tickets = self._tickets[turn.account]
            if not tickets:
                heapq.heappop(self._turns)
                del self._tickets[turn.account]
            elif turn.served != turn.account.served:
                heapq.heapreplace(self._turns, turn._replace(served=turn.account.served))
            else:
                return turn, next(iter(tickets))


@dataclass
class _Level:
    """All that has one priority."""

    lanes: dict[Hashable, _Lane] = field(default_factory=dict)
    # These accounts have something waiting: so many requests in all, with so many tokens.
    accounts: dict[Hashable, _Account] = field(default_factory=dict)
    requests: int = 0
    tokens: int = 0


class Line:
    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}
        self._idle: OrderedDict[tuple[int, Hashable], _Account] = OrderedDict()
        # At each priority, the tenants whose turn it was had been served so much.
        self._floors: dict[int, float] = {}
        self._request_tokens = Mean()
        self._orders = itertools.count()
        self._count = 0
        # This is the best priority in use, and the number of requests since it was last seen.
        self._best_priority = math.inf
        self._since_best = 0

    def __len__(self) -> int:
        return self._count

    def depths(self) -> dict[int, int]:
        """Count the requests that wait, by priority."""
        return {priority: level.requests for priority, level in self._levels.items()}

    def add(self, ticket: AnyTicket) -> None:
        level = self._levels.setdefault(ticket.priority, _Level())
        if ticket.tenant not in level.accounts:
            level.accounts[ticket.tenant] = self._wake(ticket)
        account = level.accounts[ticket.tenant]
        account.tickets[ticket] = None
        account.tokens += ticket.tokens
        level.requests += 1
        level.tokens += ticket.tokens
        level.lanes.setdefault(ticket.needs, _Lane()).add(ticket, account, next(self._orders))
        self._count += 1
        self._since_best += 1
        if ticket.priority <= self._best_priority or self._since_best > _PRIORITY_MEMORY:
            self._best_priority = ticket.priority
            self._since_best = 0

    def remove(self, ticket: AnyTicket) -> None:
        level = self._levels[ticket.priority]
        account = level.accounts[ticket.tenant]
        lane = level.lanes[ticket.needs]
        lane.remove(ticket, account)
        del account.tickets[ticket]
        account.tokens -= ticket.tokens
        level.requests -= 1
        level.tokens -= ticket.tokens
        self._count -= 1
        if not lane.count:
            del level.lanes[ticket.needs]
        if not account.tickets:
            self._idle[ticket.priority, ticket.tenant] = level.accounts.pop(ticket.tenant)
            if len(self._idle) > _MOST_IDLE_ACCOUNTS:
                self._idle.popitem(last=False)
        if not level.lanes:
            del self._levels[ticket.priority]

    def take(self, ticket: AnyTicket) -> None:
        """Remove a request that starts, and charge its tenant for the prompt."""
        account = self._levels[ticket.priority].accounts[ticket.tenant]
        self._floors[ticket.priority] = max(self._floors.get(ticket.priority, 0.0), account.served)
        self._request_tokens.add(ticket.tokens)
        self.charge(ticket, ticket.tokens)
        self.remove(ticket)

    def charge(self, ticket: AnyTicket, tokens: int) -> None:
        if account := self._account(ticket.priority, ticket.tenant):
            account.served += max(1, tokens)

    def first(self, blocked: Collection[Hashable]) -> AnyTicket | None:
        """Return the request whose turn it is, of those whose needs are not `blocked`."""
        for priority in sorted(self._levels):
            lanes = self._levels[priority].lanes
            heads = [lane.first() for needs, lane in lanes.items() if needs not in blocked]
            if heads:
                _, ticket = min(heads)
                return ticket
        return None

    def has_lower_priority_than(self, ticket: AnyTicket) -> bool:
        return ticket.priority < max(self._levels)

    def has_higher_priority_than(self, ticket: AnyTicket) -> bool:
        return ticket.priority > min(self._levels)

    def may_be_outranked(self, ticket: AnyTicket) -> bool:
        return self._best_priority < ticket.priority

    def ahead_of(self, ticket: AnyTicket) -> Ahead:
        """Estimate what will be served before a request that is its tenant's newest."""
        level = self._levels[ticket.priority]
        account = level.accounts[ticket.tenant]
        # Each other tenant is served as much as this one meanwhile, if it has that much waiting.
        tenants = len(level.accounts)
        requests = min((len(account.tickets) - 1) * tenants, level.requests - 1)
        tokens = min((account.tokens - ticket.tokens) * tenants, level.tokens - ticket.tokens)
        for priority, outranking in self._levels.items():
            if priority < ticket.priority:
                requests += outranking.requests
                tokens += outranking.tokens
        return Ahead(requests=requests, tokens=tokens)

    def weakest(self, priority: int, tenant: Hashable) -> AnyTicket | None:
        """Return a request with less claim to a place than a newcomer has, if there is one."""
        last = max(self._levels, default=None)
        if last is None or last < priority:
            return None
        accounts = self._levels[last].accounts
        greediest = max(accounts.values(), key=lambda account: len(account.tickets))
        own = len(accounts[tenant].tickets) if tenant in accounts else 0
        if last == priority and len(greediest.tickets) <= own + 1:
            return None
        return next((each for each in reversed(greediest.tickets) if not each.is_retry), None)

    def _account(self, priority: int, tenant: Hashable) -> _Account | None:
        level = self._levels.get(priority)
        if level and tenant in level.accounts:
            return level.accounts[tenant]
        return self._idle.get((priority, tenant))

    def _wake(self, ticket: AnyTicket) -> _Account:
        """Return the account of a tenant that had nothing waiting, less what it may not save."""
        credit = _CREDIT_REQUESTS * self._request_tokens.value
        least = self._floors.get(ticket.priority, 0.0) - credit
        # A tenant in another lane may have raised the floor far above those who wait.
        for lane in self._levels[ticket.priority].lanes.values():
            turn, _ = lane.first()
            least = min(least, turn.served)
        account = self._idle.pop((ticket.priority, ticket.tenant), None) or _Account(served=least)
        account.served = max(account.served, least)
        return account
