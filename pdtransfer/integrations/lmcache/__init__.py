"""pdtransfer in the place of LMCache's PDBackend. See docs/lmcache.md."""

from __future__ import annotations

from importlib import import_module, util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdtransfer.integrations.lmcache.backend import PDBackend

__all__ = ["PDBackend", "register"]


def register() -> None:
    """Make each LMCache engine that is built from now on use our PDBackend, in either mode."""
    from pdtransfer.integrations.lmcache import backend, compat

    compat.replace_stock_backends(backend.PDBackend)
    if util.find_spec("vllm"):
        import_module(f"{__name__}.under_vllm").install()


def __getattr__(name: str) -> Any:
    # The class derives from LMCache's, which is slow to import and may not be installed.
    if name == "PDBackend":
        from pdtransfer.integrations.lmcache.backend import PDBackend

        return PDBackend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
