"""Overrides from a config service that answers in LMCache's format."""

from __future__ import annotations

import json
import threading
import urllib.parse
import urllib.request
from concurrent.futures import Future
from typing import Any

from pdtransfer.config import keys
from pdtransfer.errors import ConfigError

DEADLINE_S = 5.0
_MAX_REPLY_BYTES = 1 << 20
# The service is not authenticated, so it may set only sizes and timeouts.
_ALLOWED = {
    "chunk_size",
    "max_local_cpu_size",
    "max_local_disk_size",
    "pd_buffer_size",
    "pd_layer_groups",
    "pd_max_prefill_len",
    "pd_max_waiting_requests",
    "pd_allocation_timeout_sec",
    "pd_lease_sec",
    "pd_progress_timeout_sec",
    "pd_quarantine_sec",
    "pd_shutdown_timeout_sec",
}


def fetch_overrides(url: str, app_id: str | None, local: dict[str, Any]) -> dict[str, Any]:
    """The service's parsed settings. Nothing but `app_id` is sent. Failure is a ConfigError."""
    reply: Future[Any] = Future()

    def ask() -> None:
        try:
            reply.set_result(_get(url, app_id))
        except Exception as error:
            reply.set_exception(error)

    # A socket's timeout bounds neither DNS nor a reply that trickles; a thread bounds both.
    thread = threading.Thread(target=ask, name="pdtransfer-config", daemon=True)
    thread.start()
    thread.join(DEADLINE_S)
    if not reply.done():
        raise ConfigError(f"no answer in {DEADLINE_S:g} s")
    if error := reply.exception():
        # Other messages may quote the URL, and with it a password or a token.
        raise ConfigError(str(error) if isinstance(error, OSError) else type(error).__name__)
    items = reply.result().get("configs") if isinstance(reply.result(), dict) else None
    if not isinstance(items, list) or not all(isinstance(i, dict) and "key" in i for i in items):
        raise ConfigError('expected {"configs": [{"key": ..., "value": ...}]}')

    overrides = {}
    for item in items:
        for key, value in keys.resolve([keys.Entry(item["key"], item.get("value"))]).items():
            if key not in _ALLOWED:
                keys.logger.warning("remote_config_url: %s can only be set locally", key)
            elif local.get(key) is None or str(item.get("override")).lower() != "false":
                overrides[key] = value
    return overrides


def _get(url: str, app_id: str | None) -> Any:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise OSError("the URL must begin with http:// or https://")
    if app_id:
        query = [parts.query, urllib.parse.urlencode({"appId": app_id})]
        parts = parts._replace(query="&".join(filter(None, query)))
    # Services written for LMCache expect a JSON body with these two members.
    body = json.dumps({"current_config": {}, "env_variables": {}}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(parts.geturl(), body, headers, method="GET")
    with urllib.request.urlopen(request, timeout=DEADLINE_S) as response:
        return json.loads(response.read(_MAX_REPLY_BYTES))
