"""The cache on real servers. Their prefix caches are off, so only ours can spare a prefill."""

import contextlib

import pytest
import requests

from pdtransfer import PDConfig
from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.runtime import shared_memory
from tests.kit import until
from tests.vllm.flows import held, streamed
from tests.vllm.servers import (
    CHUNK,
    REQUEST_S,
    Server,
    assert_same,
    cache_server,
    reconnected,
    token_ids,
)

pytestmark = [pytest.mark.timeout(600), pytest.mark.servers, pytest.mark.long]

FLAGS = "--no-enable-prefix-caching", "--disable-hybrid-kv-cache-manager"
BUSY = "filling", "unwritten", "pinned"
FAILED = "pdtransfer_cache_failed_loads_total"
CHUNKS = 14
WHOLE, LENGTH = CHUNKS * CHUNK, CHUNKS * CHUNK + 9


def tokens(seed, length=LENGTH):
    return token_ids(seed, length)


def ruin_ram(cache):
    """Every number in it becomes a NaN."""
    with contextlib.closing(CacheIndex(PDConfig(), cache.address)) as index:
        boot = until(lambda: index.machine.boot)
    with shared_memory.attach(boot) as memory:
        memory[:] = b"\xff" * len(memory)


@contextlib.contextmanager
def hitting(engine, cache, tier, chunks=CHUNKS):
    """Check that the engine loads just so many chunks from that tier, and computes none of them."""
    until(lambda: not any(cache.metric(f"pdtransfer_cache_{x}_chunks") for x in BUSY))

    def counters():
        return (
            cache.metric("pdtransfer_cache_hit_chunks_total", tier=tier) * CHUNK,
            engine.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer"),
        )

    expected = tuple(count + chunks * CHUNK for count in counters())
    failed = engine.metric(FAILED)
    yield
    until(lambda: counters()[1] >= expected[1], "the engine's count of the hit")
    assert counters() == expected
    until(engine.is_clean)
    assert engine.metric(FAILED) == failed


def test_engines_share_a_cache_that_outlives_them_and_its_server(tiny_model, tmp_path):
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(cache_server(tmp_path / "store", tmp_path / "cache.log"))
        one, two = (
            stack.enter_context(
                Server(tiny_model, tmp_path / log, *FLAGS, pd_cache_address=cache.address, **more)
            )
            for log, more in [("1.log", {}), ("2.log", {"use_layerwise": True})]
        )
        for process in (cache, one, two):
            process.ready()
        plain, shared, sent = tokens(1), tokens(2), tokens(3)
        cold = {"plain": one.complete(plain), "shared": one.complete(shared)}
        cold["sent"] = two.alone(sent)
        with two.loading(LENGTH):
            first = streamed(one, two, sent, max_tokens=70, ignore_eos=True, return_token_ids=True)
        until(lambda: one.is_clean() and two.is_clean())
        assert one.computed() >= 3 * LENGTH

        # Only the decoder has computed the last chunk of the next turn.
        turn = [*sent, *first["choices"][0]["token_ids"], 7]
        with hitting(one, cache, "ram", CHUNKS + 1):
            answer = held(one, two, turn)
        assert_same(answer, two.alone(turn))

        def all_come_from(tier):
            with hitting(one, cache, tier):
                assert_same(one.complete(plain), cold["plain"])
            with hitting(two, cache, tier):
                assert_same(two.complete(shared), cold["shared"])
            with hitting(one, cache, tier), two.loading(LENGTH):
                assert_same(streamed(one, two, sent), cold["sent"])

        one.kill()
        one.start()
        one.ready()
        all_come_from("ram")
        until(lambda: one.metric("pdtransfer_cache_loaded_tokens_total") == 2 * WHOLE)
        assert one.computed() == 2 * (LENGTH - WHOLE)

        expected = two.alone(turn[1:])
        until(lambda: not cache.metric("pdtransfer_cache_unwritten_chunks"))
        cache.kill()
        # A prompt of its own, since the next server may get this lookup and read it into RAM.
        assert_same(one.complete(turn[1:]), expected)
        until(lambda: not one.metric("pdtransfer_cache_up"))
        cache.start()
        cache.ready()
        for engine in (one, two):
            reconnected(engine)
        all_come_from("disk")
        until(lambda: one.metric("pdtransfer_cache_hit_chunks_total", tier="disk") >= 3 * CHUNKS)

        ruin_ram(cache)
        for engine, ids, name in [(one, plain, "plain"), (two, shared, "shared")]:
            failed = engine.metric(FAILED)
            assert_same(engine.complete(ids), cold[name])
            until(lambda x=engine, n=failed: x.metric(FAILED) == n + 1, "a failed load")
        assert "Recovered from KV load failure" in two.log.read_text()  # so it was layer-wise
        until(lambda: one.is_clean() and two.is_clean())

        url = f"{one.url}/reset_prefix_cache?reset_external=true"
        assert requests.post(url, timeout=REQUEST_S).ok
        assert cache.metric("pdtransfer_cache_chunks") == 0


def test_an_embedded_cache_inside_multiconnector_beside_nixl(tiny_model, tmp_path):
    options = {"local_cpu": True, "max_local_cpu_size": "64MiB"}
    with (
        Server(tiny_model, tmp_path / "p.log", *FLAGS, nixl_at=0, **options) as prefiller,
        Server(tiny_model, tmp_path / "d.log", *FLAGS, nixl_at=1, **options) as decoder,
    ):
        prefiller.ready(), decoder.ready()
        ids = tokens(4)
        expected = prefiller.alone(ids)
        for _ in range(2):
            assert_same(held(prefiller, decoder, ids), expected)
            until(lambda: prefiller.metric("pdtransfer_cache_chunks", tier="ram") == 2 * CHUNKS)
        until(lambda: prefiller.metric("pdtransfer_cache_loaded_tokens_total") == WHOLE)
        until(lambda: decoder.metric("vllm:nixl_xfer_time_seconds_count") == 2)
        assert decoder.metric("pdtransfer_cache_loaded_tokens_total") == 0
        assert_same(decoder.complete(ids), expected)
        until(lambda: decoder.metric("pdtransfer_cache_loaded_tokens_total") == WHOLE)
        until(lambda: prefiller.is_clean() and decoder.is_clean())
