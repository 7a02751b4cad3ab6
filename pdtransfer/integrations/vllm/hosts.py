"""What the programs that run vLLM must be told of us: NVIDIA Dynamo, and Ray."""

from __future__ import annotations

import functools
import logging
import os
import sys
from typing import Any

from pdtransfer.integrations.vllm.hooks import CONNECTOR

log = logging.getLogger("pdtransfer.vllm")

_RAY_COPIES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
# Each host has its own value of these.
_OF_ONE_HOST = ("PDTRANSFER_PD_PEER_HOST", "PDTRANSFER_PD_ADVERTISED_HOST")


def pass_settings_to_ray() -> None:
    """vLLM gives an engine that Ray starts only the variables that it knows, or finds listed."""
    ours = {name for name in os.environ if name.startswith("PDTRANSFER_")}.difference(_OF_ONE_HOST)
    if ours:
        listed = filter(None, os.environ.get(_RAY_COPIES, "").split(","))
        os.environ[_RAY_COPIES] = ",".join(sorted(ours.union(listed)))


@functools.cache
def join_dynamo() -> None:
    """Dynamo serves only the connectors in its table, and shows only the metrics that it names."""
    main = sys.modules.get("dynamo.vllm.main")
    if main is None:
        return
    try:
        _add_protocol(sys.modules["dynamo.vllm.kv_connector_protocols"])
        _add_metrics(main)
    except (KeyError, AttributeError) as error:
        log.warning("this Dynamo may refuse %s, or hide its metrics: it lacks %s", CONNECTOR, error)


def _add_protocol(protocols: Any) -> None:
    class HeldFlow(protocols.NixlConnectorProtocol):  # type: ignore[misc]
        def decode_request_kv_transfer_params(self, prefill_response: Any) -> dict[str, Any]:
            """Dynamo's router fails a request with no params, as when nothing is held for it."""
            return super().decode_request_kv_transfer_params(prefill_response) or {}

    protocols.KV_CONNECTOR_PROTOCOLS.setdefault(CONNECTOR, HeldFlow)


def _add_metrics(main: Any) -> None:
    export = main.register_engine_metrics_callback

    @functools.wraps(export)
    def export_ours_too(*args: Any, **kwargs: Any) -> Any:
        prefixes = kwargs.get("metric_prefix_filters") or ()
        if "vllm:" in prefixes:
            kwargs["metric_prefix_filters"] = [*prefixes, "pdtransfer_"]
        return export(*args, **kwargs)

    main.register_engine_metrics_callback = export_ours_too
