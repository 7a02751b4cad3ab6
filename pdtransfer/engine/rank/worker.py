"""Carries out each step's orders on one rank, and reports to the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import monotonic

from pdtransfer.config import PDConfig
from pdtransfer.engine.identity.rank import RankIdentity
from pdtransfer.engine.orders import CACHE, PEERS, Greeting, Orders, WorkerReport
from pdtransfer.engine.rank.base import Access, RankTensors, RankWeights
from pdtransfer.engine.rank.cache import CacheAccess
from pdtransfer.engine.rank.loads import RankLoads
from pdtransfer.engine.rank.peers import PeerAccess
from pdtransfer.engine.rank.saves import RankSaves
from pdtransfer.stats import Stats

_STATS_EVERY_S = 1.0
_ACTIVE_STATS_EVERY_S = 0.1


class Worker:
    """An integration makes these calls in each step, in this order:

    1. `saves.cancel`, before the engine reuses any block, and `begin_step`;
    2. `loads.await_layer` before each layer, and `saves.layer_done` after it;
    3. `saves.end_step`, `loads.end_step`, `stats` and `report`.
    """

    def __init__(
        self,
        config: PDConfig,
        tensors: RankTensors,
        weights: RankWeights,
        *,
        fingerprint: Callable[[str], dict[str, str]],
        reuse: bool,
        earlier_fingerprints: Sequence[str] = (),
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """`fingerprint` returns the engine's facts, given a name for its weights. With `reuse`,
        the receiver's pool keeps chunks that have been read. `wake` has an engine that rests
        between two steps take the next one now."""
        self._config = config
        self._tensors = tensors
        self._weights = weights
        self._earlier_fingerprints = earlier_fingerprints
        self._identity = RankIdentity(tensors.model, tensors.ranks.rank, fingerprint)
        self._identity.renew(weights.weights(), weights.generation)
        self.peers = PeerAccess(
            config, tensors, weights, fingerprint=self._identity.facts, reuse=reuse
        )
        self.accesses: dict[str, Access] = {PEERS: self.peers}
        self.loads = RankLoads(self.accesses, tensors.layer_names, wake)
        self.saves = RankSaves(self.accesses, tensors, self.note_news)
        self._found: dict[str, list[int]] = {}
        self._question = 0
        self._owes_greeting = False
        # An idle engine takes no steps, so the rank keeps it busy until its figures are out.
        self._has_news = False
        self._has_transfers = False
        self._is_paused = False
        self._said_busy = False
        self._stats_at = 0.0
        weights.listeners.append(self._weights_changed)

    def begin_step(self, orders: Orders) -> None:
        """Start the step's work. This comes before the forward pass, so loads run beside it."""
        if orders.cache_address:
            self.accesses[CACHE] = CacheAccess(
                self._config,
                self._tensors,
                self._weights,
                identity=self._identity,
                address=orders.cache_address,
            )
        if orders.question:
            self._question = orders.question
            self._owes_greeting = True
            self._weights.verify()
        if orders.naming and self._identity.take(orders.naming):
            self._reset(self._identity.facts)
        if orders.reset:
            self._reset(None)
        self._is_paused = bool(orders.room and orders.room.is_paused)
        self.peers.begin_step(orders)
        self.loads.begin_step(orders.loads)
        self.peers.give_up(orders)
        for request_id, prompt in orders.lookups.items():
            self._found[request_id] = [self.peers.look_up(request_id, prompt)]
        self.saves.begin_step(orders)

    def note_news(self) -> None:
        """Have the next call of `stats` return fresh figures."""
        self._has_news = True

    def stats(self) -> dict[str, Stats] | None:
        """Return the figures by role, now and then, and once more when work has ended."""
        now = monotonic()
        if not self._has_news and now < self._stats_at:
            return None
        self._has_news = False
        by_role = self.peers.stats()
        for role, stats in by_role.items():
            if not stats.is_running:
                # Peers would wait for it in vain, while the engine's /health stayed green.
                message = f"pdtransfer's {role} has stopped (see above): restart the engine"
                raise RuntimeError(message)
        # Chunks that wait for a request yet to come are no reason to keep an engine awake.
        self._has_transfers = any(x.active_requests and not x.held_pages for x in by_role.values())
        self._stats_at = now + (_ACTIVE_STATS_EVERY_S if self._has_transfers else _STATS_EVERY_S)
        return by_role

    def report(self) -> WorkerReport:
        saved = self.saves.take_answers()
        is_busy = self._has_news or (self._has_transfers and not self._is_paused)
        report = WorkerReport(
            found=self._found,
            busy=int(is_busy) - int(self._said_busy),
            greetings=[self._greeting()] if self._owes_greeting else [],
            saved=saved,
            failed_loads=self.loads.take_failed(),
            preempted_loads=self.loads.take_preempted(),
            begun=self.peers.take_begun(),
            is_token_refused=self.saves.take_token_refused(),
        )
        self._found = {}
        self._said_busy = is_busy
        self._owes_greeting = False
        return report

    def close(self) -> None:
        self._weights.listeners.clear()
        for access in self.accesses.values():
            access.close()

    def _greeting(self) -> Greeting:
        cache = self.accesses.get(CACHE)
        return Greeting(
            rank=self._tensors.ranks.rank,
            world=self._tensors.ranks.world,
            question=self._question,
            ports=self.peers.ports,
            identity=self._identity.own,
            layout=cache.client.layout if isinstance(cache, CacheAccess) else None,
            earlier_fingerprints=self._earlier_fingerprints,
        )

    def _weights_changed(self) -> None:
        self._identity.renew(self._weights.weights(), self._weights.generation)
        self._reset(self._identity.facts)
        self._owes_greeting = True

    def _reset(self, fingerprint: Mapping[str, str] | None) -> None:
        self.peers.reset(fingerprint)
        self.saves.reset()
        self.loads.reset()
        self._has_news = True
