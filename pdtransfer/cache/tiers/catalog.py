"""The shards that a server knows of, by model.

A shard's id is a hash, so its contents are known only once a client, a stored entry or another
server has described it. Until then it serves only engines that are split alike, on this host.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf

from pdtransfer.cache.format.entry import COMPRESSED_VERSION, VERSION, Epoch, Label, Name
from pdtransfer.cache.format.messages import ALIGNMENT
from pdtransfer.cache.format.record import ALL, Cleared, Scope
from pdtransfer.cache.format.shards import SHARD_BYTES, Shard, compressed_rooms
from pdtransfer.core.ledger import Chunk

_MOST_SHARDS = 1 << 16


@dataclass(eq=False, slots=True)
class Family:
    """All shards of one model."""

    id: Scope
    shards: dict[bytes, Shard] = field(default_factory=dict)
    # What the remote store held at this time is known here.
    synced_at: float = -inf


class Catalog:
    def __init__(self) -> None:
        self._by_id: dict[Scope, Family] = {}
        self._by_shard: dict[bytes, Family] = {}
        self._ram_only: set[Scope] = set()

    @property
    def families(self) -> list[Family]:
        return list(self._by_id.values())

    def learn(self, description: bytes) -> bytes | None:
        """Take in a shard's description. Return the shard's id, if it is news."""
        shard_id = sha256(description).digest()[:SHARD_BYTES]
        if shard_id in self._by_shard or len(self._by_shard) >= _MOST_SHARDS:
            return None
        shard = Shard.read(description)
        if shard is None:
            return None
        family_id = sha256(shard.model.encode()).hexdigest()[:32]
        family = self._by_id.setdefault(family_id, Family(family_id))
        self._by_shard[shard_id] = family
        family.shards[shard_id] = shard
        if shard.is_ram_only:
            self.keep_in_ram(shard_id)
        return shard_id

    def keep_in_ram(self, shard: bytes) -> None:
        self._ram_only.add(self.scope(shard))

    def is_ram_only(self, scope: Scope) -> bool:
        return scope in self._ram_only

    def family(self, name: Name) -> Family | None:
        """Return the family of a chunk, or of a shard's id, if that shard is described."""
        return self._by_shard.get(name[:SHARD_BYTES])

    def shard(self, name: Name) -> Shard:
        shard_id = name[:SHARD_BYTES]
        return self._by_shard[shard_id].shards[shard_id]

    def scope(self, name: Name) -> Scope:
        """Return the narrowest scope of a clear that takes a chunk, or a shard."""
        family = self.family(name)
        return family.id if family else name[:SHARD_BYTES].hex()

    def shards_in(self, scopes: Collection[Scope]) -> tuple[bytes, ...]:
        """Return what the names in these scopes begin with. Every name begins with the empty id."""
        if ALL in scopes:
            return (b"",)
        shards: list[bytes] = []
        for scope in scopes:
            family = self._by_id.get(scope)
            shards += family.shards if family else [bytes.fromhex(scope)]
        return tuple(shards)

    def epoch(self, name: Name, cleared: Cleared) -> Epoch:
        return cleared.get(ALL, 0), cleared.get(self.scope(name), 0)

    def is_compressed(self, name: Name, page_bytes: int) -> bool:
        """Tell by its size whether an entry is compressed. One that is has a described shard."""
        return bool(self.family(name) and compressed_rooms(self.shard(name), page_bytes))

    def page_bytes(self, name: Name, stored_bytes: int) -> int:
        """Return the page to read an entry into. A damaged entry may have any size, and a page of
        an odd size would evict sound chunks, or never be found."""
        if self.family(name) and not self.is_compressed(name, stored_bytes):
            return self.shard(name).page_bytes
        return max(stored_bytes - stored_bytes % ALIGNMENT, ALIGNMENT)

    def label(self, chunk: Chunk, cleared: Cleared) -> Label:
        """`cleared` has the clears of the drive or the store that the entry is for."""
        name = chunk.key
        return Label(
            name=name,
            epoch=self.epoch(name, cleared),
            description=self.shard(name).description if self.family(name) else b"",
            checksums=chunk.checksums or b"",
            version=COMPRESSED_VERSION if self.is_compressed(name, chunk.page_bytes) else VERSION,
        )
