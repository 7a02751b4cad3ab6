"""An index that follows an engine's KV events agrees with the cache."""

import msgspec
import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVEventBatch

from pdtransfer.engine.scheduler import whereabouts
from tests.kit import prompt, until
from tests.vllm.files import adapter
from tests.vllm.rig import CHUNK, TOKENS, alike, computed, full, hybrid, settle

CHUNKS = len(TOKENS) // CHUNK


class Index:
    """It reads the events as a router does, and refuses a block whose parent it does not know."""

    def __init__(self, engine):
        self.engine, self.blocks, self.ever = engine, {}, {}
        engine.scheduler.kv_event_publisher.publish = self._hear

    def _hear(self, batch):
        for event in msgspec.msgpack.decode(
            msgspec.msgpack.encode(batch), type=KVEventBatch
        ).events:
            if isinstance(event, AllBlocksCleared):
                self.blocks.clear()
            elif isinstance(event, BlockRemoved):
                for block in event.block_hashes if event.medium != "GPU" else ():
                    del self.blocks[event.medium, block]
            elif event.kv_cache_spec_kind == "full_attention":
                self._store(event)

    def _store(self, event):
        size, parent = event.block_size, event.parent_block_hash
        for number, block in enumerate(event.block_hashes):
            extra_keys = event.extra_keys[number] if event.extra_keys else None
            tokens = event.token_ids[number * size : (number + 1) * size]
            facts = parent, tokens, extra_keys, event.lora_name, event.group_idx
            if event.medium == "GPU":
                self.ever[block] = facts
            else:
                assert facts == self.ever[block] and event.locality == "LOCAL"
                assert parent is None or any(parent == known for _, known in self.blocks)
                assert (event.medium, block) not in self.blocks
                self.blocks[event.medium, block] = size
            parent = block

    def chunks(self):
        """Return how many it has in RAM and on SSD. A request lets the engine take steps."""
        computed(self.engine, [1, 2])
        settle(self.engine)
        sizes = self.blocks.items()
        return [sum(n for (at, _), n in sizes if at == x) // CHUNK for x in ("CPU", "STORAGE")]


@pytest.fixture
def follow(engine, site, monkeypatch):
    monkeypatch.setattr(whereabouts, "ASK_EVERY_S", 0)
    monkeypatch.setattr(whereabouts, "_ASKED_AT_ONCE", 5)

    def publish(vllm):
        vllm.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")

    def make(*specs, **options):
        usual = {"settings": site.settings(), "enable_prefix_caching": True, "configure": publish}
        return Index(engine(*specs, **usual | options))

    return make


def in_cache(site):
    stats = site.server.stats()
    return [stats.ram.chunks, stats.disk.chunks]


def test_it_agrees_after_evictions_a_reset_a_restart_and_a_clear(follow, site):
    index = follow()
    computed(index.engine)
    assert index.chunks() == in_cache(site) == [CHUNKS, CHUNKS]
    for seed in range(1, 25):
        computed(index.engine, prompt(seed, 200))
    assert index.chunks() == in_cache(site) and site.server.stats().ram.evicted_chunks
    assert index.engine.scheduler.reset_prefix_cache()
    assert index.chunks() == in_cache(site) and index.blocks

    site.holds(25 * CHUNKS)
    site.restart()
    until(lambda: index.chunks() == in_cache(site) == [0, 25 * CHUNKS])
    # A load fails if the rank has not yet heard of the restart.
    until(lambda: index.engine.scheduler.reset_prefix_cache() and computed(index.engine) < CHUNK)
    assert index.chunks() == in_cache(site) == [CHUNKS, 25 * CHUNKS]
    assert index.engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert index.chunks() == in_cache(site) == [0, 0]


def test_each_engine_of_a_server_hears_what_the_others_evict(follow, site):
    quiet, busy = follow(), follow()
    computed(quiet.engine)
    assert quiet.chunks() == [CHUNKS, CHUNKS]
    for seed in range(1, 25):
        computed(busy.engine, prompt(seed, 200))
    assert quiet.chunks() == [0, CHUNKS]
    computed(busy.engine)
    assert quiet.chunks() == [CHUNKS, CHUNKS]


@pytest.mark.parametrize("kind", ["salt", "adapter", "windows", "two ranks"])
def test_the_blocks_are_described_as_vllm_describes_them(follow, kind, tmp_path):
    specs = {"windows": [hybrid(2)], "two ranks": [alike(full(heads=1))]}.get(kind, [])
    index = follow(*specs, tp=2 if kind == "two ranks" else 1)
    fields = {"salt": {"cache_salt": "a"}, "adapter": adapter(tmp_path, 1.0)}.get(kind, {})
    computed(index.engine, **fields)
    assert index.chunks() == [CHUNKS, CHUNKS]


def test_the_chunks_that_are_followed_are_bounded(follow, monkeypatch):
    monkeypatch.setattr(whereabouts, "MOST_CHUNKS", CHUNKS + 2)
    index = follow()
    for seed in range(3):
        computed(index.engine, prompt(seed, 200))
    assert index.chunks() == [CHUNKS + 2] * 2
