"""From one engine's paged blocks to another's, as under vLLM."""

from types import SimpleNamespace

import numpy as np
import pytest

from pdtransfer import ConfigError
from tests.kit import CHUNK, DIM, HEADS, LAYERS, is_clean, prompt, until
from tests.lmcache.workers import PLUGIN

BLOCK = 8
BLOCKS = 80
# vLLM's layouts order the layer, block, head, token and content in memory like this.
LAYOUTS = {"LBHNC": (0, 1, 2, 3, 4), "LBNHC": (0, 1, 3, 2, 4), "BLNHC": (1, 0, 3, 2, 4)}


def memory(seed, layout="LBNHC", layers=LAYERS, heads=HEADS, content=2 * DIM):
    shape, order = (layers, BLOCKS, heads, BLOCK, content), LAYOUTS[layout]
    values = np.random.default_rng(seed).integers(1 << 15, size=[shape[x] for x in order])
    return SimpleNamespace(values=values.astype(np.int16), axes=np.argsort(order).tolist())


def slots(seed, count):
    blocks = np.random.default_rng(seed).permutation(BLOCKS)
    return (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()[:count]


def check_copy(cluster, sender, receiver, length, cached=0):
    """The receiver's slots get the sender's bytes, and no other byte changes."""
    tokens, sources, targets = prompt(length, length), slots(1, length), slots(2, length)
    expected = receiver.blocks()
    source, target = (np.divmod(each[cached:], BLOCK) for each in (sources, targets))
    expected[:, target[0], :, target[1]] = sender.blocks()[:, source[0], :, source[1]]
    sender.with_slots("store", sources, "r", tokens, receiver.address)
    assert cluster.notified() == "r"
    start = cached // CHUNK * CHUNK
    loaded = receiver.with_slots("retrieve", targets, tokens, start, vllm_cached_tokens=cached)
    assert loaded == length - start
    assert np.array_equal(receiver.blocks(), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_of_the_kv_gets_to_its_tokens(cluster, layout):
    # The longest prompt does not fit in the sender's pool, so some chunks lie outside it.
    sender, receiver = cluster.sender(4), cluster.receiver()
    sender.use_blocks(memory(1))
    receiver.use_blocks(memory(2, layout))
    for length in (1, CHUNK, 2 * CHUNK + 3, 6 * CHUNK + BLOCK + 1):
        check_copy(cluster, sender, receiver, length)
    until(lambda: is_clean(sender, receiver))


def test_blocks_of_vllms_prefix_cache_are_left_alone(cluster):
    sender, receiver = cluster.sender(), cluster.receiver()
    sender.use_blocks(memory(1))
    receiver.use_blocks(memory(2))
    check_copy(cluster, sender, receiver, 3 * CHUNK + 1, cached=CHUNK + BLOCK)


def test_chunks_in_lmcaches_own_memory(cluster):
    options = {"engine": {"register": False}, "local_cpu": True, **PLUGIN}
    sender, receiver = cluster.sender(**options), cluster.receiver(**options)
    sender.use_blocks(memory(1))
    receiver.use_blocks(memory(2))
    check_copy(cluster, sender, receiver, 2 * CHUNK + 3)


def test_latent_attention(cluster):
    options = {"engine": {"mla": True}}
    sender, receiver = cluster.sender(**options), cluster.receiver(**options)
    sender.use_blocks(memory(1, heads=1, content=72))
    receiver.use_blocks(memory(2, heads=1, content=72))
    check_copy(cluster, sender, receiver, 2 * CHUNK + 3)


def test_kv_of_another_size_than_lmcache_expects_is_refused(cluster):
    sender = cluster.sender()
    for other in (memory(1, layers=LAYERS + 1), memory(1, content=DIM)):
        with pytest.raises(ConfigError, match=r"where LMCache expects.*use PDTransferConnector"):
            sender.use_blocks(other)
