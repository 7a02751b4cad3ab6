"""An engine's answer to `pd_describe`."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

from pdtransfer import contract
from pdtransfer.config import PDConfig
from pdtransfer.contract import EngineInfo
from pdtransfer.engine.orders import Greeting
from pdtransfer.engine.scheduler.identifier import Named
from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.settings import is_data_parallel
from pdtransfer.runtime.network import interfaces

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Describer:
    def __init__(self, vllm: VllmConfig, config: PDConfig, has_state: bool) -> None:
        self._config = config
        self._boot = uuid.uuid4().hex
        self._renewals = 0
        self._version: str | None = None
        self._features = [contract.HEEDS_BATCH, contract.RELAYS_HINTS]
        if compat.RESPONSES_BY_RANK:
            self._features.append(contract.RESPONSES_BY_RANK)
        if has_state:
            self._features.append(contract.STOPS_SHORT)
        has_own_url = vllm.parallel_config.data_parallel_external_lb
        self._shares_url = is_data_parallel(vllm) and not has_own_url

    def renew(self, named: Named) -> None:
        """The engine computes other KV now, so a proxy must try its pairs again."""
        self._renewals += 1
        self._version = sha256(repr(named.target_facts).encode()).hexdigest()[:16]

    def describe(
        self, ranks: Sequence[Greeting], *, sampling: str | None, with_links: bool
    ) -> EngineInfo | None:
        """Return None for an engine that only uses the cache, and so pairs with no other."""
        role = self._config.pd_role
        if role is None or role == "cache":
            return None
        engine = EngineInfo(
            role=role,
            boot=f"{self._boot}.{self._renewals}",
            version=self._version,
            features=self._features,
            is_data_parallel=self._shares_url,
            has_secret=bool(self._config.pd_secret),
            sampling=sampling,
            link_bytes=interfaces.sent_bytes() if with_links else None,
        )
        for rank in ranks:
            if rank.ports.receiver:
                host, init_port, alloc_port = rank.ports.receiver
                engine.receiver_host.append(host)
                engine.receiver_init_port.append(init_port)
                engine.receiver_alloc_port.append(alloc_port)
                engine.ping_ports.append((host, alloc_port))
            elif rank.ports.sender:
                engine.ping_ports.append(rank.ports.sender)
        return engine
