"""An engine's answer to `pd_describe`. docs/proxy.md has the contract."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pdtransfer.config import PDConfig
from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.orders import Greeting
from pdtransfer.integrations.vllm.settings import is_data_parallel
from pdtransfer.runtime.network import interfaces

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Describer:
    def __init__(self, vllm: VllmConfig, config: PDConfig, has_state: bool) -> None:
        self._config = config
        self._boot = uuid.uuid4().hex
        self._connections = 0
        self._features = ["batch", *["responses_by_rank"] * compat.RESPONSES_BY_RANK]
        self._features += ["stops_short"] * has_state
        has_own_url = vllm.parallel_config.data_parallel_external_lb
        self._shares_url = is_data_parallel(vllm) and not has_own_url

    def renew(self) -> None:
        """The engine computes other KV now, so a proxy must try its pairs again."""
        self._connections += 1

    def describe(self, ranks: Sequence[Greeting], params: Mapping[str, Any]) -> dict[str, Any]:
        role = self._config.pd_role
        if role == "cache":
            return {}
        ports = [each.ports for each in ranks]
        engine: dict[str, Any] = {
            "role": role,
            "boot": f"{self._boot}.{self._connections}",
            "ping_ports": [
                [x.receiver[0], x.receiver[2]] if x.receiver else x.sender for x in ports
            ],
            "features": self._features,
            "is_data_parallel": self._shares_url,
            "has_secret": bool(self._config.pd_secret),
        }
        if receivers := [x.receiver for x in ports if x.receiver]:
            names = "receiver_host", "receiver_init_port", "receiver_alloc_port"
            engine |= dict(zip(names, map(list, zip(*receivers, strict=True)), strict=True))
        if params.get("pd_links"):
            engine["link_bytes"] = interfaces.sent_bytes()
        return {"pd_engine": engine}
