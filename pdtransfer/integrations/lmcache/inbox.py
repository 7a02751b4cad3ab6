"""A receiver whose chunks LMCache unpacks straight from the pool."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.receive.inbound import Caller, Phase, Problem, Reply
from pdtransfer.errors import ChecksumError, DeadlineExceeded, PDError, UsageError
from pdtransfer.integrations.lmcache.objects import ChunkObject, Form, Views
from pdtransfer.integrations.lmcache.sums import Picked, Sum
from pdtransfer.memory.job import Job
from pdtransfer.model.keys import tie
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.receiving import Receiving
from pdtransfer.stats import Stats


class _Arrived(NamedTuple):
    chunks: list[Chunk]


class Inbox(Receiving):
    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, form: Callable[[int], Form]
    ) -> None:
        """`form` says what a chunk of so many tokens looks like."""
        super().__init__(config, layout, device)
        self._form, self._token_bytes = form, layout.token_bytes
        self._ledger = self.requests.ledger
        self._views = Views(self.pool)
        self._reading = threading.Lock()  # guards the stream, the views and the sums
        self._sums: dict[int, tuple[Chunk, Sum]] = {}  # made on arrival, by page
        self._whole: Form | None = None  # what a whole chunk looked like at the last read
        self.performers[_Arrived] = self._sum_arrived
        self._pins: dict[str, deque[tuple[Chunk, float]]] = {}  # each with its deadline
        # The collector may free an object on any thread, in the midst of anything, so no lock.
        self._returned: deque[Chunk] = deque()
        self.start_listening()

    # ---- the engine's thread

    def count(self, keys: Sequence[str], pin: bool) -> int:
        """How many leading keys are readable."""
        with self.machine_lock() as now:
            chunks = self._leading(keys)
            for chunk in chunks if pin else ():
                self._ledger.hold(chunk)
                pins = self._pins.setdefault(chunk.key, deque())
                pins.append((chunk, now + self.limits.progress_s))
            return len(chunks)

    def unpin(self, key: str) -> bool:
        with self.machine_lock():
            pins = self._pins.get(key)
            if not pins:
                return False
            self._give_back(pins.popleft()[0])
            return True

    def read(self, keys: Sequence[str], *, whole_prompt: bool) -> list[ChunkObject]:
        """The leading chunks that are here and verified. Each keeps its page until it is freed."""
        with self.machine_lock():
            chunks = self._leading(keys)
            for chunk in chunks:
                self._ledger.hold(chunk)
        if not chunks:
            return []
        objects: list[ChunkObject] = []
        bad: list[int] = []
        error: PDError | None = None
        try:
            bad = self._verify(chunks, objects)
        except PDError as cause:
            error = cause
        if bad:
            error = ChecksumError(f"{[keys[i] for i in bad]} changed after they were packed")
        good = bad[0] if bad else 0 if error else len(chunks)
        with self.machine_lock():
            for chunk in chunks:
                chunk.read = True
            for index in bad:
                self._ledger.forget(chunks[index])
            self._end_hold(chunks[-1].key, whole_prompt)
            self.requests.stats.loaded_tokens += sum(chunk.tokens for chunk in chunks[:good])
            if error:
                self.requests.stats.count_failure(error)
                self.out.append(Problem("", error))
        for unused in objects[good:]:
            unused.ref_count_down()
        for chunk in chunks[len(objects) :]:
            self._give_back(chunk)
        self._serve_waiting()
        return objects[:good]

    def drop(self, keys: Sequence[str] | None = None) -> list[Chunk]:
        """Forget those of these keys, or of all, that nothing counts on."""
        with self.machine_lock():
            self._collect()
            known = self._ledger.chunks
            chunks = known.values() if keys is None else filter(None, map(known.get, keys))
            idle = [chunk for chunk in chunks if not chunk.holders]
            for chunk in idle:
                self._ledger.forget(chunk)
            return idle

    def cancel(self, req_id: str) -> None:
        with self.machine_lock() as now:
            self.requests.cancel(req_id, now, by_proxy=False)
        self._serve_waiting()

    def _leading(self, keys: Sequence[str]) -> list[Chunk]:
        chunks = []
        for key in keys:
            chunk = self._ledger.chunks.get(key)
            if chunk is None:
                break
            chunks.append(chunk)
        return chunks

    def _verify(self, chunks: list[Chunk], objects: list[ChunkObject]) -> list[int]:
        """Wrap the chunks while they are being summed. Returns the places of the bad ones."""
        forms = {tokens: self._form(tokens) for tokens in {chunk.tokens for chunk in chunks}}
        if any(form.nbytes != tokens * self._token_bytes for tokens, form in forms.items()):
            raise UsageError("LMCache's metadata gives another chunk size than it did at the start")
        with self._reading:
            self.check_open()
            # A sum from a chunk's arrival serves its first read, unless a sender that was given up
            # on may still write into the pool.
            if self.requests.stats.expired_quarantine_pages:
                self._sums.clear()
            self._whole = forms.get(self.layout.chunk_tokens, self._whole)
            self._sum(chunks)
            job = Picked([self._sums[chunk.page][1] for chunk in chunks])
            for chunk in chunks:
                self._sums.pop(chunk.page, None)
            for chunk in chunks:
                on_free = functools.partial(self._give_back, chunk)
                objects.append(self._views.wrap(chunk.page, forms[chunk.tokens], on_free))
        checksums = self._wait(job)
        return [
            index
            for index, (chunk, checksum) in enumerate(zip(chunks, checksums, strict=True))
            for piece, expected in chunk.checksums.items()
            if tie(checksum, chunk.key, piece.target.offset) != expected
        ]

    def _sum(self, chunks: list[Chunk]) -> None:
        """One launch for all those that have no sum yet."""
        sums = self._sums
        missing = [c for c in chunks if c.page not in sums or sums[c.page][0] is not c]
        if missing:
            lengths = [chunk.tokens * self._token_bytes for chunk in missing]
            job = self.stream.checksum(self.pool, [chunk.page for chunk in missing], lengths)
            sums.update((chunk.page, (chunk, (job, place))) for place, chunk in enumerate(missing))

    def _wait(self, job: Job) -> list[int]:
        deadline = monotonic() + self.limits.progress_s
        while not job.done():
            if (left_s := deadline - monotonic()) <= 0:
                raise DeadlineExceeded("the GPU ran no checksum within pd_progress_timeout_sec")
            job.wait(-1, left_s)
        return job.checksums()

    def _end_hold(self, key: str, whole_prompt: bool) -> None:
        """A read ends one request's hold, also on the chunks that the engine had no need for."""
        if self.requests.end_hold(key) or not whole_prompt:
            return
        # A proxy that appends a token changes the key of a last part chunk, which is never read.
        for inbound in self.requests.inbounds():
            part = (inbound.end_token or 0) % inbound.chunk_tokens
            if inbound.phase is Phase.COMPLETE and part and inbound.keys[-2:-1] == [key]:
                return self.requests.end(inbound)

    def _give_back(self, chunk: Chunk) -> None:
        self._returned.append(chunk)
        self._serve_waiting()

    def _serve_waiting(self) -> None:
        # Waking the driver costs the engine a fight for the GIL, so only if someone needs pages.
        if self.requests.admission:
            self.call(self.advance)

    # ---- on the machine

    def on_request(self, caller: Caller, message: wire.Message | PDError, now: float) -> None:
        super().on_request(caller, message, now)
        if isinstance(message, wire.CommitRequest):
            session = self.machine.sessions.get(message.sender)
            if feed := session and session.feeds.get(message.transfer):
                held = feed.inbound.held
                self.out.append(_Arrived([held[i] for i in message.chunks if i in held]))

    def _sum_arrived(self, action: _Arrived) -> None:
        """This overlaps with the reply and the proxy's work. What is left out, `read` makes up."""
        if self._reading.acquire(blocking=False):
            try:
                with suppress(PDError):
                    self._sum([chunk for chunk in action.chunks if not chunk.read])
            finally:
                self._reading.release()

    def _reply(self, action: Reply) -> None:
        """While the sender writes, make the objects that `read` will hand over."""
        super()._reply(action)
        granted = isinstance(action.message, wire.AllocResponse) and action.message.remote_indexes
        if granted and (form := self._whole) and self._reading.acquire(blocking=False):
            try:
                for page in granted:
                    self._views.prepare(page, form)
            finally:
                self._reading.release()

    def advance(self, now: float) -> None:
        self._collect()
        super().advance(now)

    def tick(self, now: float) -> None:
        super().tick(now)
        for key, pins in list(self._pins.items()):
            while pins and now >= pins[0][1]:
                self._ledger.release(pins.popleft()[0])
            if not pins:
                del self._pins[key]

    def current_stats(self) -> Stats:
        self._collect()
        return super().current_stats()

    def release_memory(self) -> None:
        with self._reading:
            self._views.clear()
        super().release_memory()

    def _collect(self) -> None:
        while self._returned:
            self._ledger.release(self._returned.popleft())
