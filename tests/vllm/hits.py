"""The check of a real server's hits in the cache."""

from tests.kit import until
from tests.vllm.servers import assert_same, fresh_id, reconnected, token_ids


def check_hits(engine, cache, chunk):
    """A prompt and its next turn hit from RAM, and from the SSD after the server is killed."""
    ids = token_ids(fresh_id(), 3 * chunk + 9)
    first = engine.complete(ids, return_token_ids=True)
    turn = [*ids, *first["choices"][0]["token_ids"], *token_ids(fresh_id(), 20)]
    expected = engine.alone(turn)

    def hits(tier, prompt, answer):
        until(engine.is_clean)
        until(engine.reset)  # vLLM's own prefix cache must have nothing.
        hits_before = cache.metric("pdtransfer_cache_hit_chunks_total", tier=tier)
        computed = engine.computed()
        assert_same(engine.complete(prompt), answer)
        until(lambda: engine.computed() == computed + len(prompt) - 3 * chunk)
        assert cache.metric("pdtransfer_cache_hit_chunks_total", tier=tier) > hits_before + 3

    hits("ram", ids, first)
    hits("ram", turn, expected)
    until(lambda: not cache.metric("pdtransfer_cache_unwritten_chunks"))
    cache.kill()
    cache.start()
    cache.ready()
    reconnected(engine, chunk)
    hits("disk", turn, expected)
    assert not engine.metric("pdtransfer_cache_failed_loads_total")
