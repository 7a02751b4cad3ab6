"""A receiver whose chunks LMCache unpacks straight from the pool."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent import futures

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core.base import log
from pdtransfer.errors import PDError, UsageError
from pdtransfer.integrations.lmcache.objects import ChunkObject, Form, Views
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.receiving import Lease, Receiving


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
        self._form = form
        self._token_bytes = layout.token_bytes
        self._views = Views(self.runtime.pool)
        self._wrapping = threading.Lock()

    def read(self, keys: Sequence[str], *, whole_prompt: bool) -> list[ChunkObject]:
        """Return the leading chunks that are here and verified. Each keeps its page until it is
        freed."""
        leases: list[Lease] = []
        objects: list[ChunkObject] = []
        good = 0
        try:
            leases, verified = self.runtime.lease_keys(keys, whole_prompt=whole_prompt)
            # The chunks are wrapped while they are being verified.
            self._wrap(leases, objects)
            if leases:
                good = verified.result(self.runtime.limits.progress_s)
        except (PDError, futures.TimeoutError) as error:
            log.warning("receiver: chunks cannot be read, so they are computed: %r", error)
        for unused in objects[good:]:
            unused.ref_count_down()
        for unwrapped in leases[len(objects) :]:
            unwrapped.give_back()
        return objects[:good]

    def close(self) -> None:
        self.runtime.close()
        with self._wrapping:
            self._views.clear()

    def _wrap(self, leases: list[Lease], objects: list[ChunkObject]) -> None:
        """Append an object for each lease, so that the caller has those made before a failure."""
        forms = {tokens: self._form(tokens) for tokens in {lease.tokens for lease in leases}}
        if any(form.nbytes != tokens * self._token_bytes for tokens, form in forms.items()):
            raise UsageError("LMCache's metadata gives another chunk size than it did at the start")
        with self._wrapping:
            for lease in leases:
                objects.append(self._views.wrap(lease.page, forms[lease.tokens], lease.give_back))
