"""The operations that move a rank's chunks to and from the cache. The mover does the copying."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdtransfer.cache import messages as wire
from pdtransfer.cache import shards
from pdtransfer.cache.session import ClientMachine, Operation, Outcome, Until
from pdtransfer.core.actions import (
    Connect,
    Disconnect,
    Event,
    Map,
    Pack,
    Resolve,
    Tables,
    Unpack,
    Write,
)
from pdtransfer.core.base import SendFuture, log
from pdtransfer.core.messages import HOST, SKIP, Process
from pdtransfer.core.pages import Pages
from pdtransfer.errors import (
    Cancelled,
    ChecksumError,
    DeadlineExceeded,
    PDError,
    PeerLost,
    PoolFull,
    UsageError,
)
from pdtransfer.model.keys import KEY_BYTES, Prompt, Tokens
from pdtransfer.model.layout import Layout
from pdtransfer.model.parts import Run, cut
from pdtransfer.model.sharding import Slice


@dataclass(eq=False, slots=True)
class SavedPrompt:
    """One request's saves."""

    shard: shards.Shard
    prompt: Prompt
    is_cancelled: bool = False


@dataclass(eq=False, slots=True)
class SaveStep:
    tokens: Tokens  # the new ones
    tables: Tables
    future: SendFuture
    # For each layer group that is computed, the events that its pack must wait for.
    computed: list[Sequence[Event]] = field(default_factory=list)


class CacheLoad(NamedTuple):
    shard: shards.Shard
    prompt: Prompt
    tokens: Tokens
    start: int
    tables: Tables
    after: Sequence[Event]
    layer_groups: Sequence[Future[None]]  # if given, each ends as soon as it is verified


class _Route(NamedTuple):
    boot: str
    mapped: str  # the boot id again if the server's memory is mapped, and otherwise empty
    metadata: bytes = b""
    address: int = 0


class _Batch(NamedTuple):
    chunks: list[int]
    remote_pages: list[int]
    pages: list[int]  # those that the kernels use: the same if they are mapped, or else ours


class Copies:
    def __init__(
        self,
        machine: ClientMachine,
        layout: Layout,
        process: Process | None,
        *,
        pool_pages: int,
        batch_chunks: int,
        launches_block: bool,
    ) -> None:
        """Our pool is used only with a server on another host. `launches_block` on the CPU, where
        a launch is the copy itself."""
        self._machine, self._layout, self._process = machine, layout, process
        self._batch_chunks, self._launches_block = batch_chunks, launches_block
        shard = shards.Shard.of(layout)
        self._page_bytes, self._slices = shard.page_bytes, shard.slices
        self.layer_groups = max(piece.layer_group for piece in self._slices) + 1
        self._sums = struct.Struct(f"<{len(self._slices)}Q")
        self.pages = Pages(pool_pages, rotate=False)
        self._boot, self._attached = "", Outcome()
        machine.on_new_server = self._on_new_server

    def save(self, saved: SavedPrompt, step: SaveStep) -> Operation[int]:
        """Offer all whole chunks so far. Returns how many the server lacked and had room for."""
        try:
            saved.prompt.extend(step.tokens)
            keys, first, stored = shards.keys_of(saved.prompt), 0, 0
            while first < len(keys) // KEY_BYTES:  # more than once for more than the RAM holds
                answered, count = yield from self._save(saved, step, keys, first)
                first, stored = first + answered, stored + count
                if not count:
                    break
            return stored
        except UsageError:
            saved.is_cancelled = True  # or later tokens would be keyed in the place of these
            raise
        finally:
            self._machine.out.append(Resolve(step.future.blocks_free, None))

    def load(self, load: CacheLoad) -> Operation[int]:
        load.prompt.extend(load.tokens)
        end, keys = len(load.prompt), shards.keys_of(load.prompt)
        if load.start >= end:
            return load.start
        chunks = list(range(load.start // self._layout.chunk_tokens, self._layout.chunks(end)))
        while chunks:
            del chunks[: (yield from self._load(load, keys, chunks))]
        return end

    def _load(self, load: CacheLoad, keys: bytes, missing: list[int]) -> Operation[int]:
        """Load as many of the leading chunks as the server has room for, and say how many."""
        machine, shard = self._machine, load.shard
        reply = yield wire.CacheLookup(
            *machine.next_id(),
            [shard.id.hex()],
            keys,
            missing[0],
            locate=True,
            in_spans=True,
            described=shards.described([shard]),
        )
        chunks = missing[: reply.count]
        damaged: list[int] = []
        try:
            if not chunks:
                raise PeerLost("the cache no longer holds these chunks")
            route = yield from self._route(reply.boot)
            sums = dict(zip(chunks, map(self._unpacked_sums, reply.checksums), strict=False))
            for span in self._spans(len(chunks), route):
                batch = yield from self._borrow(route, chunks[span], reply.slots[span], spare=0)
                try:
                    yield from self._exchange(route, batch, is_read=True)
                    runs = self._runs(keys, batch, load.start, sums)
                    futures = load.layer_groups if batch.chunks[-1] == missing[-1] else ()
                    damaged = yield from self._unpack(route, load, runs, futures)
                finally:
                    self._give_back(route, batch.pages)
                if damaged:
                    raise ChecksumError(f"chunks {damaged} changed after they were saved")
        finally:
            if reply.count:
                machine.finish(reply, corrupt=[index - chunks[0] for index in damaged])
        return len(chunks)

    def _save(
        self, saved: SavedPrompt, step: SaveStep, keys: bytes, first: int
    ) -> Operation[tuple[int, int]]:
        """Returns for how many chunks from `first` on the server answered, and how many it took."""
        machine, described = self._machine, shards.described([saved.shard])
        names = *machine.next_id(), saved.shard.id.hex(), self._page_bytes
        reply = yield wire.CacheReserve(*names, keys, first, self._process, described)
        pages = {index: page for index, page in enumerate(reply.slots, first) if page != SKIP}
        chunks, remote_pages = list(pages), list(pages.values())
        if not chunks:
            return len(reply.slots), 0
        checksums: list[bytes] = []
        is_still_written = False
        try:
            route = yield from self._route(reply.boot)
            for span in self._spans(len(chunks), route):
                # A save can wait for layers that are computed only after a load, so it leaves room.
                spare = self.pages.total // 2
                batch = yield from self._borrow(route, chunks[span], remote_pages[span], spare)
                try:
                    rows = yield from self._pack(route, saved, step, self._runs(keys, batch))
                    yield from self._exchange(route, batch, is_read=False)
                finally:
                    is_still_written = not batch.pages
                    self._give_back(route, batch.pages)
                checksums += [self._sums.pack(*column) for column in zip(*rows, strict=True)]
        finally:
            if not is_still_written:  # otherwise the server must keep its pages in quarantine
                machine.finish(reply, checksums=checksums)
        with contextlib.suppress(PDError):
            yield wire.CachePing(*machine.next_id())  # after its reply, all clients find the chunks
        return len(reply.slots), len(chunks)

    # ---- kernels

    def _runs(
        self, keys: bytes, batch: _Batch, start: int = 0, sums: dict[int, Any] | None = None
    ) -> list[Run]:
        names = [keys[i * KEY_BYTES : (i + 1) * KEY_BYTES].hex() for i in batch.chunks]
        tokens = range(start, (batch.chunks[-1] + 1) * self._layout.chunk_tokens)
        runs = []
        for number, piece in enumerate(self._slices):
            column = [sums[index][number] if sums else None for index in batch.chunks]
            chunks = zip(names, batch.chunks, batch.pages, column, strict=True)
            runs.append(cut(self._layout, piece, piece.target, chunks, tokens, 0))
        return runs

    def _unpacked_sums(self, stored: bytes) -> Sequence[int | None]:
        is_whole = len(stored) == self._sums.size
        return self._sums.unpack(stored) if is_whole else [None] * len(self._slices)

    def _pack(
        self, route: _Route, saved: SavedPrompt, step: SaveStep, runs: list[Run]
    ) -> Operation[list[list[int]]]:
        """Each layer group is launched as soon as it is computed."""
        machine, launched = self._machine, list[tuple[list[Run], Outcome]]()
        deadline = machine.now + machine.limits.lease_s

        def is_revoked() -> bool:
            return saved.is_cancelled or machine.is_closed

        def may_go_on(group: int) -> bool:
            return group < len(step.computed) or is_revoked()

        first = 0
        while first < self.layer_groups:
            yield Until(functools.partial(may_go_on, first), deadline)
            if is_revoked() or first == (end := len(step.computed)):
                break
            ours, done = [x for x in runs if first <= x.piece.layer_group < end], Outcome()
            after = [event for events in step.computed[first:end] for event in events]
            machine.out.append(Pack(step.tables, ours, after, is_revoked, done, route.mapped))
            launched.append((ours, done))
            first = end
        yield Until(lambda: all(done.has_ended() for _, done in launched))
        if first < self.layer_groups:
            if is_revoked():
                raise Cancelled("the save was called off")
            raise DeadlineExceeded("the layers of a save were never computed")
        rows: dict[Slice, list[int]] = {}
        for ours, done in launched:
            rows |= dict(zip([run.piece for run in ours], (yield from done.wait()), strict=True))
        return [rows[piece] for piece in self._slices]

    def _unpack(
        self, route: _Route, load: CacheLoad, runs: list[Run], futures: Sequence[Future[None]]
    ) -> Operation[list[int]]:
        """Returns the chunks that are damaged. With `futures`, it goes layer group by group."""
        out, groups = self._machine.out, range(len(futures))
        by_group = [[x for x in runs if x.piece.layer_group == n] for n in groups] or [runs]
        launched: list[Outcome] = []
        for number in range(len(by_group)):
            for ours in by_group[len(launched) : number + 1 if self._launches_block else None]:
                launched.append(Outcome())
                out.append(Unpack(load.tables, ours, load.after, launched[-1], route.mapped))
            yield Until(launched[number].has_ended)
            if launched[number].value:
                break
            out += [Resolve(future, None) for future in futures[number : number + 1]]
        yield Until(lambda: all(done.has_ended() for done in launched))
        return list((yield from launched[number].wait()))

    # ---- the route

    def _on_new_server(self, boot: str) -> None:
        """Attach now, since pinning a large cache takes seconds that no request should pay."""
        if self._boot:
            self._machine.out.append(Disconnect(self._boot))
        self._boot, self._attached = boot, Outcome()
        self._machine.run(self._attach(boot, self._attached), (), self._machine.now)

    def _attach(self, boot: str, attached: Outcome) -> Operation[None]:
        machine = self._machine
        try:
            machine.out.append(Map(boot, is_mapped := Outcome()))
            if (yield from is_mapped.wait()):
                return attached(_Route(boot, boot), machine.now)
            reply = yield wire.CacheAttach(*machine.next_id())
            machine.out.append(Connect(reply.boot, reply.metadata, connected := Outcome()))
            yield from connected.wait()
            attached(_Route(reply.boot, "", reply.metadata, reply.address), machine.now)
        except PDError as error:
            log.warning("cannot reach the cache's memory: %s", error)
            if error.retryable and machine.boot == boot:
                machine.boot = ""  # the next ping tries again
            attached(error, machine.now)

    def _route(self, boot: str) -> Operation[_Route]:
        route: _Route = yield from self._attached.wait()
        if route.boot != boot:  # its pages mean nothing to the server that came after it
            raise PeerLost("the cache server restarted")
        return route

    def _spans(self, count: int, route: _Route) -> Iterator[slice]:
        most = min(self._batch_chunks, count if route.mapped else self.pages.total // 2)
        return (slice(first, first + most) for first in range(0, count, most))

    def _borrow(
        self, route: _Route, chunks: list[int], remote_pages: list[int], spare: int
    ) -> Operation[_Batch]:
        if route.mapped:
            return _Batch(chunks, remote_pages, remote_pages)
        needed, machine = len(chunks) + spare, self._machine
        deadline = machine.now + machine.limits.allocation_s
        while self.pages.count < needed:
            if machine.now >= deadline:
                raise PoolFull("earlier copies to or from the cache have not ended")
            yield Until(lambda: self.pages.count >= needed, deadline)
        return _Batch(chunks, remote_pages, self.pages.take(len(chunks)))

    def _give_back(self, route: _Route, pages: list[int]) -> None:
        for page in () if route.mapped else pages:
            self.pages.give(page)

    def _exchange(self, route: _Route, batch: _Batch, *, is_read: bool) -> Operation[None]:
        """If it gives up on a copy that is under way, it takes the batch's pages away with it."""
        machine, size, done = self._machine, self._page_bytes, Outcome()
        if route.boot != self._boot:
            raise PeerLost("the cache server restarted")
        if route.mapped:
            return
        pairs = zip(batch.pages, batch.remote_pages, strict=True)
        ranges = [(ours * size, route.address + theirs * size, size) for ours, theirs in pairs]
        # An earlier failure may have closed the connection.
        machine.out.append(Connect(route.boot, route.metadata, Outcome()))
        machine.out.append(Write(route.boot, HOST, ranges, done, is_read))
        yield Until(done.has_ended, machine.now + machine.limits.allocation_s)
        if not done.has_ended() or isinstance(done.value, DeadlineExceeded):
            machine.run(self._give_back_after(done, route, batch.pages[:]), (), machine.now)
            batch.pages.clear()
            raise DeadlineExceeded("a copy to or from the cache did not end in time")
        yield from done.wait()

    def _give_back_after(self, done: Outcome, route: _Route, pages: list[int]) -> Operation[None]:
        yield Until(done.has_ended)
        self._give_back(route, pages)
