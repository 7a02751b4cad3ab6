"""A receiver whose chunks LMCache unpacks straight from the pool."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core.base import log
from pdtransfer.core.ledger import Chunk
from pdtransfer.errors import PDError, UsageError
from pdtransfer.integrations.lmcache.objects import ChunkObject, Form, Views
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.endpoint import Receiving


class Inbox:
    def __init__(
        self,
        config: PDConfig,
        layout: Layout,
        device: torch.device,
        form: Callable[[int], Form],
        *,
        reuse: bool,
    ) -> None:
        """`form` says what a chunk of so many tokens looks like. Without `reuse`, a chunk is
        forgotten once the requests that brought it have read it."""
        self.runtime = Receiving(config, layout, device, reuse=reuse)
        self._loop = self.runtime.loop
        self._by_key = self.runtime.machine.by_key
        self._form = form
        self._token_bytes = layout.token_bytes
        self._views = Views(self.runtime.pool)
        self._wrapping = threading.Lock()

    def count(self, keys: Sequence[str], pin: bool) -> int:
        """How many leading keys are readable."""
        with self._loop.machine_lock() as now:
            return self._by_key.count(keys, pin, now)

    def end_empty(self) -> None:
        with self._loop.machine_lock():
            self._by_key.end_empty()

    def unpin(self, key: str) -> bool:
        with self._loop.machine_lock():
            was_pinned = self._by_key.unpin(key)
        self._serve_waiting()
        return was_pinned

    def read(self, keys: Sequence[str], *, whole_prompt: bool) -> list[ChunkObject]:
        """The leading chunks that are here and verified. Each keeps its page until it is freed."""
        chunks: list[Chunk] = []
        objects: list[ChunkObject] = []
        try:
            verified: futures.Future[int] = self._loop.track(futures.Future())
            with self._loop.machine_lock():
                chunks = self._by_key.lease(keys, whole_prompt, verified)
            self._wrap(chunks, objects)  # while they are being verified
            good = verified.result(self.runtime.limits.progress_s) if chunks else 0
        except (PDError, futures.TimeoutError) as error:
            log.warning("receiver: chunks cannot be read, so they are computed: %r", error)
            good = 0
        for unused in objects[good:]:
            unused.ref_count_down()
        for chunk in chunks[len(objects) :]:
            self._give_back(chunk)
        return objects[:good]

    def drop(self, keys: Sequence[str] | None = None) -> list[Chunk]:
        """Forget those of these keys, or of all, that nothing counts on."""
        with self._loop.machine_lock():
            return self._by_key.drop(keys)

    def cancel(self, req_id: str) -> None:
        with self._loop.machine_lock() as now:
            self.runtime.machine.release(req_id, [], now)

    def close(self) -> None:
        self.runtime.close()
        with self._wrapping:
            self._views.clear()

    def _wrap(self, chunks: list[Chunk], objects: list[ChunkObject]) -> None:
        forms = {tokens: self._form(tokens) for tokens in {chunk.tokens for chunk in chunks}}
        if any(form.nbytes != tokens * self._token_bytes for tokens, form in forms.items()):
            raise UsageError("LMCache's metadata gives another chunk size than it did at the start")
        with self._wrapping:
            for chunk in chunks:
                on_free = functools.partial(self._give_back, chunk)
                objects.append(self._views.wrap(chunk.page, forms[chunk.tokens], on_free))

    def _give_back(self, chunk: Chunk) -> None:
        self._by_key.give_back(chunk)
        self._serve_waiting()

    def _serve_waiting(self) -> None:
        # Waking the loop costs the engine a fight for the GIL, so only if someone needs pages.
        if self.runtime.machine.requests.admission:
            self._loop.wake()
