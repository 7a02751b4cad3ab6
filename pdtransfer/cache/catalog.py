"""The shards that a server knows of, by model, and when each model was last cleared.

A shard's id is a hash, so its contents are known only once a client, a stored entry or another
server has described it. Until then it serves only engines that are split alike, on this host.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from hashlib import sha256
from math import inf

from pdtransfer.cache.entry import COMPRESSED_VERSION, VERSION, Epoch, Label, Name
from pdtransfer.cache.shards import SHARD_BYTES, Shard, compressed_rooms
from pdtransfer.core.ledger import Chunk

_MOST_SHARDS = 1 << 16


@dataclass(eq=False, slots=True)
class Family:
    """All shards of one model."""

    id: str
    shards: dict[bytes, Shard] = field(default_factory=dict)
    cleared: int = 0  # a number that rises with each of the fleet's clears of this model
    synced_at: float = -inf  # what the remote store held then is known here


class Catalog:
    def __init__(self) -> None:
        self.cleared = 0  # the same, for clears of everything
        self._by_model: dict[str, Family] = {}
        self._by_shard: dict[bytes, Family] = {}

    @property
    def families(self) -> list[Family]:
        return list(self._by_model.values())

    def learn(self, description: bytes) -> bytes | None:
        """Returns the shard's id, if it is news."""
        shard_id = sha256(description).digest()[:SHARD_BYTES]
        if shard_id in self._by_shard or len(self._by_shard) >= _MOST_SHARDS:
            return None
        if (shard := Shard.read(description)) is None:
            return None
        name = sha256(shard.model.encode()).hexdigest()[:32]
        family = self._by_shard[shard_id] = self._by_model.setdefault(shard.model, Family(name))
        family.shards[shard_id] = shard
        return shard_id

    def family(self, name: Name) -> Family | None:
        """`name` is a chunk's, or a shard's id."""
        return self._by_shard.get(name[:SHARD_BYTES])

    def shard(self, name: Name) -> Shard:
        return self._by_shard[name[:SHARD_BYTES]].shards[name[:SHARD_BYTES]]

    def epoch(self, name: Name) -> Epoch:
        family = self.family(name)
        return self.cleared, family.cleared if family else 0

    def is_compressed(self, name: Name, page_bytes: int) -> bool:
        """Its size tells. An entry that is compressed has always described its shard."""
        return bool(self.family(name) and compressed_rooms(self.shard(name), page_bytes))

    def label(self, chunk: Chunk) -> Label:
        name = chunk.key
        version = COMPRESSED_VERSION if self.is_compressed(name, chunk.page_bytes) else VERSION
        description = self.shard(name).description if self.family(name) else b""
        return Label(name, self.epoch(name), description, chunk.checksums or b"", version)

    def recall(self, label: Label) -> None:
        """From an entry that was stored before this server started."""
        self.learn(label.description)
        self.cleared = max(self.cleared, label.epoch[0])
        if family := self.family(label.name):
            family.cleared = max(family.cleared, label.epoch[1])
