"""Real servers of unequal TP, each beside a cache server of its own, over one Mooncake Store."""

import contextlib

import pytest

from tests.kit import until
from tests.mooncake.store import needs_root, running
from tests.vllm.flows import streamed
from tests.vllm.servers import CHUNK, Server, assert_same, cache_server, token_ids

pytestmark = [pytest.mark.timeout(600), pytest.mark.servers, pytest.mark.long, needs_root]

FLAGS = "--no-enable-prefix-caching", "--disable-hybrid-kv-cache-manager"
CHUNKS = 8
LENGTH = CHUNKS * CHUNK + 9


def tokens(seed):
    return token_ids(seed, LENGTH)


def test_a_prompt_that_was_computed_on_one_host_hits_on_another(tiny_model, tmp_path):
    def host(name, *flags, **options):
        remote = "--remote", store.address
        cache = stack.enter_context(
            cache_server(tmp_path / name, tmp_path / f"{name}.cache", *remote)
        )
        options["pd_cache_address"] = cache.address
        engine = stack.enter_context(
            Server(tiny_model, tmp_path / f"{name}.log", *flags, **options)
        )
        engine.cache = cache
        return engine

    def settle():
        for engine in engines:
            until(engine.is_clean)
            for state in ("filling", "unsent"):
                until(lambda x=engine, y=state: not x.cache.metric(f"pdtransfer_cache_{y}_chunks"))

    @contextlib.contextmanager
    def loading(engine, chunks):
        """It loads just so many chunks, and some come from the store."""

        def counters():
            hits = engine.cache.metric("pdtransfer_cache_hit_chunks_total", tier="remote")
            return engine.metric("pdtransfer_cache_loaded_tokens_total"), hits

        settle()
        loaded, hits = counters()
        yield
        until(lambda: counters()[0] == loaded + chunks * CHUNK, "the load")
        assert counters()[1] > hits and not engine.metric("pdtransfer_cache_failed_loads_total")

    with running(128 << 20) as store, contextlib.ExitStack() as stack:
        one, two = host("one", *FLAGS), host("two", *FLAGS, "-tp", 2, ranks=2)
        alone = host("alone", *FLAGS, pd_role="cache")
        engines = [engine.ready() for engine in (one, two, alone)]
        for engine in engines:  # so that each host hears of the others' shards
            engine.alone(tokens(0))
        assert alone.metric("pdtransfer_pages") == 0 < one.metric("pdtransfer_pages")

        for seed, (saver, loader) in enumerate([(one, alone), (two, one), (alone, two)], 1):
            expected = saver.complete(tokens(seed))
            with loading(loader, CHUNKS):
                assert_same(loader.complete(tokens(seed)), expected)

        # Only the decoder has computed the last chunk of the next turn.
        long = {"max_tokens": 70, "ignore_eos": True, "return_token_ids": True}
        with one.loading(LENGTH):
            first = streamed(two, one, tokens(4), **long)
        turn = [*tokens(4), *first["choices"][0]["token_ids"], 7]
        with loading(two, CHUNKS + 1), one.loading(len(turn)):
            answer = streamed(two, one, turn)
        assert_same(answer, one.alone(turn))
