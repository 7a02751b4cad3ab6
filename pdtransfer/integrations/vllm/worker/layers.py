"""Numbers for vLLM's layer names, on which engines agree however they are split."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple

from pdtransfer.errors import ConfigError
from pdtransfer.model.layout import MAX_LAYERS

_NAME = re.compile(r"(.*?)\.(\d+)(?:\.|$)")


class Layer(NamedTuple):
    number: int
    is_draft: bool


def number_layers(
    names: Sequence[str], model_layers: int, has_draft: bool, marked: Set[str], states: Set[str]
) -> dict[str, Layer]:
    """`names` are one pipeline stage's, in the order in which vLLM built them.

    A layer has the number in its name. A second cache of one layer, such as a sparse indexer's,
    adds MAX_LAYERS; `states` are counted apart from attention. A draft model's layers follow the
    target's, whatever they are called. Where vLLM has not `marked` those, their names tell them.
    """
    places = {}
    for name in names:
        if not (match := _NAME.match(f".{name}")):
            raise ConfigError(f"PDTransferConnector finds no layer number in {name!r}")
        places[name] = match[1], int(match[2])
    target_prefix = places[names[0]][0]
    layers: dict[str, Layer] = {}
    seen: Counter[tuple[int, bool]] = Counter()
    drafts = 0
    for name in sorted(names, key=lambda name: (places[name][1], name)):
        prefix, index = places[name]
        looks_like_draft = has_draft and (prefix != target_prefix or index >= model_layers)
        if name in marked if marked else looks_like_draft:
            layers[name] = Layer(model_layers + drafts, True)
            drafts += 1
        else:
            layers[name] = Layer(seen[index, name in states] * MAX_LAYERS + index, False)
            seen[index, name in states] += 1
    return layers
