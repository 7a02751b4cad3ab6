"""The first half of a lookup: the longest prefix that any tier holds, in any shards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, count, takewhile

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.entry import Name
from pdtransfer.cache.format.shards import SHARD_BYTES
from pdtransfer.cache.server.claims import Claim, Room, names_of
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.resharding import Recipe, recipe_for
from pdtransfer.cache.tiers.tiers import Tiers

_MOST_ASKED = 1 << 14  # keys in one question to the remote store


class Search:
    def __init__(self, tiers: Tiers, remote: RemoteTier | None, room: Room) -> None:
        self._tiers = tiers
        self._catalog = tiers.catalog
        self._remote = remote
        self._room = room
        self.missed = 0

    def pursue(self, claim: Claim, request: wire.CacheLookup, now: float) -> bool:
        """Fill in what the claim wants. False while it waits for the remote store."""
        tiers = self._tiers
        first = request.first
        families = [self._catalog.family(bytes.fromhex(shard)) for shard in request.shards]
        family = families[0] if len(set(families)) == 1 else None
        is_shared = family is not None and not self._catalog.is_ram_only(family.id)
        remote = self._remote if is_shared and self._remote and self._remote.is_up else None
        if remote and family and not remote.is_fresh(family, claim.arrived):
            return False
        if remote and claim.has_asked and claim.in_remote is None:
            return False
        by_shard = [names_of(shard, request.keys) for shard in request.shards]
        rows = list(zip(*by_shard, strict=True))[first:]
        runs = [list(takewhile(tiers.__contains__, names[first:])) for names in by_shard]
        claim.wanted = [x for row in zip(*runs, strict=False) for x in row]
        claim.recipes = {}
        rest = rows[len(claim.wanted) // (len(by_shard) or 1) :]
        if request.survey:
            held = [self._recipes(claim, row, bool(family)) is not None for row in rows]
            claim.held = list(compress(count(first), held))
            claim.wanted = []
            rest = [row for row, is_held in zip(rows, held, strict=True) if not is_held]
            rest.reverse()  # if the store cannot be asked about all, the longest hits count most
        elif family:
            rest = rest[self._go_on(claim, rest) :]
        if remote and family and rest and not claim.has_asked:
            keys = [row[0][SHARD_BYTES:] for row in rest[: _MOST_ASKED // len(family.shards) + 1]]
            names = [shard + key for key in keys for shard in family.shards]
            claim.has_asked, found = True, functools.partial(setattr, claim, "in_remote")
            remote.find([name for name in names if name not in tiers], found, now)
            return False
        if request.survey:
            self.missed += 0 if claim.held else len(rows) * len(by_shard)
            return True
        self._count(claim, request, len(rest) * len(by_shard))
        sources = [x for name in claim.recipes for x in sources_of(claim, name)]
        # Pinned before anything is read, so that a read cannot evict what this lookup has found.
        self._room.pin(claim, claim.wanted + sources)
        # A prefix that the engine holds itself is still what makes the rest worth keeping.
        heads = [takewhile(tiers.__contains__, names[:first]) for names in by_shard]
        claim.prefix = [name for head in heads for name in head] + claim.wanted + sources
        return True

    def _go_on(self, claim: Claim, rows: Sequence[Sequence[Name]]) -> int:
        """Add the leading rows that can be had by any means. Returns how many those are."""
        for number, row in enumerate(rows):
            if (recipes := self._recipes(claim, row, may_build=True)) is None:
                return number
            claim.wanted += row
            claim.recipes |= recipes
        return len(rows)

    def _recipes(
        self, claim: Claim, row: Sequence[Name], may_build: bool
    ) -> dict[Name, Recipe] | None:
        """For those of one chunk's names that must be built. None if one cannot be had at all."""
        here = self._tiers.__contains__
        there = (claim.in_remote or set()).__contains__
        recipes = {}
        for name in row:
            if here(name):
                continue
            if not may_build:
                return None
            recipe = find_recipe(self._tiers, name, here)
            if not recipe and there(name):
                continue
            if not (recipe := recipe or find_recipe(self._tiers, name, here, there)):
                return None
            recipes[name] = recipe
        return recipes

    def _count(self, claim: Claim, request: wire.CacheLookup, missed: int) -> None:
        """A chunk that is built from others counts for the farthest tier that it needs."""
        tiers = self._tiers
        self.missed += missed
        if request.locate:
            return
        elsewhere = [name for name in claim.wanted if name not in tiers.ram.chunks]
        tiers.ram_stats.hit_chunks += len(claim.wanted) - len(elsewhere)
        for name in elsewhere:
            needed = list(sources_of(claim, name)) or [name]
            if self._remote and not all(map(tiers.__contains__, needed)):
                self._remote.stats.hit_chunks += 1
            else:
                is_in_ram = all(each in tiers.ram.chunks for each in needed)
                (tiers.ram_stats if is_in_ram else tiers.disk_stats).hit_chunks += 1


def find_recipe(tiers: Tiers, name: Name, *places: Callable[[Name], bool]) -> Recipe | None:
    """From other shards' chunks in those places, of which the earlier are preferred."""
    family = tiers.catalog.family(name)
    key = name[SHARD_BYTES:]
    assert family is not None
    shards = [x for x in family.shards.values() if x.id + key not in tiers.resharded]
    available = tuple(shard for has in places for shard in shards if has(shard.id + key))
    return recipe_for(tiers.catalog.shard(name), available) if available else None


def sources_of(claim: Claim, name: Name) -> Iterator[Name]:
    recipe = claim.recipes.get(name)
    return (shard.id + name[SHARD_BYTES:] for shard in (recipe.sources if recipe else ()))
