"""The first half of a lookup: the longest prefix that any tier holds, in any shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, takewhile

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.entry import Name
from pdtransfer.cache.format.shards import SHARD_BYTES
from pdtransfer.cache.server.claims import Claim, Room, names_of
from pdtransfer.cache.tiers.catalog import Family
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.resharding import Recipe, recipe_for
from pdtransfer.cache.tiers.tiers import Tiers

# One question to the remote store has about so many keys at most.
_MOST_ASKED = 1 << 14

# A row has one chunk's name in each of a lookup's shards.
Row = Sequence[Name]


class Search:
    def __init__(self, tiers: Tiers, remote: RemoteTier | None, room: Room) -> None:
        self._tiers = tiers
        self._catalog = tiers.catalog
        self._remote = remote
        self._room = room
        self.missed = 0

    def pursue(self, claim: Claim, request: wire.CacheLookup, now: float) -> bool:
        """Fill in what the claim wants. Return False while it waits for the remote store."""
        family = self._family_of(request)
        remote = self._remote_for(family)
        if remote and family:
            if not remote.is_fresh(family, claim.arrived):
                return False
            if claim.is_asking:
                return False
        by_shard = [names_of(shard, request.keys) for shard in request.shards]
        rows = list(zip(*by_shard, strict=True))[request.first :]
        claim.wanted = []
        claim.recipes = {}
        if request.survey:
            lacking = self._survey(claim, rows, request.first, may_build=family is not None)
        else:
            lacking = self._find_prefix(claim, rows, may_build=family is not None)
        # A chunk that was here may have been evicted while the store was asked about others.
        if remote and family and self._unasked(claim, family, lacking[:1]):
            self._ask(remote, claim, family, lacking, now)
            return False
        if request.survey:
            if not claim.held:
                self.missed += len(rows) * len(by_shard)
            return True
        self.missed += len(lacking) * len(by_shard)
        # A load's lookup follows the scheduler's, which has counted these hits.
        if not request.locate:
            self._count_hits(claim)
        self._keep(claim, heads=[names[: request.first] for names in by_shard])
        return True

    def misses(self, shards: Sequence[bytes], key: bytes, chunks: int) -> bool:
        """Tell whether a lookup of so many chunks, from this key on, is sure to find nothing.
        If so it counts as made."""
        family = self._catalog.family(shards[0])
        if family is None or self._remote_for(family):
            return False
        if any(shard + key in self._tiers for shard in family.shards):
            return False
        self.missed += chunks * len(shards)
        return True

    def tiers_of(self, shards: Sequence[str], keys: bytes) -> bytes:
        """Say where these chunks are. That counts as no use of them."""
        in_ram = self._tiers.ram.chunks.__contains__
        on_disk = self._tiers.has_readable_file
        rows = zip(*(names_of(shard, keys) for shard in shards), strict=True)
        ram, disk = int(wire.Tier.RAM), int(wire.Tier.DISK)
        return bytes(ram * all(map(in_ram, row)) + disk * all(map(on_disk, row)) for row in rows)

    def _family_of(self, request: wire.CacheLookup) -> Family | None:
        """Return the model of a lookup's shards, if all are described and have the same."""
        families = {self._catalog.family(bytes.fromhex(shard)) for shard in request.shards}
        return families.pop() if len(families) == 1 else None

    def _remote_for(self, family: Family | None) -> RemoteTier | None:
        """Return the remote tier, if it is up and may hold this model."""
        if family is None or self._catalog.is_ram_only(family.id):
            return None
        return self._remote if self._remote and self._remote.is_up else None

    def _find_prefix(self, claim: Claim, rows: Sequence[Row], may_build: bool) -> Sequence[Row]:
        """Want the leading rows that can be had by any means, and return the rest."""
        if not rows:
            return rows
        # Most hits are all on this host, and these need no closer look.
        shards = len(rows[0])
        here = list(takewhile(self._tiers.__contains__, chain.from_iterable(rows)))
        rows_here = len(here) // shards
        claim.wanted = here[: rows_here * shards]
        for number in range(rows_here, len(rows)):
            recipes = self._recipes(claim, rows[number], may_build)
            if recipes is None:
                return rows[number:]
            claim.wanted += rows[number]
            claim.recipes |= recipes
        return []

    def _survey(
        self, claim: Claim, rows: Sequence[Row], first: int, may_build: bool
    ) -> Sequence[Row]:
        """Note each row that can be had, gaps or not, and return the rest."""
        claim.held = []
        lacking = []
        for index, row in enumerate(rows, first):
            if self._recipes(claim, row, may_build) is None:
                lacking.append(row)
            else:
                claim.held.append(index)
        # If the store cannot be asked about all of them, the longest hits count most.
        lacking.reverse()
        return lacking

    def _ask(
        self, remote: RemoteTier, claim: Claim, family: Family, rows: Sequence[Row], now: float
    ) -> None:
        """Ask the remote store about these chunks, in every shard of their model."""
        most_rows = _MOST_ASKED // len(family.shards) + 1
        names = self._unasked(claim, family, rows[:most_rows])

        def found(in_remote: set[Name]) -> None:
            claim.in_remote |= in_remote
            claim.is_asking = False

        claim.asked.update(names)
        claim.is_asking = True
        remote.find(names, found, now)

    def _unasked(self, claim: Claim, family: Family, rows: Sequence[Row]) -> list[Name]:
        """List what only the remote store could have of these chunks, and has not been asked."""
        names = [shard + row[0][SHARD_BYTES:] for row in rows for shard in family.shards]
        return [name for name in names if name not in self._tiers and name not in claim.asked]

    def _keep(self, claim: Claim, heads: list[list[Name]]) -> None:
        """Pin what the lookup has found, before a read can evict it, and note all that it uses."""
        sources = [source for name in claim.recipes for source in sources_of(claim, name)]
        self._room.pin(claim, claim.wanted + sources)
        # A head that the engine holds itself is still what makes the rest worth keeping.
        is_here = self._tiers.__contains__
        claim.prefix = [name for head in heads for name in takewhile(is_here, head)]
        claim.prefix += claim.wanted + sources

    def _recipes(self, claim: Claim, row: Row, may_build: bool) -> dict[Name, Recipe] | None:
        """Return a recipe for each name that must be built, or None if one cannot be had."""
        is_here = self._tiers.__contains__
        is_there = claim.in_remote.__contains__
        recipes = {}
        for name in row:
            if is_here(name):
                continue
            if not may_build:
                return None
            # Building from what is here is best, then a get, and then building from gets.
            recipe = find_recipe(self._tiers, name, is_here)
            if recipe is None:
                if is_there(name):
                    continue
                recipe = find_recipe(self._tiers, name, is_here, is_there)
            if recipe is None:
                return None
            recipes[name] = recipe
        return recipes

    def _count_hits(self, claim: Claim) -> None:
        """A chunk that is built from others counts for the farthest tier that it needs."""
        tiers = self._tiers
        elsewhere = [name for name in claim.wanted if name not in tiers.ram.chunks]
        tiers.ram_stats.hit_chunks += len(claim.wanted) - len(elsewhere)
        for name in elsewhere:
            needed = sources_of(claim, name) or [name]
            if self._remote and not all(each in tiers for each in needed):
                self._remote.stats.hit_chunks += 1
            elif all(each in tiers.ram.chunks for each in needed):
                tiers.ram_stats.hit_chunks += 1
            else:
                tiers.disk_stats.hit_chunks += 1


def find_recipe(tiers: Tiers, name: Name, *places: Callable[[Name], bool]) -> Recipe | None:
    """Find a way to build a chunk from other shards' in these places, the earlier ones first."""
    family = tiers.catalog.family(name)
    key = name[SHARD_BYTES:]
    assert family is not None
    shards = [shard for shard in family.shards.values() if shard.id + key not in tiers.resharded]
    available = tuple(shard for has in places for shard in shards if has(shard.id + key))
    return recipe_for(tiers.catalog.shard(name), available) if available else None


def sources_of(claim: Claim, name: Name) -> list[Name]:
    """List the chunks from which one is built. One that is not built has none."""
    recipe = claim.recipes.get(name)
    if recipe is None:
        return []
    return [shard.id + name[SHARD_BYTES:] for shard in recipe.sources]
