"""What ranks and their scheduler say to each other about weights."""

from __future__ import annotations

from typing import NamedTuple

# This prefix begins the facts of the model itself, as DRAFT begins those of its draft.
TARGET = ""
# This is the origin of random weights, which an engine makes up for benchmarks.
DUMMY = "dummy"


class Weights(NamedTuple):
    """What a rank knows of its share of one model's weights."""

    # The origin is None once the weights are no longer those that were loaded.
    origin: str | None
    # The checksum is None where it could not cover all of them.
    checksum: str | None
    # This is the origin of the weights that were last loaded.
    began_as: str | None
    changes: int
    # Weights are not whole while the engine sleeps, or while they are half replaced.
    is_whole: bool

    def unknown(self) -> Weights:
        return self._replace(origin=None, checksum=None, is_whole=False)


class Identity(NamedTuple):
    """What a rank computes."""

    name: str
    # These facts are the rank's fingerprint, as far as it can tell by itself.
    facts: dict[str, str]
    # The keys are TARGET, and DRAFT if there is one.
    weights: dict[str, Weights]
    # The generation rises whenever the rank's weights or an adapter change.
    generation: int


class Naming(NamedTuple):
    """The facts that name the whole engine's weights, as of each rank's generation."""

    facts: dict[str, str]
    generations: list[int]
