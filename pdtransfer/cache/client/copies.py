"""The operations that move a rank's chunks to and from the cache. The mover does the copying."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from pdtransfer.cache.client.session import ClientMachine, Operation, Outcome, Until
from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format import shards
from pdtransfer.cache.format.sections import Entry, Section, sections_of
from pdtransfer.core.actions import (
    Connect,
    Disconnect,
    Event,
    Map,
    Mapped,
    Pack,
    Packed,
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
from pdtransfer.model.parts import Run
from pdtransfer.model.sharding import Slice


@dataclass(eq=False, slots=True)
class SavedPrompt:
    """One request's saves."""

    sections: Sequence[Section]
    prompts: list[Prompt]  # as each section keys it. They share their tokens
    is_cancelled: bool = False
    stays_raw: bool = False  # since one of its chunks did not shrink enough


@dataclass(eq=False, slots=True)
class SaveStep:
    tokens: Tokens  # the new ones
    tables: Tables
    future: SendFuture
    # For each PagedKV with a sliding window, the first token that its blocks still hold.
    kept_from: Sequence[int] = ()
    state_at: int = 0  # the tables' recurrent state is that after so many tokens, if any
    # For each layer group that is computed, the events that its pack must wait for.
    computed: list[Sequence[Event]] = field(default_factory=list)


class CacheLoad(NamedTuple):
    sections: Sequence[Section]
    prompts: list[Prompt]
    tokens: Tokens
    start: int
    tables: Tables
    after: Sequence[Event]
    layer_groups: Sequence[Future[None]]  # if given, each ends as soon as it is verified


class _Route(NamedTuple):
    boot: str
    is_mapped: bool  # the server's memory, into ours
    metadata: bytes = b""
    address: int = 0
    page_bytes: int = 0  # of the server's pages, for the batch that is being moved

    @property
    def memory(self) -> Mapped | None:
        return Mapped(self.boot, self.page_bytes) if self.is_mapped else None


class _Share(NamedTuple):
    """What one save or load moves of one section."""

    section: Section
    keys: bytes  # of the prompt's chunks, up to the last one that moves
    first_token: int


class _Batch(NamedTuple):
    chunks: list[int]
    remote_pages: list[int]
    pages: list[int]  # those that the kernels use: the same if they are mapped, or else ours


def page_bytes(layout: Layout) -> int:
    """Of a client's own pool, whose pages hold an entry of any section."""
    return max(section.shard.page_bytes for section in sections_of(layout))


class Copies:
    def __init__(
        self,
        machine: ClientMachine,
        layout: Layout,
        process: Process | None,
        *,
        pool_pages: int,
        batch_bytes: int,
        launches_block: bool,
        compresses: bool = False,
    ) -> None:
        """Our pool is used only with a server on another host. `launches_block` on the CPU, where
        a launch is the copy itself. It loads compressed chunks even if it never `compresses`."""
        self._machine = machine
        self._layout = layout
        self._process = process
        self._batch_bytes = batch_bytes
        self._launches_block = launches_block
        self._page_bytes = page_bytes(layout)
        self._compresses = compresses
        self.layer_groups = max(x.layer_group for x in sections_of(layout)[0].slices) + 1
        self.pages = Pages(pool_pages, rotate=False)
        self._boot = ""
        self._attached = Outcome()
        machine.on_new_server = self._on_new_server

    def save(self, saved: SavedPrompt, step: SaveStep) -> Operation[int]:
        """Offer all whole chunks so far. Returns how many entries the server lacked and had room
        for."""
        try:
            saved.prompts[0].extend(step.tokens)
            # All at once: while this step waits for the server, the next one extends the prompts.
            shares = [
                self._to_save(section, shards.keys_of(prompt), step)
                for section, prompt in zip(saved.sections, saved.prompts, strict=True)
            ]
            stored = 0
            for share, first in shares:
                while first < len(share.keys) // KEY_BYTES:  # again for more than the RAM holds
                    was_raw = saved.stays_raw
                    answered, count = yield from self._save(saved, step, share, first)
                    first = first + answered
                    stored = stored + count
                    if not count and saved.stays_raw == was_raw:
                        break
            return stored
        except UsageError:
            saved.is_cancelled = True  # or later tokens would be keyed in the place of these
            raise
        finally:
            self._machine.out.append(Resolve(step.future.blocks_free, None))

    def load(self, load: CacheLoad) -> Operation[int]:
        load.prompts[0].extend(load.tokens)
        end = len(load.prompts[0])
        size = self._layout.chunk_tokens
        if load.start >= end:
            return load.start
        for section, prompt in zip(load.sections, load.prompts, strict=True):
            first_token = section.reach.first_token(load.start, end)
            share = _Share(section, shards.keys_of(prompt), first_token)
            chunks = list(range(first_token // size, self._layout.chunks(end)))
            while chunks:
                del chunks[: (yield from self._load(load, share, chunks))]
        return end

    def _to_save(self, section: Section, keys: bytes, step: SaveStep) -> tuple[_Share, int]:
        """What the engine has of a section, and the first chunk of that."""
        size = self._layout.chunk_tokens
        if section.reach.is_state:
            chunks = 0 if step.state_at % size else step.state_at // size
            return _Share(section, keys[: chunks * KEY_BYTES], 0), max(chunks - 1, 0)
        has_lost = section.reach.window and step.kept_from
        kept_from = max(step.kept_from[group] for group in section.groups) if has_lost else 0
        return _Share(section, keys, kept_from), section.first_whole_entry(kept_from)

    def _load(self, load: CacheLoad, share: _Share, missing: list[int]) -> Operation[int]:
        """Load as many of the leading chunks as the server has room for, and say how many."""
        machine = self._machine
        shard = share.section.shard
        reply = yield wire.CacheLookup(
            *machine.next_id(),
            [shard.id.hex()],
            *share.section.reach.in_use(share.keys, missing[0]),
            locate=True,
            described=shards.described([shard]),
        )
        chunks = missing[: reply.count]
        damaged: list[int] = []
        try:
            if not chunks:
                raise PeerLost("the cache no longer holds these chunks")
            server = yield from self._route(reply.boot)
            sums = dict(zip(chunks, reply.checksums, strict=False))
            for span, route in self._spans(reply.sizes or [shard.page_bytes] * len(chunks), server):
                batch = yield from self._borrow(route, chunks[span], reply.slots[span], spare=0)
                try:
                    yield from self._exchange(route, batch, is_read=True)
                    futures = load.layer_groups if batch.chunks[-1] == missing[-1] else ()
                    runs = _runs(share, route, batch, sums)
                    places = yield from self._unpack(route, load, runs, futures)
                    damaged = [place // share.section.entries_a_chunk for place in places]
                finally:
                    self._give_back(route, batch.pages)
                if damaged:
                    raise ChecksumError(f"chunks {damaged} changed after they were saved")
        finally:
            if reply.count:
                machine.finish(reply, corrupt=[index - chunks[0] for index in damaged])
        return len(chunks)

    def _save(
        self, saved: SavedPrompt, step: SaveStep, share: _Share, first: int
    ) -> Operation[tuple[int, int]]:
        """Returns for how many chunks from `first` on the server answered, and how many it took."""
        machine = self._machine
        shard = share.section.shard
        names = (*machine.next_id(), shard.id.hex())
        described = shards.described([shard])
        keys = share.section.reach.in_use(share.keys, first)
        smaller = share.section.compressed_bytes if self._compresses and not saved.stays_raw else 0
        reply = yield wire.CacheReserve(
            *names,
            shard.page_bytes,
            *keys,
            self._process,
            described,
            smaller,
            is_ram_only=shard.is_ram_only,
        )
        pages = {index: page for index, page in enumerate(reply.slots, first) if page != SKIP}
        chunks = list(pages)
        remote_pages = list(pages.values())
        if not chunks:
            return len(reply.slots), 0
        checksums: list[bytes] = []
        is_still_written = False
        try:
            server = yield from self._route(reply.boot)
            sizes = [smaller if reply.sizes else shard.page_bytes] * len(chunks)
            for span, route in self._spans(sizes, server):
                # A save can wait for layers that are computed only after a load, so it leaves room.
                spare = self.pages.total // 2
                batch = yield from self._borrow(route, chunks[span], remote_pages[span], spare)
                try:
                    runs = _runs(share, route, batch, {})
                    packed = yield from self._pack(route, saved, step, runs)
                    yield from self._exchange(route, batch, is_read=False)
                finally:
                    is_still_written = not batch.pages
                    self._give_back(route, batch.pages)
                checksums += (fitting := _entries_checksums(runs, packed))
                if len(fitting) < len(batch.chunks):
                    saved.stays_raw = True  # so the rest is reserved again, in larger pages
                    return chunks[len(checksums)] - first, len(checksums)
        finally:
            if not is_still_written:  # otherwise the server must keep its pages in quarantine
                machine.finish(reply, checksums=checksums)
        with contextlib.suppress(PDError):
            yield wire.CachePing(*machine.next_id())  # after its reply, all clients find the chunks
        return len(reply.slots), len(chunks)

    # ---- kernels

    def _pack(
        self, route: _Route, saved: SavedPrompt, step: SaveStep, runs: list[Run]
    ) -> Operation[Packed]:
        """Each layer group is launched as soon as it is computed."""
        machine = self._machine
        launched = list[tuple[list[Run], Outcome]]()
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
            ours = [x for x in runs if first <= x.piece.layer_group < end]
            done = Outcome()
            after = [event for events in step.computed[first:end] for event in events]
            machine.out.append(
                Pack(
                    tables=step.tables,
                    runs=ours,
                    after=after,
                    is_revoked=is_revoked,
                    done=done,
                    mapped=route.memory,
                )
            )
            launched.append((ours, done))
            first = end
        yield Until(lambda: all(done.has_ended() for _, done in launched))
        if first < self.layer_groups:
            if is_revoked():
                raise Cancelled("the save was called off")
            raise DeadlineExceeded("the layers of a save were never computed")
        sums: dict[Slice, list[int]] = {}
        lengths: dict[Slice, list[int]] = {}
        for ours, done in launched:
            packed = yield from done.wait()
            pieces = [run.piece for run in ours]
            sums.update(zip(pieces, packed.checksums, strict=True))
            lengths.update(zip(pieces, packed.lengths, strict=True))
        return Packed([sums[run.piece] for run in runs], [lengths[run.piece] for run in runs])

    def _unpack(
        self, route: _Route, load: CacheLoad, runs: list[Run], futures: Sequence[Future[None]]
    ) -> Operation[list[int]]:
        """Returns the chunks that are damaged. With `futures`, it goes layer group by group."""
        out = self._machine.out
        groups = range(len(futures))
        by_group = [[x for x in runs if x.piece.layer_group == n] for n in groups] or [runs]
        launched: list[Outcome] = []
        for number in range(len(by_group)):
            for ours in by_group[len(launched) : number + 1 if self._launches_block else None]:
                launched.append(Outcome())
                out.append(
                    Unpack(
                        tables=load.tables,
                        runs=ours,
                        after=load.after,
                        done=launched[-1],
                        mapped=route.memory,
                    )
                )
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
                return attached(_Route(boot, True), machine.now)
            reply = yield wire.CacheAttach(*machine.next_id())
            machine.out.append(Connect(reply.boot, reply.metadata, connected := Outcome()))
            yield from connected.wait()
            attached(
                _Route(
                    boot=reply.boot, is_mapped=False, metadata=reply.metadata, address=reply.address
                ),
                machine.now,
            )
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

    def _spans(self, sizes: list[int], route: _Route) -> Iterator[tuple[slice, _Route]]:
        """Cuts pages of these sizes into batches of one size, each with its route."""
        end = 0
        for size, alike in groupby(sizes):
            start = end
            end = end + len(list(alike))
            most = max(self._batch_bytes // size, 1)
            most = min(most, end if route.is_mapped else self.pages.total // 2)
            for first in range(start, end, most):
                yield slice(first, min(first + most, end)), route._replace(page_bytes=size)

    def _borrow(
        self, route: _Route, chunks: list[int], remote_pages: list[int], spare: int
    ) -> Operation[_Batch]:
        if route.is_mapped:
            return _Batch(chunks, remote_pages, remote_pages)
        needed = len(chunks) + spare
        machine = self._machine
        deadline = machine.now + machine.limits.allocation_s
        while self.pages.count < needed:
            if machine.now >= deadline:
                raise PoolFull("earlier copies to or from the cache have not ended")
            yield Until(lambda: self.pages.count >= needed, deadline)
        return _Batch(chunks, remote_pages, self.pages.take(len(chunks)))

    def _give_back(self, route: _Route, pages: list[int]) -> None:
        for page in () if route.is_mapped else pages:
            self.pages.give(page)

    def _exchange(self, route: _Route, batch: _Batch, *, is_read: bool) -> Operation[None]:
        """If it gives up on a copy that is under way, it takes the batch's pages away with it."""
        machine = self._machine
        size = route.page_bytes
        done = Outcome()
        if route.boot != self._boot:
            raise PeerLost("the cache server restarted")
        if route.is_mapped:
            return
        pairs = zip(batch.pages, batch.remote_pages, strict=True)
        ranges = [
            (x * self._page_bytes, route.address + theirs * size, size) for x, theirs in pairs
        ]
        # An earlier failure may have closed the connection.
        machine.out.append(Connect(route.boot, route.metadata, Outcome()))
        machine.out.append(
            Write(peer=route.boot, device=HOST, ranges=ranges, done=done, is_read=is_read)
        )
        yield Until(done.has_ended, machine.now + machine.limits.allocation_s)
        if not done.has_ended() or isinstance(done.value, DeadlineExceeded):
            machine.run(self._give_back_after(done, route, batch.pages[:]), (), machine.now)
            batch.pages.clear()
            raise DeadlineExceeded("a copy to or from the cache did not end in time")
        yield from done.wait()

    def _give_back_after(self, done: Outcome, route: _Route, pages: list[int]) -> Operation[None]:
        yield Until(done.has_ended)
        self._give_back(route, pages)


def _entries_checksums(runs: list[Run], packed: Packed) -> list[bytes]:
    """Those of each chunk as the server keeps them, up to the first that did not fit its page."""
    entries = []
    by_chunk = zip(*packed.checksums, strict=True), zip(*packed.lengths, strict=True)
    for sums, lengths in zip(*by_chunk, strict=True):
        if any(0 < run.codec_room <= length for run, length in zip(runs, lengths, strict=True)):
            break
        entries.append(struct.pack(f"<{len(sums)}Q", *sums))
    return entries


def _runs(share: _Share, route: _Route, batch: _Batch, stored: Mapping[int, bytes]) -> list[Run]:
    """`stored` has the checksums that these chunks were saved with, if they are being loaded."""
    count = len(share.section.slices)
    entries = []
    for index, page in zip(batch.chunks, batch.pages, strict=True):
        key = share.keys[index * KEY_BYTES : (index + 1) * KEY_BYTES]
        packed = stored.get(index, b"")
        sums = struct.unpack(f"<{count}Q", packed) if len(packed) == 8 * count else (None,) * count
        entries.append(Entry(key=key.hex(), chunk=index, page=page, checksums=sums))
    return share.section.runs(entries, share.first_token, route.page_bytes)
