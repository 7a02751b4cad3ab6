"""The places where the cache keeps chunks: RAM, and the tiers behind it.

Clients only ever touch RAM. A tier behind it takes chunks from RAM after a save, and brings them
back for a lookup. Each tier has a half that decides, with no I/O, and a half that does the I/O:

    tier          decides                        asks for                  carries that out
    RAM           tiers.Tiers                    resharding.Reshard        resharding.reshard
    drives        drive_tier.DriveTier           drives.ReadFile, ...      drive_worker.DriveWorker
    remote store  remote.RemoteTier              store.RemoteCall          mooncake.MooncakeStore

To keep chunks in another shared store, such as an object store, write only the second half:

1. Implement `store.RemoteStore`, with its MACs, as mooncake.py does.
2. Give its address a scheme in `config/store_address.py`.
3. Start it in `CacheServer._start_store`, with workers that carry out each `RemoteCall` on it.
   `RemoteTier` already gives it deadlines, batches, clears and counters.

To add a tier of another kind, write both halves:

1. Write a class like `RemoteTier`. Its `put_behind` takes chunks, `get` fills a page, `advance`
   appends actions to `Tiers.out`, and `holds` says what it has. It pins a chunk for as long as an
   action uses its page.
2. Give it to the parts of the server that choose between tiers, all in `cache/server/`: `Search`
   finds chunks, `Fetch` brings them, `Reserve` skips what is stored, `Room` in claims.py keeps
   what is not yet stored from eviction, and `Clears` clears. `CacheMachine` gives it each save, and
   its turn.
3. Carry out its actions in `CacheServer._performers`, and count it in `CacheStats`.

Engines need no change either way.
"""
