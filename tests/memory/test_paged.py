from __future__ import annotations

from typing import Any

import pytest
import torch

from pdtransfer.errors import UsageError
from pdtransfer.memory.paged import PagedKV

LAYER = torch.zeros(2, 5, 4, 3, 8, dtype=torch.bfloat16)
DIMS = "kv block token head dim"


def test_describes_the_cache() -> None:
    kv = PagedKV([LAYER, LAYER], DIMS, total_heads=6, window=128)
    assert (kv.num_blocks, kv.block_size, kv.heads, kv.cell_bytes) == (5, 4, 3, 32)
    assert (kv.dtype_name, kv.has_heads, kv.layer_ids) == ("bfloat16", True, (0, 1))
    assert (kv.total_heads, kv.window, kv.opaque) == (6, 128, False)


def test_a_latent_cache_has_one_head() -> None:
    kv = PagedKV([torch.zeros(5, 4, 576)], "block token dim", layer_ids=[7])
    assert (kv.heads, kv.has_heads, kv.cell_bytes, kv.layer_ids) == (1, False, 2304, (7,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": []}, "no tensors"),
        ({"layers": None}, "no tensors"),
        ({"layers": {"layer.0": LAYER}}, "is a str"),
        ({"layers": [LAYER, LAYER[:, :2]]}, "layer 1 has shape"),
        ({"layers": [LAYER, LAYER.float()]}, "layer 1 has dtype"),
        ({"layers": [LAYER[:, :0]]}, "empty shape"),
        ({"layers": [LAYER.to("meta")]}, "cpu or cuda"),
        ({"layers": [LAYER[:1].expand_as(LAYER)]}, "stride of 0"),
        ({"dims": ["block"]}, "not a string"),
        ({"dims": "kv blocks token head dim"}, "unknown axis 'blocks'"),
        ({"dims": "kv block token token dim"}, "twice"),
        ({"dims": "kv block head dim"}, "lacks 'token'"),
        ({"dims": "block token dim"}, "names 3 axes"),
        ({"dims": "block kv token head dim"}, "kv axis has size 5"),
        ({"layer_ids": [0]}, "1 ids for 2 layers"),
        ({"layer_ids": [3, 3]}, "rise"),
        ({"layer_ids": [-1, 0]}, "rise"),
        ({"total_heads": 2}, "3 or more"),
        ({"window": 0}, "window"),
    ],
)
def test_bad_input(change: dict[str, Any], message: str) -> None:
    with pytest.raises(UsageError, match=message):
        PagedKV(**{"layers": [LAYER, LAYER], "dims": DIMS, **change})
