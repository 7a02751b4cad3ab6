"""Whoever can write to the store, but lacks the secret, plants nothing in it."""

from tests.cache.conftest import save_all
from tests.kit import CHUNK, WAIT_S, prompt
from tests.mooncake.store import needs_root

pytestmark = needs_root

TOKENS = prompt(1, 4 * CHUNK)
SECRET = {"pd_secret": "shared by the fleet"}


def test_an_entry_with_right_hashes_and_no_right_mac_is_a_miss_and_is_replaced(store, host):
    site = host(**SECRET)
    save_all(site.engine(**SECRET), [TOKENS])
    third = list(site.server.machine.tiers.ram.chunks)[2].hex()
    key = next(key for key in store.listed_keys() if key.endswith(third))
    store.as_another_client(f"""from xxhash import xxh3_64_digest
data = bytearray(store.get({key!r}))
data[-1] ^= 1
data[56:64] = xxh3_64_digest(data[4096:])[::-1]
data[4088:4096] = xxh3_64_digest(data[:4088])[::-1]
assert store.remove({key!r}, True) == 0 == store.put({key!r}, bytes(data))""")
    there = host(**SECRET).engine(**SECRET)
    assert there.lookup(TOKENS) == 2 * CHUNK
    save_all(there, [TOKENS])
    assert host(**SECRET).engine(**SECRET).restore(TOKENS) == 4 * CHUNK


def test_a_record_of_a_clear_with_no_right_mac_clears_nothing(store, host):
    site = host(disk=8, **SECRET)
    save_all(site.engine(**SECRET), [TOKENS])
    site.server.close()
    root = "/".join(store.listed_keys()[0].split("/")[:2])
    store.as_another_client(f"""import msgspec, xxhash
body = msgspec.msgpack.encode(1 << 62)
assert store.put("{root}/cleared/all", xxhash.xxh3_64_digest(body) + body) == 0""")
    site.start()
    assert site.engine(**SECRET).restore(TOKENS) == 4 * CHUNK


def test_fleets_with_different_secrets_share_nothing_and_harm_nothing(host):
    trusted = {"pd_trusted_network": True}
    ours = host(**SECRET).engine(**SECRET)
    theirs = host(**trusted).engine(**trusted)
    save_all(theirs, [TOKENS])
    assert ours.restore(TOKENS) == 0
    ours.index.clear().result(WAIT_S)
    assert host(**trusted).engine(**trusted).restore(TOKENS) == 4 * CHUNK
