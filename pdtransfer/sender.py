"""The prefiller's side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pdtransfer.config import PDConfig
from pdtransfer.core.spec import TransferSpec
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.fingerprint import checked
from pdtransfer.model.keys import KeyExtras, Tokens
from pdtransfer.model.layout import Ranks
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV
from pdtransfer.runtime.packing import Packing
from pdtransfer.runtime.sending import SendFuture
from pdtransfer.stats import Stats


class Sender:
    """Sends one rank's KV to any number of receivers.

    `kv` is a PagedKV, or one for each group of layers with its own block table. `total_layers`
    counts the layers of all pipeline stages. Where both sides have a `fingerprint`, those must
    agree; otherwise `model` must be the receiver's.
    """

    def __init__(
        self,
        config: PDConfig,
        kv: PagedKV | Sequence[PagedKV],
        model: str,
        *,
        ranks: Ranks | None = None,
        total_layers: int | None = None,
        fingerprint: Mapping[str, str] | None = None,
    ) -> None:
        engine = EngineKV(config, kv, model, ranks, total_layers, fingerprint)
        self._driver = Packing(config, engine)

    @property
    def kernel(self) -> str:
        """What packs the chunks: "cuda", "cpp" or "torch"."""
        return self._driver.stream.kernel

    def send(
        self,
        spec: TransferSpec,
        tokens: Tokens,
        block_ids: BlockIds,
        is_last_prefill: bool = True,
        *,
        layers_done: int | None = None,
        extras: KeyExtras | None = None,
    ) -> SendFuture:
        """Send what is new among `tokens`, which are all of the prompt's tokens so far.

        Returns at once. On a GPU, the pack follows the work that is now on the current stream.
        The Future ends when the receiver has the chunks, or fails with a PDError. All of
        `block_ids` must keep their KV until its `blocks_free`, another Future, has ended.

        With `layers_done`, only this rank's first so many layers are computed yet.
        """
        return self._driver.send(spec, tokens, block_ids, is_last_prefill, layers_done, extras)

    def cancel(self, req_id: str | TransferSpec) -> None:
        """Call off each request with this id, or the one that was sent with this spec.

        On return, work on the current stream may overwrite its blocks.
        """
        self._driver.cancel(req_id)

    def reset(self, fingerprint: Mapping[str, str] | None = None) -> None:
        """Cancel every request, as after a change of weights, and take a new `fingerprint`."""
        self._driver.reset(None if fingerprint is None else checked(fingerprint))

    def listen(self) -> tuple[str, int]:
        """Open the port at which receivers ask for held requests, and return its host and port."""
        return self._driver.query_address()

    def stats(self) -> Stats:
        return self._driver.stats()

    def close(self) -> None:
        """Fail what is unfinished, and return within pd_shutdown_timeout_sec."""
        self._driver.close()

    def __enter__(self) -> Sender:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
