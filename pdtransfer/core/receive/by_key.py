"""Serves an engine that names chunks itself and reads them from the pool, as LMCache does."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Any

from pdtransfer.core.actions import Resolve, Unpack
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.receive.matching import runs_of
from pdtransfer.core.receive.requests import Requests
from pdtransfer.core.states import InboundState
from pdtransfer.errors import ChecksumError, PDError
from pdtransfer.model.layout import Layout


class KeyedReads:
    def __init__(self, layout: Layout, requests: Requests, pin_s: float, out: list[Any]) -> None:
        self._layout = layout
        self._requests = requests
        self._pin_s = pin_s
        self._out = out
        self._ledger = requests.ledger
        # Each of a key's pins has its deadline.
        self._pins: dict[str, deque[tuple[Chunk, float]]] = {}
        # These chunks were given back, and are still to be unpinned.
        self._returned: deque[Chunk] = deque()

    def count(self, keys: Sequence[str], pin: bool, now: float) -> int:
        """Count the leading keys that are readable. A pin lasts until `unpin`, or its deadline."""
        chunks = self._leading(keys)
        if pin:
            for chunk in chunks:
                self._ledger.pin(chunk)
                self._pins.setdefault(chunk.key, deque()).append((chunk, now + self._pin_s))
        return len(chunks)

    def unpin(self, key: str) -> bool:
        pins = self._pins.get(key)
        if not pins:
            return False
        chunk, _ = pins.popleft()
        self.give_back(chunk)
        return True

    def lease(self, keys: Sequence[str], whole_prompt: bool, verified: Future[int]) -> list[Chunk]:
        """Return the leading readable chunks, each pinned until `give_back`. `verified` ends with
        how many of the first have their checksums."""
        chunks = self._leading(keys)
        if not chunks:
            self._out.append(Resolve(verified, 0))
            return chunks
        for chunk in chunks:
            self._ledger.pin(chunk)
        verify = Unpack(
            tables=None,
            runs=runs_of(self._layout, list(enumerate(chunks)), start=0, total=0),
            after=(),
            done=functools.partial(self._verified, chunks, whole_prompt, verified),
        )
        self._out.append(verify)
        return chunks

    def give_back(self, chunk: Chunk) -> None:
        """This needs no lock, since the garbage collector may call it on any thread at any time."""
        self._returned.append(chunk)

    def drop(self, keys: Sequence[str] | None) -> list[Chunk]:
        """Forget those of these keys, or of all, that nothing pins."""
        self.collect()
        known = self._ledger.chunks
        chunks = known.values() if keys is None else filter(None, map(known.get, keys))
        unpinned = [chunk for chunk in chunks if not chunk.pins]
        for chunk in unpinned:
            self._ledger.forget(chunk)
        return unpinned

    def collect(self) -> None:
        while self._returned:
            self._ledger.unpin(self._returned.popleft())

    def tick(self, now: float) -> None:
        for key, pins in list(self._pins.items()):
            while pins:
                chunk, deadline = pins[0]
                if now < deadline:
                    break
                pins.popleft()
                self._ledger.unpin(chunk)
            if not pins:
                del self._pins[key]

    def _leading(self, keys: Sequence[str]) -> list[Chunk]:
        # A ledger without reuse forgets now what has been given back.
        self.collect()
        known = self._ledger.chunks
        return [known[key] for key in takewhile(known.__contains__, keys)]

    def _verified(
        self,
        chunks: list[Chunk],
        whole_prompt: bool,
        verified: Future[int],
        result: list[int] | PDError,
        now: float,
    ) -> None:
        error: PDError | None = None
        good = len(chunks)
        if isinstance(result, PDError):
            error = result
            good = 0
        elif result:
            keys = [chunks[index].key for index in result]
            error = ChecksumError(f"{keys} changed after they were packed")
            good = result[0]
            for index in result:
                self._ledger.forget(chunks[index])
        for chunk in chunks:
            chunk.was_read = True
        self._end_request(chunks[-1].key, whole_prompt)
        self._requests.stats.loaded_tokens += sum(chunk.tokens for chunk in chunks[:good])
        if error:
            self._requests.note_failure("", error)
        self._out.append(Resolve(verified, good))

    def _end_request(self, last_key: str, whole_prompt: bool) -> None:
        """A read ends one request, which unpins also the chunks that the engine had no need for."""
        if self._requests.end_unread(last_key) or not whole_prompt:
            return
        # A proxy that appends a token changes the key of a short last chunk, which is never read.
        for inbound in self._requests.inbounds():
            ends_short = (inbound.end_token or 0) % inbound.chunk_tokens != 0
            is_complete = inbound.state is InboundState.COMPLETE
            if is_complete and ends_short and inbound.keys[-2:-1] == [last_key]:
                self._requests.end(inbound)
                return
