"""Which model a request is for, and which version of it."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pdtransfer.proxy.fleet.engine import Engine

_DEFAULT_WEIGHT = 1.0


class Model(NamedTuple):
    # The engines must list this name. With None any will do, and judges the request's name itself.
    name: str | None = None
    # This is the first name of the model, or of the one that the adapter is for.
    pool: str = ""


def find_model(asked: object, decoders: Sequence[Engine]) -> Model:
    """Look up a request's `model`. A request with none is for that of the first decoder."""
    for decoder in decoders:
        pool = decoder.description.model
        if pool is None:
            continue
        if not asked:
            return Model(name=pool, pool=pool)
        if isinstance(asked, str) and decoder.lists(asked):
            return Model(name=asked, pool=pool)
    return Model()


def draw_version(decoders: Sequence[Engine], opening: int | None) -> str | None:
    """Choose among these decoders' versions by their weights. Return None if none has a weight.

    Every proxy draws the same for all turns of the conversation that has this `opening`. A change
    of the weights moves only as many conversations as it must.
    """
    if all(decoder.address.weight is None for decoder in decoders):
        return None
    stated: dict[str | None, list[float]] = {}
    for decoder in decoders:
        weights = stated.setdefault(decoder.description.version, [])
        if decoder.address.weight is not None:
            weights.append(decoder.address.weight)
    seed = random.getrandbits(64) if opening is None else opening

    def score(version: str | None) -> float:
        uniform = ((xxh3_64_intdigest(str(version).encode(), seed=seed) >> 12) + 0.5) / (1 << 52)
        return max(stated[version], default=_DEFAULT_WEIGHT) / -math.log(uniform)

    return max(stated, key=score)
