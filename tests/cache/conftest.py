import contextlib

import pytest

from pdtransfer.cache.client import CacheClient
from pdtransfer.cache.disk import FOLDER_OVERHEAD_BYTES
from pdtransfer.cache.index import CacheIndex
from pdtransfer.cache.server import CacheServer
from pdtransfer.cache.tiers import DISK_OVERHEAD_BYTES
from pdtransfer.runtime.engine_kv import EngineKV
from tests.kit import CHUNK_BYTES, HOST, MODEL, WAIT_S, Cache, config, free_port, until


def disk_bytes(chunks):
    return FOLDER_OVERHEAD_BYTES + chunks * (CHUNK_BYTES + DISK_OVERHEAD_BYTES)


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
        return hit.tokens

    def restore(self, tokens, **options):
        """How many tokens come back. They must be right."""
        hit = self.index.lookup(tokens, **options).result(WAIT_S)
        found, ids = tokens[: hit.tokens], self.cache.take(tokens)
        try:
            assert self.client.load(found, ids, **options).result(WAIT_S) == hit.tokens
        finally:
            hit.release()
        assert self.cache.holds(found, ids, options.get("start", 0))
        return hit.tokens

    def settled(self):
        """The server's figures, once nothing is pinned or still to be written."""

        def quiet():
            stats = self.index.stats()
            if stats.exception(WAIT_S) is None:
                stats = stats.result()
                return not (stats.unwritten_chunks or stats.pinned_chunks) and stats

        return until(quiet)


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

    def files(self):
        return sorted((self.folder / "chunks").iterdir())


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with contextlib.ExitStack() as stack:
        yield Site(stack, tmp_path / "store")
