import contextlib
import itertools
from concurrent.futures import wait

import pytest

from pdtransfer import Ranks
from pdtransfer.cache.client.client import CacheClient
from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.cache.format.messages import CachePing
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.cache.tiers.disk import FOLDER_OVERHEAD_BYTES
from pdtransfer.cache.tiers.drives import DISK_OVERHEAD_BYTES
from pdtransfer.runtime.engine_kv import EngineKV
from tests.kit import (
    CHUNK_BYTES,
    HEADS,
    HOST,
    LAYERS,
    MODEL,
    WAIT_S,
    Cache,
    config,
    free_port,
    until,
)


def disk_bytes(chunks):
    return FOLDER_OVERHEAD_BYTES + chunks * (CHUNK_BYTES + DISK_OVERHEAD_BYTES)


def save_all(engine, prompts):
    """Save each prompt, and wait until every tier has it."""
    for tokens in prompts:
        engine.save(tokens)
        engine.settled()


def heard(*connections):
    """Wait until the server has read what these have sent, such as the end of a load. Until then
    its pins hold, and a lookup in a small RAM finds no room."""

    def ping(machine):
        yield machine.new_request(CachePing)

    wait([each.run(ping(each.machine)) for each in connections], WAIT_S)


class Engine:
    """One rank, and a scheduler for it alone."""

    def __init__(self, stack, settings, address, cache, model, ranks):
        self.cache = cache
        kv = EngineKV(settings, cache.kv, model, ranks, None)
        self.client = stack.enter_context(contextlib.closing(CacheClient(settings, address, kv)))
        self.index = stack.enter_context(
            contextlib.closing(CacheIndex(settings, address, [kv.layout]))
        )

    def save(self, tokens, **options):
        return self.client.open(**options).extend(tokens, self.cache.fill(tokens)).result(WAIT_S)

    def begin_save(self, tokens):
        """Returns its Future, and a way to say that its layers are computed."""
        transfer, ids = self.client.open(), self.cache.fill(tokens)
        return transfer.extend(tokens, ids, layers_done=0), lambda: transfer.extend([], ids)

    def lookup(self, tokens, **options):
        hit = self.index.lookup(tokens, **options).result(WAIT_S)
        hit.release()
        heard(self.index)
        return hit.tokens

    def restore(self, tokens, **options):
        """How many tokens come back. They must be right."""
        hit = self.index.lookup(tokens, **options).result(WAIT_S)
        found, ids = tokens[: hit.tokens], self.cache.take(tokens)
        try:
            assert self.client.load(found, ids, **options).result(WAIT_S) == hit.tokens
        finally:
            hit.release()
        heard(self.index, self.client)
        assert self.cache.holds(found, ids, options.get("start", 0))
        return hit.tokens

    def settled(self):
        """The server's figures, once nothing is pinned or still to be written."""

        def quiet():
            stats = self.index.stats()
            if stats.exception(WAIT_S) is None:
                stats = stats.result()
                return (
                    not (stats.unwritten_chunks + stats.unsent_chunks + stats.pinned_chunks)
                    and stats
                )

        return until(quiet)


class Split(Engine):
    """All ranks of an engine, and their one scheduler."""

    def __init__(self, site, tp, pp, model=MODEL, kind=Cache, **options):
        self.ranks = []
        for stage, rank in itertools.product(range(pp), range(tp)):
            layers = range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp)
            heads = range(first := rank * HEADS // tp, first + max(1, HEADS // tp))
            cache = kind(layer_ids=layers, head_ids=heads, total_heads=HEADS, **options)
            self.ranks.append(site.engine(cache, model, Ranks(rank, tp, stage, pp)))
        index = CacheIndex(config(), site.address, [rank.client.layout for rank in self.ranks])
        self.index = site.stack.enter_context(contextlib.closing(index))

    def save(self, tokens):
        saves = [x.client.open().extend(tokens, x.cache.fill(tokens)) for x in self.ranks]
        return sum(save.result(WAIT_S) for save in saves)

    def restore(self, tokens, start=0):
        hit = self.index.lookup(tokens, start).result(WAIT_S)
        found, tables = tokens[: hit.tokens], {rank: rank.cache.take(tokens) for rank in self.ranks}
        loads = [rank.client.load(found, ids, start) for rank, ids in tables.items()]
        wait(loads, WAIT_S)
        hit.release()
        heard(self.index, *(rank.client for rank in self.ranks))
        assert [load.result(0) for load in loads] == [hit.tokens] * len(loads)
        assert all(rank.cache.holds(found, ids, start) for rank, ids in tables.items())
        return hit.tokens


class Site:
    def __init__(self, stack, folder):
        self.stack, self.folder, self.port = stack, folder, free_port()
        self.address = f"{HOST}:{self.port}"

    def serve(self, ram=16, disk=0, **settings):
        where = (str(self.folder), disk_bytes(disk)) if disk else ()
        server = CacheServer(config(**settings), ram * CHUNK_BYTES, *where, port=self.port)
        return self.stack.enter_context(contextlib.closing(server))

    def engine(self, cache=None, model=MODEL, ranks=None, **settings):
        return Engine(self.stack, config(**settings), self.address, cache or Cache(), model, ranks)

    def split(self, tp, pp, **options):
        return Split(self, tp, pp, **options)

    def files(self):
        return sorted((self.folder / "chunks").iterdir())

    def newest_file(self):
        return max(self.files(), key=lambda file: file.stat().st_mtime_ns)

    def contents(self):
        return {file.name: file.read_bytes() for file in self.files() if file.is_file()}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with contextlib.ExitStack() as stack:
        yield Site(stack, tmp_path / "store")
