"""Saving, finding and loading, with a real server and real shared memory or NIXL."""

import contextlib
import os
import random
import socket
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from msgspec import structs

from pdtransfer import Cancelled, ChecksumError, ConfigError, KeyExtras, PagedKV, PDError, Ranks
from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.cache.format.messages import CacheReserve
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.core.arena import Arena
from pdtransfer.core.messages import VERSION
from pdtransfer.memory.stream import Stream
from pdtransfer.runtime import shared_memory
from tests.cache.conftest import heard
from tests.kit import CHUNK, CHUNK_BYTES, LAYERS, WAIT_S, Cache, ask, config, prompt, until

SECRET = {"pd_secret": "shared by the fleet"}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("where", ["same host", "another host"])
def test_another_engine_gets_back_the_whole_chunks(site, monkeypatch, where, device):
    if where == "another host":
        monkeypatch.setattr(shared_memory, "attach", lambda boot: None)
    site.serve(**SECRET)
    one = site.engine(Cache(device=device), pages=4, **SECRET)
    two = site.engine(
        Cache(dims="block head token dim", block=16, device=device), pages=2, **SECRET
    )
    tokens = prompt(1, 7 * CHUNK + 9)
    assert two.restore(tokens) == 0
    assert one.save(tokens[: 2 * CHUNK]) == 2
    assert one.save(tokens) == 5
    assert one.settled().ram.chunks == 7
    assert two.restore(tokens) == 7 * CHUNK
    assert two.restore(tokens[: 3 * CHUNK] + prompt(2, 50), start=CHUNK + 16) == 3 * CHUNK
    assert (one.client.mover.has_link) == (where == "another host")


def test_without_the_secret_there_is_no_way_in(site, monkeypatch):
    monkeypatch.setattr(shared_memory, "attach", lambda boot: None)
    server, tokens = site.serve(), prompt(1, CHUNK)
    with pytest.raises(PDError, match="its own user alone"):
        site.engine().save(tokens)
    server.close()
    site.serve(**SECRET)
    with pytest.raises(PDError, match="secret"):
        site.engine(pd_lease_sec=0.4).save(tokens)


def test_another_user_cannot_map_the_memory(site):
    if os.geteuid():
        pytest.skip("only root can become another user")
    boot = site.serve().boot
    assert shared_memory.attach(boot) is not None
    if not (child := os.fork()):
        os.setuid(65534)
        # With a bare socket, since it is the server that must refuse.
        with socket.socket(socket.AF_UNIX) as door:
            door.connect(f"\0pdtransfer-cache-{boot}")
            os._exit(len(socket.recv_fds(door, 1, 1)[1]))
    assert os.waitpid(child, 0)[1] == 0


def test_nothing_that_differs_gets_a_hit(site):
    site.serve()
    engine, tokens = site.engine(), prompt(1, CHUNK)
    ours = {"lora": "one", "salt": "s", "media": [(3, "ab" * 32)]}
    engine.save(tokens, extras=KeyExtras(**ours))
    engine.settled()
    assert engine.restore(tokens, extras=KeyExtras(**ours)) == CHUNK
    for change in ({"lora": "two"}, {"salt": "t"}, {"media": [(3, "ab" * 31 + "ac")]}):
        assert engine.lookup(tokens, extras=KeyExtras(**{**ours, **change})) == 0
    half = Cache()
    half.kv = PagedKV(list(half.memory.view(torch.float16)), half.kv.dims)
    others = [
        {"model": "other"},
        {"cache": half},
        {"ranks": Ranks(1, 2)},
        {"cache": Cache(opaque=True)},
    ]
    assert [site.engine(**x).lookup(tokens, extras=KeyExtras(**ours)) for x in others] == [0] * 4


def test_a_lookup_gives_what_every_rank_holds_and_mla_is_stored_once(site):
    site.serve()
    tokens = prompt(1, 3 * CHUNK)
    halves = [site.engine(Cache(head_ids=range(n, n + 2)), ranks=Ranks(n // 2, 2)) for n in (0, 2)]
    assert [halves[0].save(tokens), halves[1].save(tokens[: 2 * CHUNK])] == [3, 2]
    halves[0].settled()
    layouts = [rank.client.layout for rank in halves]
    with contextlib.closing(CacheIndex(config(), site.address, layouts)) as index:
        assert index.lookup(tokens).result(WAIT_S).tokens == 2 * CHUNK
    mla = [
        site.engine(Cache(head_ids=[0], dims="block token dim"), ranks=Ranks(n, 2)) for n in (0, 1)
    ]
    assert [rank.save(tokens) for rank in mla] == [3, 0]
    until(lambda: mla[1].restore(tokens) == 3 * CHUNK)


def test_a_tail_leaves_before_its_head(site):
    site.serve(ram=6)
    engine, old, new = site.engine(), prompt(1, 4 * CHUNK), prompt(2, 4 * CHUNK)
    engine.save(old[: 2 * CHUNK])
    engine.save(old)
    engine.save(new)
    engine.settled()
    assert (engine.restore(new), engine.restore(old)) == (4 * CHUNK, 2 * CHUNK)
    engine.settled()
    longer_than_the_cache = prompt(3, 9 * CHUNK)
    assert engine.save(longer_than_the_cache) == 6
    engine.settled()
    assert engine.restore(longer_than_the_cache) == 6 * CHUNK


def test_a_hit_stays_until_its_lease_ends(site):
    server = site.serve(ram=2)
    engine, old, new = site.engine(), prompt(1, 2 * CHUNK), prompt(2, 2 * CHUNK)
    engine.save(old)
    engine.settled()
    assert engine.index.lookup(old).result(WAIT_S).tokens == 2 * CHUNK
    assert engine.save(new) == 0
    with server.loop.machine_lock() as now:
        server.machine.tick(now + config().pd_lease_sec)
    assert engine.save(new) == 2


def test_models_of_different_sizes_share_the_ram(site):
    site.serve(ram=6)
    engines = [site.engine(Cache(dim=dim), model=str(dim)) for dim in (8, 6, 2)]
    for number in range(30):
        engine, tokens = engines[number * 7 // 3 % 3], prompt(number, 2 * CHUNK)
        assert engine.save(tokens) == 2
        assert engine.settled().ram.used_bytes <= 6 * CHUNK_BYTES
        assert engine.restore(tokens) == 2 * CHUNK
        engine.settled()


def test_chunks_in_the_arena_never_overlap():
    rng, arena, placed = random.Random(0), Arena(100), {}
    for owner in range(3000):
        size = rng.choice((3, 7, 20))
        if (slot := arena.take(size, owner)) is None:
            for victim in arena.in_the_way(size, rng.randrange(100)):
                arena.give(*placed.pop(victim))
            slot = arena.take(size, owner)
        placed[owner] = size, slot
        arena.drop_unused_sizes()
        used = [byte for n, at in placed.values() for byte in range(at * n, (at + 1) * n)]
        assert len(used) == len(set(used)) == arena.used_bytes and max(used) < 100


@pytest.mark.parametrize("device", DEVICES)
def test_layers_are_saved_and_loaded_group_by_group(site, device):
    site.serve()
    engine, tokens = site.engine(Cache(device=device)), prompt(1, 2 * CHUNK)
    ids = engine.cache.fill(tokens)
    engine.cache.memory[2:].zero_()
    transfer = engine.client.open()
    saving = transfer.extend(tokens, ids, layers_done=2)
    until(lambda: engine.index.stats().result(WAIT_S).filling_chunks == 2)
    assert engine.lookup(tokens) == 0
    engine.cache.fill(tokens, ids)
    assert transfer.extend([], ids, layers_done=LAYERS) is saving and saving.result(WAIT_S) == 2
    ids = engine.cache.take(tokens)
    loading = engine.client.load(tokens, ids, by_layer=True)
    assert [group.result(WAIT_S) for group in loading.layer_groups] == [None] * 4
    assert engine.cache.holds(tokens, ids)


def test_a_handle_saves_each_chunk_in_the_step_that_fills_it(site):
    site.serve()
    engine, tokens = site.engine(), prompt(1, 3 * CHUNK + 1)
    transfer, ids = engine.client.open(), engine.cache.fill(tokens)
    steps = tokens[:5], tokens[5 : 2 * CHUNK], tokens[2 * CHUNK :]
    assert [transfer.extend(new, ids).result(WAIT_S) for new in steps] == [0, 2, 1]
    assert engine.restore(tokens) == 3 * CHUNK


def test_a_handle_that_was_given_bad_tokens_saves_nothing_more(site):
    site.serve()
    engine, tokens = site.engine(), prompt(1, 2 * CHUNK)
    transfer, ids = engine.client.open(), engine.cache.fill(tokens)
    assert "32-bit" in str(transfer.extend(["a"] * CHUNK, ids).exception(WAIT_S))
    assert transfer.extend(tokens[CHUNK:], ids).exception(WAIT_S)
    assert engine.settled().ram.chunks == 0


def test_a_cancelled_save_stores_nothing(site):
    site.serve()
    engine, tokens = site.engine(), prompt(1, CHUNK)
    transfer = engine.client.open()
    saving = transfer.extend(tokens, engine.cache.fill(tokens), layers_done=1)
    transfer.cancel()
    assert isinstance(saving.exception(WAIT_S), Cancelled)
    assert engine.settled().ram.used_bytes == 0


def test_a_silent_clients_pages_are_kept_apart_and_its_keys_are_not_blocked(site):
    server, tokens = site.serve(ram=2), prompt(1, CHUNK)
    slow, other = site.engine(), site.engine()
    saving, compute = slow.begin_save(tokens)
    until(lambda: server.stats().filling_chunks)
    with server.loop.machine_lock() as now:
        server.machine.tick(now + config().pd_lease_sec)
    assert other.save(prompt(1, 2 * CHUNK)) == 1
    compute()
    saving.result(WAIT_S)
    assert other.settled().ram.used_bytes == CHUNK_BYTES
    assert other.restore(tokens) == CHUNK


def test_damaged_ram_fails_the_load_and_is_then_a_miss(site):
    server = site.serve(ram=3)
    engine, tokens = site.engine(), prompt(1, 3 * CHUNK)
    engine.save(tokens)
    engine.settled()
    server.memory[2 * CHUNK_BYTES - 1] ^= 1
    with pytest.raises(ChecksumError):
        engine.restore(tokens)
    assert engine.settled().ram.errors == 1
    assert engine.restore(tokens) == CHUNK


def test_nonsense_is_refused_and_the_server_goes_on(site):
    site.serve()
    names = {"version": VERSION, "client": "c", "number": 1}
    reserve = {"type": "CacheReserve", **names, "shard": "0" * 32, "keys": b"x", "slot_bytes": 4096}
    for bad in (
        b"\xc1",
        {"type": "Hello"},
        {**reserve, "shard": "../x"},
        {**reserve, "slot_bytes": 5},
    ):
        assert ask(site.port, bad)["error"]["code"] == "protocol"
    assert ask(site.port, {**reserve, "slot_bytes": 1 << 30})["error"]["code"] == "too_large"
    assert "error" not in ask(
        site.port, {"type": "CacheLookup", **names, "shards": [], "keys": b"x"}
    )
    assert site.engine().save(prompt(1, CHUNK)) == 1


def test_what_cannot_work_is_refused_at_the_start(site):
    with pytest.raises(ConfigError, match="max_local_cpu_size"):
        CacheServer.embedded(config(local_cpu=True, max_local_cpu_size=1 << 20))
    with pytest.raises(ConfigError, match="max_local_disk_size"):
        CacheServer.embedded(config(local_disk=str(site.folder)))


def test_what_was_saved_is_found_at_once(site):
    site.serve()
    engine = site.engine()
    for seed in range(100):
        engine.save(prompt(seed, CHUNK))
        assert engine.lookup(prompt(seed, CHUNK), start=np.int64(0)) == CHUNK


def test_a_client_that_closes_gives_its_pages_back(site):
    server, tokens = site.serve(), prompt(1, CHUNK)
    engine = site.engine()
    engine.begin_save(tokens)
    until(lambda: server.stats().filling_chunks)
    engine.client.close()
    until(lambda: server.stats().ram.used_bytes == 0)


def test_a_client_that_knows_no_boot_id_yet_can_give_its_pages_back(site):
    server, index = site.serve(), site.engine().index

    def reserve():
        request = index.machine.new_request(
            CacheReserve, shard="ab" * 16, slot_bytes=CHUNK_BYTES, keys=bytes(16)
        )
        return (yield request)

    reply = index.run(reserve()).result(WAIT_S)
    for boot, chunks in [("an earlier server's", 1), ("", 0)]:
        index.loop.call(lambda now, x=boot: index.machine.finish(structs.replace(reply, boot=x)))
        heard(index)
        assert server.stats().filling_chunks == chunks


def test_saves_that_wait_for_layers_leave_a_remote_load_room(site, monkeypatch):
    monkeypatch.setattr(shared_memory, "attach", lambda boot: None)
    server, engine = site.serve(**SECRET), site.engine(pages=4, **SECRET)
    known, *others = (prompt(seed, 2 * CHUNK) for seed in range(3))
    engine.save(known)
    saves = [engine.begin_save(tokens) for tokens in others]
    until(lambda: server.stats().filling_chunks == 4)
    assert engine.restore(known) == 2 * CHUNK
    assert [compute().result(WAIT_S) for _, compute in saves] == [2, 2]


def test_a_layer_group_ends_before_the_next_is_read(site, monkeypatch):
    site.serve()
    engine, tokens = site.engine(), prompt(1, 2 * CHUNK)
    engine.save(tokens)
    unpack, started, ended = Stream.unpack, Future(), []

    def watched(*arguments):
        ended.append(sum(group.done() for group in started.result(WAIT_S).layer_groups))
        return unpack(*arguments)

    monkeypatch.setattr(Stream, "unpack", watched)
    started.set_result(engine.client.load(tokens, engine.cache.take(tokens), by_layer=True))
    started.result().result(WAIT_S)
    assert ended == [0, 1, 2, 3]
