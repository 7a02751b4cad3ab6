"""LMCache's connector, with the mends without which it stops vLLM 0.36, or loads nothing."""

from __future__ import annotations

from typing import Any

from lmcache.integration.vllm import lmcache_connector_v1 as stock

from pdtransfer.integrations.lmcache.mends import mend


class LMCacheConnectorV1Dynamic(stock.LMCacheConnectorV1Dynamic):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        mend(self._lmcache_engine)
