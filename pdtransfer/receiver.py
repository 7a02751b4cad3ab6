"""The decoder's side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from pdtransfer.config import PDConfig
from pdtransfer.core.spec import check_id, check_port
from pdtransfer.errors import UsageError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.fingerprint import checked
from pdtransfer.model.keys import KeyExtras, Tokens
from pdtransfer.model.layout import MAX_RANKS, Ranks
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV
from pdtransfer.runtime.unpacking import Unpacking
from pdtransfer.stats import Stats

Sources = Sequence[tuple[str, int]]


class Receiver:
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
        engine = EngineKV(config, kv, model, ranks, None, fingerprint)
        self._driver = Unpacking(config, engine, reuse)
        self.host, self.init_port, self.alloc_port = self._driver.address

    @property
    def kernel(self) -> str:
        """What unpacks the chunks: "cuda", "cpp" or "torch"."""
        return self._driver.stream.kernel

    def lookup(self, tokens: Tokens, *, start: int = 0, extras: KeyExtras | None = None) -> int:
        """How many leading tokens have arrived. Those before `start` count as there."""
        return self._driver.lookup(tokens, start, extras)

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

        Without `req_id` it loads what has arrived, and ends the oldest hold on those tokens.
        With it, it waits for that request. Blocks wholly before `start` are left alone.
        In the held flow, `sources` has what `Sender.listen` gave on each sender rank.
        """
        if req_id is not None or sources:
            check_id("req_id", req_id)
        return self._driver.load(
            tokens, block_ids, req_id, start, extras, _checked_sources(sources)
        )

    def release(self, req_id: str, *, sources: Sources = ()) -> None:
        """Cancel a request, or end its hold unread. With `sources`, a held one is freed too."""
        self._driver.release(check_id("req_id", req_id), _checked_sources(sources))

    def reset(self, fingerprint: Mapping[str, str] | None = None) -> None:
        """Forget all KV that has arrived or is arriving, as after a change of weights, and take
        a new `fingerprint`. The requests that it belongs to fail."""
        self._driver.reset(None if fingerprint is None else checked(fingerprint))

    def stats(self) -> Stats:
        return self._driver.stats()

    def close(self) -> None:
        """Fail what is unfinished, and return within pd_shutdown_timeout_sec."""
        self._driver.close()

    def __enter__(self) -> Receiver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked_sources(sources: Sources) -> list[tuple[str, int]]:
    try:
        pairs = [(host, port) for host, port in sources]
    except (TypeError, ValueError):
        raise UsageError("sources must be (host, port) pairs, one for each sender rank") from None
    if len(pairs) > MAX_RANKS:
        raise UsageError(f"sources names more than {MAX_RANKS} sender ranks")
    return [(check_id("a source's host", h), check_port("a source's port", p)) for h, p in pairs]
