"""Sliding windows and recurrent states in the cache."""

import contextlib
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest

from pdtransfer import ChecksumError, Ranks
from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.cache.format.sections import sections_of
from tests.cache.conftest import heard
from tests.kit import BLOCK, CHUNK, WAIT_S, Cache, Hybrid, State, config, prompt

TOKENS = prompt(1, 6 * CHUNK + 3)
RAM = 200  # in the pages of a plain model


class Windowed(Hybrid):
    def __init__(self, *windows, **shape):
        self.windows = windows
        self.caches = [Cache(layer_ids=[n], window=x, **shape) for n, x in enumerate(windows)]
        self.kv = [each.kv for each in self.caches]

    def holds(self, tokens, ids, start=0):
        firsts = [max(start, len(tokens) - x if x else 0) for x in self.windows]
        return all(
            cache.holds(tokens, table, first) and cache.untouched(table[: first // BLOCK])
            for cache, table, first in zip(self.caches, ids, firsts, strict=True)
        )


class Small(Hybrid):
    """Full attention, a window and a state."""

    def __init__(self):
        self._windowed, state = Windowed(None, 7, dim=2), State("ssm", 3, 4, layer_ids=[2])
        self.caches = [*self._windowed.caches, state]
        self.kv = [each.kv for each in self.caches]

    def holds(self, tokens, ids, start=0):
        return self._windowed.holds(tokens, ids[:2]) and self.caches[2].holds(tokens, ids[2])


def save(engine, tokens, **options):
    sent = engine.client.open().extend(tokens, engine.cache.fill(tokens), **options)
    return sent.result(WAIT_S)


def save_state(engine, chunks):
    return save(engine, TOKENS[: chunks * CHUNK], state_at=chunks * CHUNK)


@pytest.fixture(params=["shared memory", "NIXL"])
def route(request):
    unmapped = mock.patch("pdtransfer.runtime.shared_memory.attach", return_value=None)
    with unmapped if request.param == "NIXL" else contextlib.nullcontext():
        yield {"pd_secret": "x" * 32}


def test_a_hit_ends_at_the_last_state_that_attention_reaches(site, route):
    site.serve(RAM, **route)
    engine = site.engine(Hybrid(), pages=64, **route)
    assert save(engine, TOKENS) == 6 and engine.restore(TOKENS) == 0
    assert [save_state(engine, 2), save_state(engine, 5)] == [1, 1]
    assert [engine.restore(TOKENS[:n]) // CHUNK for n in (63, 64, 159, 160, 195)] == [0, 2, 2, 5, 5]
    assert engine.restore(TOKENS, start=3 * CHUNK + 1) == 5 * CHUNK
    assert engine.restore([*TOKENS[: 4 * CHUNK], *prompt(2, 90)]) == 2 * CHUNK
    assert not engine.settled().pinned_chunks


def test_a_state_without_its_attention_is_no_hit(site):
    server = site.serve(RAM)
    engine = site.engine(Hybrid(), pages=64)
    save_state(engine, 2), save_state(engine, 5)
    tiers = server.machine.tiers
    fourth = sections_of(engine.client.layout)[0].space.prompt(TOKENS).packed_keys()[48:64]
    server.loop.call(
        lambda now: [tiers.drop(x) for x in list(tiers.ram.chunks) if x[16:] == fourth]
    )
    heard(engine.index)
    assert engine.restore(TOKENS) == 2 * CHUNK


@pytest.mark.parametrize("windows", [(None, 7), (None, 40, 16), (70,), (CHUNK, None)])
def test_a_hit_is_the_longest_prefix_whose_windows_were_kept(site, route, windows):
    site.serve(RAM, **route)
    engine, rng = site.engine(Windowed(*windows), **route), random.Random(0)
    for seed in range(8):
        tokens, end = prompt(seed, 6 * CHUNK), rng.randint(1, 6) * CHUNK
        kept_from = [rng.randrange(len(tokens)) // BLOCK * BLOCK * (seed % 4 > 0) for _ in windows]
        save(engine, tokens, kept_from=kept_from)

        def is_kept(end, kept_from=kept_from):
            firsts = [(max(end - x, 0), x, y) for x, y in zip(windows, kept_from, strict=True) if x]
            return all(
                y <= (first // CHUNK * CHUNK if x > CHUNK else first) for first, x, y in firsts
            )

        assert engine.restore(tokens[:end]) == max(
            filter(is_kept, range(CHUNK, end + 1, CHUNK)), default=0
        )


def test_a_short_window_takes_only_its_own_room(site):
    site.serve(RAM)
    full, window = sections_of(site.engine(Windowed(None, 7)).client.layout)
    assert full.slices[0].nbytes == window.slices[0].nbytes * CHUNK // BLOCK


def test_windows_and_states_come_back_from_the_drive_for_another_split(site):
    def ranks(tp, stages):
        engines = [
            site.engine(Hybrid((n, tp), x), ranks=Ranks(n, tp, stage, len(stages)), pages=64)
            for stage, x in enumerate(stages)
            for n in range(tp)
        ]
        index = CacheIndex(config(), site.address, [each.client.layout for each in engines])
        for each in engines:
            each.index = site.stack.enter_context(contextlib.closing(index))
        return engines

    server = site.serve(RAM, disk=RAM)
    windowed = site.engine(Windowed(None, 40), model="windowed")
    save(windowed, TOKENS)
    for rank in ranks(2, [range(4)]):
        save_state(rank, 4)
    windowed.settled()
    server.close()
    site.serve(RAM, disk=RAM)
    assert site.engine(Windowed(None, 40), model="windowed").restore(TOKENS) == 6 * CHUNK
    assert [rank.restore(TOKENS) for rank in ranks(1, [range(2), [2], [3]])] == [4 * CHUNK] * 3


@pytest.mark.parametrize("make", [Hybrid, lambda: Windowed(None, 7)], ids=["state", "window"])
def test_a_damaged_entry_fails_its_load_and_is_dropped(site, make):
    server = site.serve(RAM)
    engine = site.engine(make(), pages=64)
    save_state(engine, 2), save_state(engine, 3)
    section = sections_of(engine.client.layout)[1]
    name = section.shard.id + section.space.prompt(TOKENS).packed_keys()[32:48]
    chunk = server.machine.tiers.ram.chunks[name]
    server.memory[chunk.page * chunk.page_bytes] ^= 1
    with pytest.raises(ChecksumError, match=r"chunks \[2\]"):
        engine.restore(TOKENS)
    heard(engine.client)
    assert engine.restore(TOKENS) == 2 * CHUNK


def test_a_step_saves_nothing_of_the_next_one_that_overtakes_it(site):
    site.serve(RAM)
    engine, half = site.engine(Windowed(None, 7)), 3 * CHUNK
    transfer, ids = engine.client.open(), engine.cache.take(TOKENS)
    for cache, table in zip(engine.cache.caches, ids, strict=True):
        cache.fill(TOKENS[:half], table)
    with engine.client.loop.machine_lock():  # so that both begin before the server answers
        first = transfer.extend(TOKENS[:half], ids)
        transfer.extend(TOKENS[half:], ids, layers_done=0)
    assert first.result(WAIT_S) == 2 * 3
    for cache, table in zip(engine.cache.caches, ids, strict=True):
        cache.fill(TOKENS, table)
    transfer.extend([], ids).result(WAIT_S)
    assert engine.restore(TOKENS) == 6 * CHUNK


def test_stored_windows_and_states_open(site):
    """Never rewrite this fixture: it stands for what users have stored."""
    shutil.copytree(Path(__file__).parent / "store_v1_sections", site.folder)
    site.serve(RAM, disk=RAM)
    assert site.engine(Small(), model="fixture/v1").restore(list(range(1000, 1070))) == 2 * CHUNK
