"""Moves an LLM's KV cache from prefillers to decoders. docs/api.md lists the public names."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from pdtransfer.errors import (
    Cancelled,
    ChecksumError,
    Closed,
    ConfigError,
    DeadlineExceeded,
    IncompatiblePeer,
    NotAllowed,
    PDError,
    PeerLost,
    PoolFull,
    PromptMismatch,
    ProtocolError,
    TooLarge,
    TransferFailed,
    UsageError,
)

if TYPE_CHECKING:
    from pdtransfer.config import PDConfig
    from pdtransfer.core.spec import TransferSpec
    from pdtransfer.memory.paged import PagedKV, PagedState
    from pdtransfer.model.keys import KeyExtras
    from pdtransfer.model.layout import Ranks
    from pdtransfer.receiver import Receiver
    from pdtransfer.sender import Sender, Transfer

__all__ = [
    "Cancelled",
    "ChecksumError",
    "Closed",
    "ConfigError",
    "DeadlineExceeded",
    "IncompatiblePeer",
    "KeyExtras",
    "NotAllowed",
    "PDConfig",
    "PDError",
    "PagedKV",
    "PagedState",
    "PeerLost",
    "PoolFull",
    "PromptMismatch",
    "ProtocolError",
    "Ranks",
    "Receiver",
    "Sender",
    "TooLarge",
    "Transfer",
    "TransferFailed",
    "TransferSpec",
    "UsageError",
]

# Loaded on first use, so that the proxy and the command line start without torch.
_LAZY = {
    "KeyExtras": "model.keys",
    "PDConfig": "config",
    "PagedKV": "memory.paged",
    "PagedState": "memory.paged",
    "Ranks": "model.layout",
    "Receiver": "receiver",
    "Sender": "sender",
    "Transfer": "sender",
    "TransferSpec": "core.spec",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
