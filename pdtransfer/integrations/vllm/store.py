"""Somewhere to look up, load from and save to: all that a worker knows of where KV lives."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Protocol

import numpy as np

from pdtransfer.core.spec import TransferSpec
from pdtransfer.integrations.vllm.orders import Origin, Prompt
from pdtransfer.runtime.sending import SendFuture
from pdtransfer.stats import Stats

Tables = list[np.ndarray]  # block ids, for each PagedKV


class Store(Protocol):
    """No call waits for the network or the device. Each may raise a PDError."""

    def lookup(self, prompt: Prompt) -> int:
        """How many leading tokens could be loaded now."""

    def load(
        self, prompt: Prompt, origin: Origin | None, start: int, tables: Tables
    ) -> Future[int]:
        """Ends, when nothing writes the blocks any more, with the leading tokens in place."""

    def release(self, origin: Origin) -> None:
        """Call off a load, begun or not."""

    def save(
        self, prompt: Prompt, spec: TransferSpec, tables: Tables, layers_done: int | None
    ) -> SendFuture:
        """Take the prompt so far. The last call's `blocks_free` speaks for the earlier ones."""

    def cancel(self, spec: TransferSpec) -> None:
        """Call off a save. On return the engine may overwrite its blocks."""

    def reset(self, facts: Mapping[str, str] | None = None) -> None:
        """Forget all KV and fail its transfers. `facts` are a new fingerprint."""

    def stats(self) -> dict[str, Stats]:
        """By role."""

    def close(self) -> None: ...
