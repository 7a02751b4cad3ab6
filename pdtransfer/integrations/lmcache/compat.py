"""All that we take from LMCache, and all that differs between its versions."""

from __future__ import annotations

import os
from importlib import import_module, util
from typing import Any, NoReturn

from pdtransfer.core.base import log
from pdtransfer.errors import ConfigError, PDError

_FIX = "pdtransfer works with LMCache 0.4.5 and 0.5.7: install one of them"

if util.find_spec("lmcache") is None:
    raise ConfigError(f"LMCache is not installed. {_FIX}")

# 0.5 moved the engine and its backends, and left the memory objects where they were.
_ROOT = "lmcache.inprocess.v1" if util.find_spec("lmcache.inprocess") else "lmcache.v1"
_STOCK = {"pd_backend": "PDBackend", "pd_backend_async": "PDBackendAsync"}


def _unrecognised(detail: object) -> ConfigError:
    return ConfigError(f"this LMCache's interface is not one that we know ({detail}). {_FIX}")


def _find(module: str, *names: str) -> Any:
    try:
        found = import_module(module)
        for name in names:
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise _unrecognised(error) from error
    return found


Backend: Any = _find(f"{_ROOT}.storage_backend.abstract_backend", "AllocatorBackendInterface")
Allocator: Any = _find("lmcache.v1.memory_management", "MemoryAllocatorInterface")
MemoryFormat: Any = _find("lmcache.v1.memory_management", "MemoryFormat")
MemoryObjMetadata: Any = _find("lmcache.v1.memory_management", "MemoryObjMetadata")
TensorMemoryObj: Any = _find("lmcache.v1.memory_management", "TensorMemoryObj")
_Builder = _find(f"{_ROOT}.cache_engine", "LMCacheEngineBuilder")
# An engine without this counts references by other rules than `remove_drops_reference` has.
_find(f"{_ROOT}.cache_engine", "LMCacheEngine", "_is_sync_pd_backend")
# keys.py wraps this method.
_find(f"{_ROOT}.token_database", "TokenDatabase", "_make_key_by_hash")


def replace_stock_backends(ours: Any) -> None:
    """The engine imports the class from its module each time that it builds one."""
    if ours.__abstractmethods__:
        raise _unrecognised(f"its backends need {', '.join(sorted(ours.__abstractmethods__))}")
    modules = {f"{_ROOT}.storage_backend.{module}": name for module, name in _STOCK.items()}
    for module, name in modules.items():
        _find(module, name)
    for module, name in modules.items():
        setattr(import_module(module), name, ours)


def manager_class() -> Any:
    """LMCache's connector for vLLM makes one of these, in the scheduler and in each worker."""
    return _find(f"{_ROOT}.manager", "LMCacheManager")


def vllms_config() -> Any:
    """Return the config that LMCache's connector for vLLM uses in this process."""
    module = f"{_ROOT.removesuffix('.v1')}.integration.vllm.utils"
    return _find(module, "lmcache_get_or_create_config")()


def is_under_vllm(metadata: Any) -> bool:
    return bool(metadata.engine_id)  # No other engine's adapter sets it.


def stop_engine(error: PDError) -> NoReturn:
    """LMCache swallows any Exception, and after a SystemExit its threads keep the process."""
    log.critical("pdtransfer cannot be LMCache's PD backend: %s", error)
    os._exit(1)


def remove_drops_reference(config: Any) -> bool:
    """Whether the engine leaves it to `remove` to let go of what it has read."""
    is_async_receiver = config.pd_role == "receiver" and config.pd_backend_mode == "async"
    return bool(config.enable_pd) and is_async_receiver


def first_rank_only(config: Any, metadata: Any) -> bool:
    """Whether one rank stores the KV and broadcasts it, as by default under MLA."""
    return bool(metadata.use_mla and config.get_extra_config_value("save_only_first_rank", True))


def store_stream(metadata: Any) -> Any:
    """Find the CUDA stream on which this engine packs, if we can. Backends are not told."""
    for engine in list(getattr(_Builder, "_instances", {}).values()):
        if engine.metadata is metadata:
            return getattr(engine.gpu_connector, "store_stream", None)
    return None
