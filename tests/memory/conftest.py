from __future__ import annotations

from collections.abc import Iterator

import pytest
import torch

from pdtransfer.memory.native import host_library


@pytest.fixture(autouse=True)
def one_torch_thread() -> Iterator[None]:
    """The reference makes thousands of small calls, which torch's threads slow on a busy host."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[8, 32, 64], ids=["portable", "avx2", "avx512"])
def vector_width(request: pytest.FixtureRequest) -> Iterator[None]:
    limit = host_library().quick.pdt_host_limit_width
    try:
        if limit(request.param) != request.param:
            pytest.skip("this processor lacks those instructions")
        yield
    finally:
        limit(64)
