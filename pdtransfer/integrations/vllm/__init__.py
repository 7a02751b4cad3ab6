"""vLLM's plugin. It runs in each of vLLM's processes, so it imports nothing of weight."""

from __future__ import annotations

import contextlib
import os
from importlib import import_module

from pdtransfer.config import keys
from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import hooks, hosts


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    name = hooks.CONNECTOR
    with contextlib.suppress(ValueError):  # vLLM may load its plugins twice in one process.
        KVConnectorFactory.register_connector(name, f"{__name__}.connector", name)
    # In a vLLM that does not fit, only an engine that uses the connector should fail, and it does.
    with contextlib.suppress(ImportError, ConfigError):
        hooks.install()
    hosts.join_dynamo()
    hosts.pass_settings_to_ray()
    if keys.parse("enable_pd", os.environ.get("PDTRANSFER_LMCACHE"), "$PDTRANSFER_LMCACHE"):
        import_module("pdtransfer.integrations.lmcache").register()
