"""The prefiller's side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass

import numpy as np

from pdtransfer.config import PDConfig
from pdtransfer.core.base import SendFuture
from pdtransfer.core.messages import MAX_CHUNKS
from pdtransfer.core.send.outbound import Outbound
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import Cancelled, UsageError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.fingerprint import checked
from pdtransfer.model.keys import KeyExtras, Tokens
from pdtransfer.model.layout import Ranks
from pdtransfer.model.sharding import layer_groups_done
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV, snapshot
from pdtransfer.runtime.sending import Sending
from pdtransfer.stats import Stats


class Transfer:
    """The handle of one request, from `Sender.open`. One thread at a time may extend it."""

    def __init__(self, runtime: Sending, engine: EngineKV, request: Outbound) -> None:
        self._runtime = runtime
        self._engine = engine
        self._request = request
        # As of the latest call, which the loop may not have seen yet.
        self._tokens = self._layer_groups = 0
        self._is_whole = self._has_begun = False
        self._replaces: Outbound | None = None

    def extend(
        self,
        tokens: Tokens,
        block_ids: BlockIds,
        is_last_prefill: bool | None = None,
        *,
        layers_done: int | None = None,
    ) -> SendFuture:
        """Add a prefill step's new `tokens`. `block_ids` are those of the whole prompt so far.

        Returns at once. On a GPU, the pack follows the work that is now on the current stream.
        The Future ends when the receiver has the chunks, or fails with a PDError. All of
        `block_ids` must keep their KV until its `blocks_free`, another Future, has ended.

        By default the prompt ends at the spec's `total_tokens`, or without those here. With
        `layers_done`, only this rank's first so many attention layers are computed yet. A
        recurrent state leaves after the last step's call without it.
        """
        runtime = self._runtime
        request = self._request
        fresh = snapshot(tokens)
        count = self._tokens + len(fresh)
        if is_last_prefill is None:
            is_last_prefill = request.spec.total_tokens in (None, count)
        if self._is_whole and (count > self._tokens or not is_last_prefill):
            raise UsageError(
                "this request's prompt has ended: give total_tokens in its TransferSpec, or "
                "is_last_prefill=False at each step but the last"
            )
        total = self._total(count, is_last_prefill)
        tables = self._engine.tables(block_ids, 0, count, total)
        step = runtime.new_step(count, is_last_prefill, self._groups_in(layers_done))
        if not self._has_begun:
            request.total_tokens = total
            self._has_begun = True
        if earlier := self._replaces:
            runtime.loop.call(runtime.machine.fail, earlier, Cancelled("a new request took its id"))
        self._tokens = count
        self._is_whole = is_last_prefill
        self._replaces = None
        self._layer_groups = step.layer_groups
        runtime.loop.call(runtime.machine.extend, request, step, fresh, tables)
        return step.future

    def cancel(self) -> None:
        """On return, work on the current stream may overwrite its blocks."""
        self._runtime.cancel(self._request)

    def _groups_in(self, layers_done: int | None) -> int:
        groups = self._runtime.layer_groups
        layout = self._engine.layout
        if layers_done is None:
            return groups
        done = layer_groups_done(max(int(layers_done), 0), len(layout.layer_ids), groups)
        # A state's layer may come after the last one with attention.
        return min(done, groups - 1) if layout.state_chunks else done

    def _total(self, count: int, is_last: bool) -> int:
        layout = self._engine.layout
        total = self._request.spec.total_tokens
        if layout.chunks(total or count) + layout.state_chunks > MAX_CHUNKS:
            raise UsageError(f"{total or count} tokens are over the limit of {MAX_CHUNKS} chunks")
        if total is None:
            if not (layout.has_prefixes or is_last):
                raise UsageError(
                    "with a sliding window or a recurrent state, chunked prefill needs total_tokens"
                )
            return count if is_last else 0
        if count > total or (is_last and count != total):
            raise UsageError(f"total_tokens is {total}, but this call makes it {count} tokens")
        return total


@dataclass(slots=True)
class _Unfinished:
    """What `send` must keep, to tell a request's next step from a retry or another prompt."""

    transfer: Transfer
    extras: KeyExtras | None
    tokens: Tokens

    def is_continued_by(
        self, spec: TransferSpec, tokens: Tokens, is_last: bool, layers: int | None, extras: object
    ) -> bool:
        transfer = self.transfer
        count = len(self.tokens)
        ours = transfer._request.spec
        if (ours.flow, ours.engine_id, self.extras) != (spec.flow, spec.engine_id, extras):
            return False
        if not isinstance(tokens, Sized) or len(tokens) < count:
            return False
        if transfer._is_whole and (len(tokens) > count or not is_last):
            return False
        # Every token is compared: one that differed would put KV under another prompt's key.
        if isinstance(self.tokens, list) and isinstance(tokens, list):
            same = self.tokens == tokens[:count]
        else:
            same = np.array_equal(self.tokens, snapshot(tokens)[:count])
        adds = len(tokens) > count or is_last > transfer._is_whole
        adds |= transfer._groups_in(layers) > transfer._layer_groups
        return same and (adds or not transfer._request.error)


class Sender:
    """Sends one rank's KV to any number of receivers.

    `kv` is a PagedKV, or one for each group of layers with its own block table. `total_layers`
    counts the layers of all pipeline stages. The `fingerprint` must be the receiver's. Where
    neither side has one, `model` must be.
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
        self._engine = engine = EngineKV(
            config=config,
            kv=kv,
            model=model,
            ranks=ranks,
            total_layers=total_layers,
            fingerprint=fingerprint,
        )
        self.runtime = Sending(config, engine.layout, engine.device, engine.groups)

    @property
    def kernel(self) -> str:
        """What packs the chunks: "cuda", "cpp" or "torch"."""
        return self.runtime.mover.kernel

    def open(self, spec: TransferSpec, *, extras: KeyExtras | None = None) -> Transfer:
        """A handle for one request, which begins with its first `extend`."""
        runtime = self.runtime
        runtime.loop.check_open()
        if _checked(spec).flow == "held":
            runtime.query_address()
        prompt = runtime.machine.space.prompt((), extras)
        return Transfer(runtime, self._engine, runtime.new_request(spec, prompt))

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
        """`open` and `extend` in one call, which passes all of the prompt's tokens so far."""
        is_last = bool(is_last_prefill)
        name = _checked(spec).identity
        earlier: _Unfinished | None = self.runtime.recall(name)
        if earlier and earlier.is_continued_by(spec, tokens, is_last, layers_done, extras):
            transfer = earlier.transfer
            fresh = snapshot(tokens, len(earlier.tokens))
        else:
            transfer = self.open(spec, extras=extras)
            fresh = tokens
            transfer._replaces = earlier.transfer._request if earlier else None
        future = transfer.extend(fresh, block_ids, is_last, layers_done=layers_done)
        is_over = is_last and transfer._layer_groups == self.runtime.layer_groups
        state = None if is_over else _Unfinished(transfer, extras, snapshot(tokens))
        self.runtime.remember(name, transfer._request, state)
        return future

    def cancel(self, req_id: str | TransferSpec) -> None:
        """Call off each request with this id, or the one that was sent with this spec.

        On return, work on the current stream may overwrite its blocks.
        """
        self.runtime.cancel(req_id)

    def reset(self, fingerprint: Mapping[str, str] | None = None) -> None:
        """Cancel every request, as after a change of weights, and take a new `fingerprint`."""
        self.runtime.reset(None if fingerprint is None else checked(fingerprint))

    def listen(self) -> tuple[str, int]:
        """Open the port at which receivers ask for held requests, and return its host and port."""
        return self.runtime.query_address()

    def stats(self) -> Stats:
        return self.runtime.stats()

    def close(self) -> None:
        """Fail what is unfinished, and return within pd_shutdown_timeout_sec."""
        self.runtime.close()

    def __enter__(self) -> Sender:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked(spec: TransferSpec) -> TransferSpec:
    if not isinstance(spec, TransferSpec):
        raise UsageError("spec must be a TransferSpec; from_dict reads a proxy's disagg_spec")
    return spec
