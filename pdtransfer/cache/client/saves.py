"""The operation that saves a rank's chunks to the cache. The mover does the copying."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from pdtransfer.cache.client.route import Batch, Routes
from pdtransfer.cache.client.session import ClientMachine, Operation, Outcome, Until
from pdtransfer.cache.client.share import Share
from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format import shards
from pdtransfer.cache.format.sections import Section, layer_groups_of
from pdtransfer.core.actions import Event, Pack, Packed, Resolve, Tables
from pdtransfer.core.base import SendFuture
from pdtransfer.core.messages import SKIP, Process
from pdtransfer.errors import Cancelled, DeadlineExceeded, PDError, UsageError
from pdtransfer.model.keys import KEY_BYTES, Prompt, Tokens
from pdtransfer.model.layout import Layout
from pdtransfer.model.parts import Run
from pdtransfer.model.sharding import Slice


@dataclass(eq=False, slots=True)
class SavedPrompt:
    """One request's saves."""

    sections: Sequence[Section]
    # Each section keys the prompt in its own way. The prompts share their tokens.
    prompts: list[Prompt]
    is_cancelled: bool = False
    # One of the prompt's chunks did not shrink enough, so the rest are not compressed.
    stays_raw: bool = False


@dataclass(eq=False, slots=True)
class SaveStep:
    # These are the step's new tokens.
    tokens: Tokens
    tables: Tables
    future: SendFuture
    # For each PagedKV with a sliding window, this is the first token that its blocks still hold.
    kept_from: Sequence[int] = ()
    # The recurrent state in the tables, if there is one, is that after so many tokens.
    state_at: int = 0
    # Each layer group that is computed has the events that its pack must wait for.
    computed: list[Sequence[Event]] = field(default_factory=list)


class Saves:
    def __init__(
        self,
        machine: ClientMachine,
        routes: Routes,
        layout: Layout,
        *,
        process: Process | None,
        compresses: bool,
    ) -> None:
        self._machine = machine
        self._routes = routes
        self._chunk_tokens = layout.chunk_tokens
        self._layer_groups = layer_groups_of(layout)
        self._process = process
        self._compresses = compresses

    def save(self, saved: SavedPrompt, step: SaveStep) -> Operation[int]:
        """Offer all whole chunks so far. Return how many the server lacked and had room for."""
        try:
            saved.prompts[0].extend(step.tokens)
            # All keys are taken now: while this step waits, the next one extends the prompts.
            shares = [
                self._share_of(section, shards.keys_of(prompt), step)
                for section, prompt in zip(saved.sections, saved.prompts, strict=True)
            ]
            stored = 0
            for share, first in shares:
                stored += yield from self._save_share(saved, step, share, first)
            return stored
        except UsageError:
            # Later tokens would otherwise be keyed in the place of these.
            saved.is_cancelled = True
            raise
        finally:
            self._machine.out.append(Resolve(step.future.blocks_free, None))

    def _share_of(self, section: Section, keys: bytes, step: SaveStep) -> tuple[Share, int]:
        """Return what the engine has of a section, and the first chunk of that."""
        if section.reach.is_state:
            ends_a_chunk = step.state_at % self._chunk_tokens == 0
            chunks = step.state_at // self._chunk_tokens if ends_a_chunk else 0
            share = Share(section=section, keys=keys[: chunks * KEY_BYTES], first_token=0)
            return share, max(chunks - 1, 0)
        kept_from = 0
        if section.reach.window and step.kept_from:
            kept_from = max(step.kept_from[group] for group in section.groups)
        share = Share(section=section, keys=keys, first_token=kept_from)
        return share, section.first_whole_entry(kept_from)

    def _save_share(
        self, saved: SavedPrompt, step: SaveStep, share: Share, first: int
    ) -> Operation[int]:
        """Reserve again and again, since a prompt can be longer than the server's RAM."""
        stored = 0
        while first < share.end_chunk:
            was_raw = saved.stays_raw
            answered, count = yield from self._save_span(saved, step, share, first)
            first += answered
            stored += count
            if not count and saved.stays_raw == was_raw:
                break
        return stored

    def _save_span(
        self, saved: SavedPrompt, step: SaveStep, share: Share, first: int
    ) -> Operation[tuple[int, int]]:
        """Return for how many chunks from `first` on the server answered, and how many it took."""
        reservation = self._reservation(saved, share, first)
        reply = yield reservation
        chunks = [index for index, page in enumerate(reply.slots, first) if page != SKIP]
        pages = [page for page in reply.slots if page != SKIP]
        if not chunks:
            return len(reply.slots), 0
        # The server states the pages' sizes only if it has agreed to the smaller one.
        size = reservation.compressed_bytes if reply.sizes else reservation.slot_bytes
        # A save can wait for layers that are computed only after a load, so it leaves room for one.
        spare = self._routes.pages.total // 2
        checksums: list[bytes] = []
        batch: Batch | None = None
        try:
            route = yield from self._routes.to_server(reply.boot)
            for span, _ in self._routes.spans(route, [size] * len(chunks)):
                batch = yield from self._routes.borrow(
                    route, chunks[span], pages[span], size, spare=spare
                )
                fitting = yield from self._save_batch(saved, step, share, batch)
                checksums += fitting
                if len(fitting) < len(batch.chunks):
                    # The rest is reserved again, in larger pages.
                    saved.stays_raw = True
                    return chunks[len(checksums)] - first, len(checksums)
        finally:
            # While a copy may still land, the server must keep its pages in quarantine.
            if batch is None or not batch.is_still_copied:
                self._machine.finish(reply, checksums=checksums)
        # Once this ping is answered, all clients find the chunks.
        with contextlib.suppress(PDError):
            yield self._machine.new_request(wire.CachePing)
        return len(reply.slots), len(chunks)

    def _reservation(self, saved: SavedPrompt, share: Share, first_chunk: int) -> wire.CacheReserve:
        section = share.section
        keys, first = section.reach.in_use(share.keys, first_chunk)
        compresses = self._compresses and not saved.stays_raw
        return self._machine.new_request(
            wire.CacheReserve,
            shard=section.shard.id.hex(),
            slot_bytes=section.shard.page_bytes,
            keys=keys,
            first=first,
            process=self._process,
            described=shards.described([section.shard]),
            compressed_bytes=section.compressed_bytes if compresses else 0,
            is_ram_only=section.shard.is_ram_only,
        )

    def _save_batch(
        self, saved: SavedPrompt, step: SaveStep, share: Share, batch: Batch
    ) -> Operation[list[bytes]]:
        """Return each chunk's checksums as the server keeps them, up to the first chunk that did
        not fit its page."""
        try:
            runs = share.runs(batch, stored={})
            packed = yield from self._pack(saved, step, batch, runs)
            yield from self._routes.copy(batch, is_read=False)
        finally:
            self._routes.give_back(batch)
        entries = []
        # A Pack's result has a row for each run, and so a column for each chunk.
        checksums_by_chunk = zip(*packed.checksums, strict=True)
        lengths_by_chunk = zip(*packed.lengths, strict=True)
        for checksums, lengths in zip(checksums_by_chunk, lengths_by_chunk, strict=True):
            if self._overflows(runs, lengths):
                break
            entries.append(struct.pack(f"<{len(checksums)}Q", *checksums))
        return entries

    def _overflows(self, runs: list[Run], lengths: Sequence[int]) -> bool:
        """Whether any part of a compressed chunk did not shrink to fit its room."""
        return any(0 < run.codec_room <= length for run, length in zip(runs, lengths, strict=True))

    def _pack(
        self, saved: SavedPrompt, step: SaveStep, batch: Batch, runs: list[Run]
    ) -> Operation[Packed]:
        """Launch each layer group as soon as it is computed, and wait for them all."""
        machine = self._machine
        deadline = machine.now + machine.limits.lease_s
        launched: list[tuple[list[Run], Outcome]] = []

        def is_revoked() -> bool:
            return saved.is_cancelled or machine.is_closed

        def may_go_on(group: int) -> bool:
            return group < len(step.computed) or is_revoked()

        first = 0
        while first < self._layer_groups:
            yield Until(functools.partial(may_go_on, first), deadline)
            end = len(step.computed)
            if is_revoked() or end == first:
                break
            packed = Outcome()
            pack = Pack(
                tables=step.tables,
                runs=[run for run in runs if first <= run.piece.layer_group < end],
                after=[event for events in step.computed[first:end] for event in events],
                is_revoked=is_revoked,
                done=packed,
                mapped=batch.mapped,
            )
            machine.out.append(pack)
            launched.append((pack.runs, packed))
            first = end
        yield Until(lambda: all(outcome.has_ended() for _, outcome in launched))
        if first < self._layer_groups:
            if is_revoked():
                raise Cancelled("the save was called off")
            raise DeadlineExceeded("the layers of a save were never computed")
        return (yield from _joined(runs, launched))


def _joined(runs: list[Run], launched: list[tuple[list[Run], Outcome]]) -> Operation[Packed]:
    """Put the results of several packs into the order of `runs`."""
    checksums: dict[Slice, list[int]] = {}
    lengths: dict[Slice, list[int]] = {}
    for its_runs, outcome in launched:
        packed = yield from outcome.wait()
        pieces = [run.piece for run in its_runs]
        checksums.update(zip(pieces, packed.checksums, strict=True))
        lengths.update(zip(pieces, packed.lengths, strict=True))
    return Packed(
        checksums=[checksums[run.piece] for run in runs],
        lengths=[lengths[run.piece] for run in runs],
    )
