"""The prefiller's side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized

import numpy as np

from pdtransfer.config import PDConfig
from pdtransfer.core.actions import Tables
from pdtransfer.core.base import SendFuture
from pdtransfer.core.messages import MAX_CHUNKS
from pdtransfer.core.send.outbound import NO_STEP, Outbound, Step
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import Cancelled, UsageError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.keys import KeyExtras, Tokens
from pdtransfer.model.layout import Ranks
from pdtransfer.model.sharding import layer_groups_done
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV, snapshot
from pdtransfer.runtime.sending import Sending


class Transfer:
    """The handle of one request, from `Sender.open`. One thread at a time may extend it."""

    def __init__(self, sender: Sending, engine: EngineKV, request: Outbound) -> None:
        self._sender = sender
        self._engine = engine
        self._request = request
        # This is the step of the latest call, which the loop may not have seen yet.
        self._latest = NO_STEP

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
        latest = self._latest
        fresh = snapshot(tokens)
        count = latest.end_token + len(fresh)
        if is_last_prefill is None:
            is_last_prefill = self._request.spec.total_tokens in (None, count)
        if latest.ends_prompt and (count > latest.end_token or not is_last_prefill):
            raise UsageError(
                "this request's prompt has ended: give total_tokens in its TransferSpec, or "
                "is_last_prefill=False at each step but the last"
            )
        total = self._total(count, is_last_prefill)
        tables = self._engine.tables(block_ids, 0, count, total)
        step = self._sender.new_step(count, is_last_prefill, self._groups_in(layers_done))
        if latest is NO_STEP:
            self._request.total_tokens = total
        self._latest = step
        future = step.future
        self._submit(step, fresh, tables)
        return future

    def cancel(self) -> None:
        """Call the request off. On return, work on the current stream may overwrite its blocks."""
        sender = self._sender
        with sender.loop.machine_lock() as now:
            sender.machine.requests.fail(self._request, Cancelled("cancelled by the sender"), now)
        sender.mover.fence()

    def preempt(self) -> None:
        """Call this attempt off, as `cancel` does, and promise the request anew."""
        sender = self._sender
        with sender.loop.machine_lock() as now:
            sender.machine.promises.preempt(self._request, now)
        sender.mover.fence()

    def _submit(self, step: Step, tokens: Tokens, tables: Tables) -> None:
        self._sender.loop.call(self._sender.machine.extend, self._request, step, tokens, tables)

    def _groups_in(self, layers_done: int | None) -> int:
        groups = self._sender.layer_groups
        layout = self._engine.layout
        if layers_done is None:
            return groups
        done = layer_groups_done(max(int(layers_done), 0), len(layout.layer_ids), groups)
        # A state's layer may come after the last one with attention.
        return min(done, groups - 1) if layout.state_chunks else done

    def _total(self, count: int, is_last: bool) -> int:
        """Check the prompt's length so far. Return its whole length, or 0 if that is unknown."""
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


class _KeptTransfer(Transfer):
    """The handle that `Sender.send` keeps for its caller. It keeps the tokens too, to tell the
    request's next step from a retry or from another prompt."""

    def __init__(
        self,
        sender: Sending,
        engine: EngineKV,
        request: Outbound,
        *,
        extras: KeyExtras | None,
        replaces: _KeptTransfer | None,
    ) -> None:
        """The request of `replaces` fails when this one's first step has passed its checks."""
        super().__init__(sender, engine, request)
        self._extras = extras
        self._replaces = replaces
        self._tokens: Tokens = ()

    @property
    def request(self) -> Outbound:
        return self._request

    @property
    def has_all_steps(self) -> bool:
        return self._latest.is_last

    def is_continued_by(
        self,
        spec: TransferSpec,
        tokens: Tokens,
        *,
        is_last: bool,
        layers_done: int | None,
        extras: KeyExtras | None,
    ) -> bool:
        ours = self._request.spec
        latest = self._latest
        if ours.flow != spec.flow or ours.engine_id != spec.engine_id or self._extras != extras:
            return False
        if not isinstance(tokens, Sized) or len(tokens) < latest.end_token:
            return False
        adds_tokens = len(tokens) > latest.end_token
        if latest.ends_prompt and (adds_tokens or not is_last):
            return False
        adds_end = is_last and not latest.ends_prompt
        adds_layers = self._groups_in(layers_done) > latest.layer_groups
        is_retry = self._request.error and not (adds_tokens or adds_end or adds_layers)
        return self._is_prefix_of(tokens) and not is_retry

    def extend_to(
        self, tokens: Tokens, block_ids: BlockIds, *, is_last: bool, layers_done: int | None
    ) -> SendFuture:
        """Extend the request by those of the prompt's `tokens` that are new."""
        known = self._latest.end_token
        fresh = snapshot(tokens, known) if known else tokens
        future = self.extend(fresh, block_ids, is_last, layers_done=layers_done)
        if not self.has_all_steps:
            self._tokens = snapshot(tokens)
        return future

    def _submit(self, step: Step, tokens: Tokens, tables: Tables) -> None:
        if self._replaces:
            error = Cancelled("a new request took its id")
            self._sender.loop.call(
                self._sender.machine.requests.fail, self._replaces.request, error
            )
            self._replaces = None
        super()._submit(step, tokens, tables)

    def _is_prefix_of(self, tokens: Tokens) -> bool:
        # Every token is compared: one that differed would put KV under another prompt's key.
        count = len(self._tokens)
        if isinstance(self._tokens, list) and isinstance(tokens, list):
            return self._tokens == tokens[:count]
        return np.array_equal(self._tokens, snapshot(tokens)[:count])


class Sender(Sending):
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
        engine = EngineKV(
            config=config,
            kv=kv,
            model=model,
            ranks=ranks,
            total_layers=total_layers,
            fingerprint=fingerprint,
        )
        self._engine = engine
        super().__init__(config, engine.layout, engine.device, engine.groups)

    def open(self, spec: TransferSpec, *, extras: KeyExtras | None = None) -> Transfer:
        """Return a handle for one request, which begins with its first `extend`."""
        return Transfer(self, self._engine, self._open_request(spec, extras))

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
        """Do `open` and `extend` in one call, which passes all of the prompt's tokens so far."""
        is_last = bool(is_last_prefill)
        name = _checked(spec).identity
        transfer: _KeptTransfer | None = self._recall(name)
        if transfer is None or not transfer.is_continued_by(
            spec, tokens, is_last=is_last, layers_done=layers_done, extras=extras
        ):
            request = self._open_request(spec, extras)
            transfer = _KeptTransfer(self, self._engine, request, extras=extras, replaces=transfer)
        future = transfer.extend_to(tokens, block_ids, is_last=is_last, layers_done=layers_done)
        if transfer.has_all_steps:
            self._forget(name)
        else:
            self._remember(name, transfer.request, transfer)
        return future

    def _open_request(self, spec: TransferSpec, extras: KeyExtras | None) -> Outbound:
        self.loop.check_open()
        if _checked(spec).flow == "held":
            self.listen()
        prompt = self.machine.peers.latest_space.prompt((), extras)
        return self._new_request(spec, prompt)

    def __enter__(self) -> Sender:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked(spec: TransferSpec) -> TransferSpec:
    if not isinstance(spec, TransferSpec):
        raise UsageError("spec must be a TransferSpec; from_dict reads a proxy's disagg_spec")
    return spec
