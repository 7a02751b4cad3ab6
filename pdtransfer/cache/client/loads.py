"""The operation that loads a rank's chunks from the cache. The mover does the copying."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from pdtransfer.cache.client.route import Batch, Routes
from pdtransfer.cache.client.session import ClientMachine, Operation, Outcome, Until
from pdtransfer.cache.client.share import Share
from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format import shards
from pdtransfer.cache.format.sections import Section
from pdtransfer.core.actions import Event, Resolve, Tables, Unpack
from pdtransfer.errors import ChecksumError, PeerLost
from pdtransfer.model.keys import Prompt, Tokens
from pdtransfer.model.layout import Layout
from pdtransfer.model.parts import Run


class CacheLoad(NamedTuple):
    sections: Sequence[Section]
    # Each section keys the prompt in its own way. The prompts share their tokens.
    prompts: list[Prompt]
    tokens: Tokens
    start: int
    tables: Tables
    after: Sequence[Event]
    # A load by layer has a Future for each layer group, which ends as soon as that is verified.
    layer_groups: Sequence[Future[None]]


class Loads:
    def __init__(
        self, machine: ClientMachine, routes: Routes, layout: Layout, *, launches_block: bool
    ) -> None:
        """`launches_block` is true on the CPU, where a launch is the copy itself."""
        self._machine = machine
        self._routes = routes
        self._layout = layout
        self._launches_block = launches_block

    def load(self, load: CacheLoad) -> Operation[int]:
        """Load every section, and return how many leading tokens are then in place."""
        load.prompts[0].extend(load.tokens)
        end = len(load.prompts[0])
        if load.start >= end:
            return load.start
        for section, prompt in zip(load.sections, load.prompts, strict=True):
            first_token = section.reach.first_token(load.start, end)
            share = Share(section=section, keys=shards.keys_of(prompt), first_token=first_token)
            missing = list(
                range(first_token // self._layout.chunk_tokens, self._layout.chunks(end))
            )
            while missing:
                count = yield from self._load_span(load, share, missing)
                del missing[:count]
        return end

    def _load_span(self, load: CacheLoad, share: Share, missing: list[int]) -> Operation[int]:
        """Load as many of the leading chunks as the server has room for, and return how many."""
        reply = yield self._lookup(share, missing[0])
        chunks = missing[: reply.count]
        damaged: list[int] = []
        try:
            if not chunks:
                raise PeerLost("the cache no longer holds these chunks")
            route = yield from self._routes.to_server(reply.boot)
            checksums = dict(zip(chunks, reply.checksums, strict=False))
            sizes = reply.sizes or [share.section.shard.page_bytes] * len(chunks)
            for span, size in self._routes.spans(route, sizes):
                batch = yield from self._routes.borrow(
                    route, chunks[span], reply.slots[span], size, spare=0
                )
                is_last = batch.chunks[-1] == missing[-1]
                damaged = yield from self._load_batch(load, share, batch, checksums, is_last)
                if damaged:
                    raise ChecksumError(f"chunks {damaged} changed after they were saved")
        finally:
            if reply.count:
                self._machine.finish(reply, corrupt=[index - chunks[0] for index in damaged])
        return len(chunks)

    def _lookup(self, share: Share, first_chunk: int) -> wire.CacheLookup:
        shard = share.section.shard
        keys, first = share.section.reach.in_use(share.keys, first_chunk)
        return self._machine.new_request(
            wire.CacheLookup,
            shards=[shard.id.hex()],
            keys=keys,
            first=first,
            locate=True,
            described=shards.described([shard]),
        )

    def _load_batch(
        self,
        load: CacheLoad,
        share: Share,
        batch: Batch,
        checksums: dict[int, bytes],
        is_last: bool,
    ) -> Operation[list[int]]:
        """Return the chunks that are damaged. Only the last batch completes a layer group."""
        try:
            yield from self._routes.copy(batch, is_read=True)
            runs = share.runs(batch, checksums)
            if is_last and load.layer_groups:
                places = yield from self._unpack_by_layer(load, batch, runs)
            else:
                places = yield from self._launch(load, batch, runs).wait()
        finally:
            self._routes.give_back(batch)
        return [place // share.section.entries_a_chunk for place in places]

    def _unpack_by_layer(
        self, load: CacheLoad, batch: Batch, runs: list[Run]
    ) -> Operation[list[int]]:
        """End each layer group's Future in turn, up to the first group that fails."""
        groups = len(load.layer_groups)
        launched: list[Outcome] = []
        for group, future in enumerate(load.layer_groups):
            # Where a launch blocks, later groups would hold up the news of this one.
            end = group + 1 if self._launches_block else groups
            for later in range(len(launched), end):
                its_runs = [run for run in runs if run.piece.layer_group == later]
                launched.append(self._launch(load, batch, its_runs))
            unpacked = launched[group]
            yield Until(unpacked.has_ended)
            if unpacked.value:
                # The value is an error, or a list of damaged chunks.
                break
            self._machine.out.append(Resolve(future, None))
        yield Until(lambda: all(outcome.has_ended() for outcome in launched))
        damaged: list[int] = yield from unpacked.wait()
        return damaged

    def _launch(self, load: CacheLoad, batch: Batch, runs: list[Run]) -> Outcome:
        unpacked = Outcome()
        unpack = Unpack(
            tables=load.tables, runs=runs, after=load.after, done=unpacked, mapped=batch.mapped
        )
        self._machine.out.append(unpack)
        return unpacked
