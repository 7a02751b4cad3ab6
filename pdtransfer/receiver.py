"""The decoder's side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from numbers import Integral

from pdtransfer.config import PDConfig
from pdtransfer.core.messages import FirstToken
from pdtransfer.core.receive.inbound import Begun, Claim, Load
from pdtransfer.core.spec import check_id, check_port
from pdtransfer.errors import UsageError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.keys import KeyExtras, KeySpace, Tokens
from pdtransfer.model.layout import MAX_RANKS, Ranks
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV, snapshot
from pdtransfer.runtime.receiving import Receiving

Sources = Sequence[tuple[str, int]]


class Receiver(Receiving):
    """Takes KV from any number of senders, and loads it into one rank's blocks.

    It listens from the moment it is made, at `host`, `init_port` and `alloc_port`. With `reuse`,
    a chunk that was read stays until its page is needed, so a repeated prefix is not sent again.
    """

    def __init__(
        self,
        config: PDConfig,
        kv: PagedKV | Sequence[PagedKV],
        model: str,
        *,
        ranks: Ranks | None = None,
        fingerprint: Mapping[str, str] | None = None,
        reuse: bool = True,
    ) -> None:
        engine = EngineKV(
            config=config,
            kv=kv,
            model=model,
            ranks=ranks,
            total_layers=None,
            fingerprint=fingerprint,
        )
        self._engine = engine
        self._space = KeySpace(engine.layout)
        super().__init__(config, engine.layout, engine.device, engine.groups, reuse=reuse)

    def lookup(self, tokens: Tokens, *, start: int = 0, extras: KeyExtras | None = None) -> int:
        """Count the leading tokens that have arrived. Those before `start` count as there."""
        self.loop.check_open()
        prompt = self._space.prompt(snapshot(tokens), extras)
        _check_start(start, len(prompt))
        with self.loop.machine_lock():
            return self.machine.loads.lookup(prompt, start)

    def load(
        self,
        tokens: Tokens,
        block_ids: BlockIds,
        req_id: str | None = None,
        start: int = 0,
        *,
        extras: KeyExtras | None = None,
        sources: Sources = (),
    ) -> Future[int]:
        """Load KV into `block_ids`. Returns at once, with a Future of how many leading tokens
        are then in place. If it fails, with a PDError, the blocks must be recomputed.

        Without `req_id` it loads what has arrived, and ends the oldest request for those tokens.
        With it, it waits for that request. Blocks wholly before `start` are left alone.
        In the held flow, `sources` has what `Sender.listen` gave on each sender rank.
        """
        if req_id is not None or sources:
            check_id("req_id", req_id)
        pairs = _checked_sources(sources)
        copied = snapshot(tokens)
        _check_start(start, len(copied))
        tables = self._engine.tables(block_ids, start, len(copied), None)
        prompt = self._space.prompt((), extras)
        self.loop.check_open()
        event = self.mover.record_event()
        future: Future[int] = self.loop.track(Future())
        load = Load(
            prompt=prompt,
            start=int(start),
            req_id=req_id,
            tables=tables,
            after=[] if event is None else [event],
            future=future,
        )
        self.loop.call(self.machine.load, load, copied, pairs)
        return future

    def release(self, req_id: str, *, sources: Sources = ()) -> None:
        """Cancel a request, or drop it unread. With `sources`, a held one is freed too."""
        self.drop_request(check_id("req_id", req_id), _checked_sources(sources))

    # ---- for an engine that has a queue

    def claim(self, req_id: str, *, sources: Sources = ()) -> tuple[Claim, Future[Begun] | None]:
        """Say that a request waits in the engine's queue. Until `drop_claim`, its sender waits too,
        while `note_step` shows that the engine has room in sight.

        The Future ends once a sender has begun the request. A held request has none, since its
        prefill is over.
        """
        check_id("req_id", req_id)
        pairs = _checked_sources(sources)
        self.loop.check_open()
        begun: Future[Begun] | None = None if pairs else self.loop.track(Future())
        claim = Claim(req_id=req_id, sources=pairs, begun=begun)
        self.loop.call(self.machine.claim, claim, ())
        return claim, begun

    def claim_staged(self, tokens: Tokens, *, extras: KeyExtras | None = None) -> Claim:
        """Do as `claim` does for the staged request that has brought these tokens, if one has."""
        self.loop.check_open()
        claim = Claim(req_id=None, prompt=self._space.prompt((), extras))
        self.loop.call(self.machine.claim, claim, snapshot(tokens))
        return claim

    def drop_claim(self, claim: Claim) -> None:
        self.loop.call(self.machine.drop_claim, claim)

    def wait_for_token(self, req_id: str) -> Future[FirstToken]:
        """Await the first token that a prefiller posts here, until `stop_waiting_for_token`."""
        future: Future[FirstToken] = self.loop.track(Future())
        self.loop.call(self.machine.mailbox.wait_for, req_id, future)
        return future

    def stop_waiting_for_token(self, req_id: str) -> None:
        self.loop.call(self.machine.mailbox.stop_waiting, req_id)

    def __enter__(self) -> Receiver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_start(start: int, tokens: int) -> None:
    if not isinstance(start, Integral) or not 0 <= start <= tokens:
        raise UsageError(f"start must lie between 0 and the {tokens} tokens, not at {start!r}")


def _checked_sources(sources: Sources) -> list[tuple[str, int]]:
    try:
        pairs = [(host, port) for host, port in sources]
    except (TypeError, ValueError):
        raise UsageError("sources must be (host, port) pairs, one for each sender rank") from None
    if len(pairs) > MAX_RANKS:
        raise UsageError(f"sources names more than {MAX_RANKS} sender ranks")
    return [
        (check_id("a source's host", host), check_port("a source's port", port))
        for host, port in pairs
    ]
