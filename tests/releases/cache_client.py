"""The first release's cache client, as its vLLM connector uses it: ADDRESS WHERE SAVE LOAD.

It saves the prompt of one seed, in two steps, and prints how much it loads back of another's.
"""

import sys

from pdtransfer.drive.engine import EngineKV

from pdtransfer.cache import shared_memory
from pdtransfer.cache.client import CacheClient
from pdtransfer.cache.index import CacheIndex
from tests.kit import CHUNK, MODEL, WAIT_S, Compressible, config, prompt

address, where, *seeds = sys.argv[1:]
if where == "another host":
    shared_memory.attach = lambda boot: None
settings, cache = config(pd_secret="shared by the fleet"), Compressible()
engine = EngineKV(settings, cache.kv, MODEL, None, None)
client, index = (
    CacheClient(settings, address, engine),
    CacheIndex(settings, address, [engine.layout]),
)
saved, wanted = (prompt(seed, 5 * CHUNK) for seed in seeds)
ids = cache.fill(saved)
client.save("r", saved[: 2 * CHUNK], ids).result(WAIT_S)
client.save("r", saved, ids, 2 * CHUNK).result(WAIT_S)
hit, ids = index.lookup(wanted).result(WAIT_S), cache.take(wanted)
count = client.load(wanted[: hit.tokens], ids).result(WAIT_S)
hit.release()
print("loaded", count, cache.holds(wanted[:count], ids), flush=True)
client.close()
index.close()
