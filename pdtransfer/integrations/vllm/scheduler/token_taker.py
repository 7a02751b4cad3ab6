"""A decoder's side of the hand-over: the prefiller's token becomes a request's first.

Taking a token has two halves. It is *emitted* to the client, and it is *appended* to vLLM's
request. A busy engine's thread is inside a step nearly all the time, so the thread that brings
a token emits it, and the engine's appends it before the request runs. Only a token that may end
its request must wait for the engine's thread, since vLLM's own code decides that.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from pdtransfer.contract import RankPorts, ReplyParams
from pdtransfer.core.messages import FirstToken
from pdtransfer.core.seals import Sealer
from pdtransfer.engine.scheduler.courier import Collection, Courier, FirstTokenFigures
from pdtransfer.integrations.vllm import seams
from pdtransfer.integrations.vllm.scheduler import sampling

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

TAKEN = "taken"


class _Stage(Enum):
    """How far a request's KV has come. A token goes out only if its request can follow it."""

    # The request waits for a seat, or vLLM may be about to compute it.
    QUEUED = auto()
    # vLLM would give it blocks, but has not yet heard that its prefill has begun.
    IN_SIGHT = auto()
    LOADING = auto()
    LANDED = auto()


@dataclass(slots=True, kw_only=True)
class _Awaited:
    request: Request
    req_id: str
    digest: bytes
    # A held request has none, since its token comes with it.
    collection: Collection | None = None
    token: FirstToken | None = None
    stage: _Stage = _Stage.QUEUED
    # The decoder's own prefix cache has so many of the prompt's tokens.
    own_tokens: int = 0
    is_emitted: bool = False
    gives_up_at: float = inf


class TokenTaker:
    def __init__(
        self,
        vllm: VllmConfig,
        engine: seams.Seams,
        sealer: Sealer,
        courier: Courier,
        *,
        figures: FirstTokenFigures,
        patience_s: float,
    ) -> None:
        """A request whose KV has landed waits `patience_s` for its token."""
        self._vllm = vllm
        self._engine = engine
        self._sealer = sealer
        self._courier = courier
        self._figures = figures
        self._patience_s = patience_s
        # This lock keeps another thread from emitting for a request that vLLM may compute.
        self._lock = threading.Lock()
        # The keys are the requests' ids.
        self._awaited: dict[str, _Awaited] = {}
        self.with_blocks: dict[str, _Awaited] = {}
        # These requests have their token, and have not run yet.
        self._appended: dict[str, Request] = {}
        # These requests' tokens have gone out, and have not been appended yet.
        self._emitted: set[str] = set()
        self._landed_without_seat = 0
        # Every request that the engine has would fit in its blocks.
        self.has_room = False

    # ---- a request's way

    def collect(self, request: Request, req_id: str, first_rank: RankPorts) -> None:
        """Await a streamed request's token."""
        awaited = self._add(request, req_id, may_stop=not request.sampling_params.min_tokens)
        awaited.collection = self._courier.collect(first_rank, req_id)
        awaited.collection.token.add_done_callback(functools.partial(self._has_come, awaited))

    def bring(self, request: Request, req_id: str, token: FirstToken) -> None:
        """Take a held request's token, which its prefiller has sampled without `min_tokens`."""
        has_min_tokens = request.sampling_params.min_tokens > 0
        may_stop = not has_min_tokens or sampling.meets_min_tokens(token.token, request, self._vllm)
        self._add(request, req_id, may_stop=may_stop).token = token

    def has_token(self, name: str) -> bool:
        """Tell whether a request's token is here, and this engine could have sampled it."""
        awaited = self._awaited.get(name)
        return awaited is not None and self._is_sound(awaited)

    def is_in_sight(self, name: str, own_tokens: int) -> None:
        if self._engine.has_one_connector:  # Another one might have vLLM run the request at once.
            self._advance(name, _Stage.IN_SIGHT, own_tokens)

    def may_be_computed(self, name: str) -> None:
        """vLLM is about to count the tokens that it must compute, so none may come in between."""
        if awaited := self._awaited.get(name):
            with self._lock:
                awaited.stage = _Stage.QUEUED
            if awaited.is_emitted:
                self.close(name, TAKEN)

    def is_loading(self, name: str, own_tokens: int) -> None:
        if awaited := self._awaited.get(name):
            self.with_blocks[name] = awaited
            self._advance(name, _Stage.LOADING, own_tokens)

    def has_landed(self, name: str) -> None:
        if awaited := self._awaited.get(name):
            awaited.gives_up_at = monotonic() + self._patience_s
            with self._lock:
                awaited.stage = _Stage.LANDED

    def has_lost_blocks(self, name: str) -> None:
        self.with_blocks.pop(name, None)
        self.may_be_computed(name)

    def close(self, name: str, outcome: str) -> None:
        """Await a request's token no longer. One that has gone out counts, whatever the outcome."""
        awaited = self._remove(name)
        if awaited is None:
            return
        if awaited.is_emitted:
            self._append(awaited)
        else:
            self._figures.count(outcome)

    def finished(self, name: str) -> bool:
        """Return whether the request has ended with no token but the prefiller's."""
        awaited = self._remove(name)
        if awaited and awaited.is_emitted:
            self._figures.count(TAKEN)
            return True
        return self._appended.pop(name, None) is not None

    def take_running(self, scheduled: Container[str]) -> dict[str, int]:
        """Return the tokens of the requests that are about to take their first step."""
        tokens = {}
        for name in [name for name in self._appended if name in scheduled]:
            request = self._appended.pop(name)
            tokens[name] = request.output_token_ids[0]
            self._figures.recomputed_tokens += (
                request.num_prompt_tokens - request.num_computed_tokens
            )
        return tokens

    def settle(self, reply_of: Callable[[Request, bool], ReplyParams | None]) -> list[str]:
        """Act between two steps. Return the requests that must go on without a token.

        `reply_of` is given a request and whether its KV has landed. It returns the params that the
        request would end with now, or None if it must not end yet.
        """
        tokenless = []
        without_seat = 0
        for name, awaited in list(self.with_blocks.items()):
            has_landed = awaited.stage is _Stage.LANDED
            if awaited.is_emitted:
                if has_landed:
                    self.close(name, TAKEN)
            elif self._is_sound(awaited):
                if self._engine.is_frozen or not self._has_seat(awaited):
                    without_seat += has_landed
                elif (reply := reply_of(awaited.request, has_landed)) is not None:
                    self._take(awaited, reply)
            elif has_landed and (awaited.token or monotonic() >= awaited.gives_up_at):
                self.close(name, "differs" if awaited.token else "late")
                tokenless.append(name)
        self._landed_without_seat = without_seat
        return tokenless

    # ---- private

    def _add(self, request: Request, req_id: str, *, may_stop: bool) -> _Awaited:
        digest = sampling.request_digest(request, may_stop=may_stop)
        awaited = _Awaited(request=request, req_id=req_id, digest=digest)
        self._awaited[request.request_id] = awaited
        return awaited

    def _remove(self, name: str) -> _Awaited | None:
        if name not in self._awaited:
            return None
        with self._lock:
            awaited = self._awaited.pop(name)
            awaited.stage = _Stage.QUEUED
            self._emitted.discard(name)
        self.with_blocks.pop(name, None)
        if awaited.collection and awaited.token is None:
            awaited.collection.stop()
        # The collection's callback leads back here, and that cycle would keep the request.
        awaited.collection = None
        return awaited

    def _advance(self, name: str, stage: _Stage, own_tokens: int) -> None:
        if awaited := self._awaited.get(name):
            with self._lock:
                awaited.stage = stage
                awaited.own_tokens = own_tokens
                self._emit_early(awaited)

    def _has_come(self, awaited: _Awaited, future: Future[FirstToken]) -> None:
        """This runs on the thread that has brought the token."""
        if future.exception():
            return
        with self._lock:
            awaited.token = future.result()
            self._emit_early(awaited)
        if not awaited.is_emitted:
            seams.wake()

    def _is_sound(self, awaited: _Awaited) -> bool:
        token = awaited.token
        if token is None or not self._sealer.is_sealed(token, awaited.req_id, awaited.digest):
            return False
        # With no secret anyone can make a seal, and vLLM stops at a token that does not exist.
        asked = awaited.request.sampling_params.num_logprobs
        columns = 0 if asked is None else asked + 1
        if not len(token.logprobs) == len(token.logprob_tokens) == columns:
            return False
        vocabulary = self._vllm.model_config.get_vocab_size()
        ids = [token.token, *token.logprob_tokens]
        return all(0 <= each < vocabulary for each in ids) and 0 <= token.rank <= vocabulary

    def _has_seat(self, awaited: _Awaited) -> bool:
        """Without a seat an answer would stall after its first token, unseen by a proxy's queue.

        A request that could run now need not leave its seat to those that are still loading.
        """
        ahead = len(self._appended)
        if awaited.stage is not _Stage.LANDED:
            ahead += len(self._emitted) + self._landed_without_seat
        return self._engine.running_requests + ahead < self._vllm.scheduler_config.max_num_seqs

    def _emit_early(self, awaited: _Awaited) -> None:
        """Emit a token that vLLM's request can be given later. The caller holds the lock."""
        if awaited.is_emitted or awaited.token is None or self._engine.is_paused:
            return
        # The engine's thread gives the seats to the requests that have landed, in their order.
        if awaited.stage in (_Stage.QUEUED, _Stage.LANDED) or not self._has_seat(awaited):
            return
        if awaited.stage is _Stage.IN_SIGHT and not self.has_room:
            return
        if sampling.may_end_at(awaited.token.token, awaited.request, self._vllm):
            return
        if self._is_sound(awaited):
            awaited.is_emitted = True
            self._emitted.add(awaited.request.request_id)
            self._engine.emit(awaited.request, awaited.token, own_tokens=awaited.own_tokens)

    def _take(self, awaited: _Awaited, reply: ReplyParams) -> None:
        """Append a token, and then emit it with the end that vLLM has found for its request."""
        request = awaited.request
        self._remove(request.request_id)
        assert awaited.token is not None
        end = self._append(awaited)
        # Another thread may have emitted it since our caller looked.
        if not awaited.is_emitted:
            self._engine.emit(
                request, awaited.token, own_tokens=awaited.own_tokens, end=end, reply=reply
            )
        if end:
            self._engine.finish(request, end)

    def _append(self, awaited: _Awaited) -> seams.End | None:
        assert awaited.token is not None
        self._figures.count(TAKEN)
        self._appended[awaited.request.request_id] = awaited.request
        return self._engine.append(awaited.request, awaited.token.token)
