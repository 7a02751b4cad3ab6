"""NIXL writing the engine's blocks directly, from prepared lists, as vLLM's connector does."""

from __future__ import annotations

from time import monotonic
from typing import Any

import numpy as np

from pdtransfer.bench.pair import pair
from pdtransfer.bench.transfer import Blocks, Setup
from pdtransfer.memory.shapes import LLAMA_8B, Shape

CASES = {
    "scattered per-layer blocks": ("LBHNC", False),
    "adjacent per-layer blocks": ("LBHNC", True),
    "scattered cross-layer blocks": ("BLHNC", False),
    "adjacent cross-layer blocks": ("BLHNC", True),
}


class Direct(Blocks):
    def __init__(self, role: str, setup: Setup) -> None:
        from nixl._api import nixl_agent, nixl_agent_config

        super().__init__(setup)
        self.agent = nixl_agent(role, nixl_agent_config(backends=["UCX"]))
        self.agent.register_memory(self.memory)

    def describe(self) -> tuple[bytes, int]:
        return self.agent.get_agent_metadata(), self.memory.data_ptr()

    def connect(self, metadata: bytes, address: int) -> None:
        self._peer, self._address = self.agent.add_remote_agent(metadata), address

    def arrange(self, layout: str) -> None:
        """Read the same memory as a cache of this layout, with a descriptor for each piece."""
        layers, blocks = len(self.kv.layers), self.kv.num_blocks
        self._runs = layers if layout.startswith("L") else 1
        self._pieces = self.memory.view(self._runs * blocks, -1)
        if hasattr(self, "_peer"):
            self._ours = self._prepare("", self.memory.data_ptr())
            self._theirs = self._prepare(self._peer, self._address)

    def _prepare(self, who: str, base: int) -> Any:
        count, size = len(self._pieces), self._pieces[0].nbytes
        rows = np.zeros((count, 3), np.uint64)
        rows[:, 0], rows[:, 1] = base + np.arange(count, dtype=np.uint64) * np.uint64(size), size
        return self.agent.prep_xfer_dlist(who, rows, "VRAM" if self.memory.is_cuda else "DRAM")

    def pick(self, tokens: int, adjacent: bool) -> np.ndarray:
        self.choose(0, tokens)
        ids = np.arange(len(self.ids)) if adjacent else np.array(self.ids)
        runs = np.arange(self._runs)[:, None] * self.kv.num_blocks
        self._indexes = (runs + ids).flatten().astype(np.int32)
        self.memory.random_()
        self.settle()
        return self._indexes

    def digest(self) -> int:
        sums = self._pieces.sum(1).cpu().numpy()[self._indexes]
        return int((sums * np.arange(1, len(sums) + 1)).sum())

    def write_ms(self, theirs: np.ndarray) -> float:
        agent, began = self.agent, monotonic()
        handle = agent.make_prepped_xfer("WRITE", self._ours, self._indexes, self._theirs, theirs)
        state = agent.transfer(handle)
        while state == "PROC" and monotonic() < began + 60:
            state = agent.check_xfer_state(handle)
        elapsed_s = monotonic() - began
        assert state == "DONE"
        agent.release_xfer_handle(handle)
        return elapsed_s * 1e3


def measure(device: str, sizes: list[int], repeats: int) -> dict[tuple[str, int], list[float]]:
    """Times until the write is done. Telling the receiver is not counted against it."""
    times: dict[tuple[str, int], list[float]] = {}
    with pair(Direct, Setup(device, 2 * max(sizes), Shape(LLAMA_8B, "LBHNC"))) as (
        sender,
        receiver,
    ):
        sender("connect", *receiver("describe"))
        for name, (layout, adjacent) in CASES.items():
            sender("arrange", layout)
            receiver("arrange", layout)
            for tokens in sizes:
                runs = []
                for _ in range(1 + repeats):
                    sender("pick", tokens, adjacent)
                    runs.append(sender("write_ms", receiver("pick", tokens, adjacent)))
                    assert sender("digest") == receiver("digest")
                times[name, tokens] = runs[1:]
    return times
