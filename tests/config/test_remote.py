import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pdtransfer.config import PDConfig, remote


@pytest.fixture
def service():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            server.seen = f"{self.path} {self.headers} {body}"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(server.reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/config"
        server.timeout = 30
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield server


def test_overrides_arrive_and_nothing_private_leaves(service, write, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "from-the-environment")
    service.reply = {
        "configs": [
            {"key": "chunk_size", "value": "64", "override": True},
            {"key": "pd_lease_sec", "value": "9", "override": False},
            {"key": "pd_layer_groups", "value": "2", "override": False},
            {"key": "pd_secret", "value": "theirs"},
        ]
    }
    path = write(
        f"remote_config_url: {service.url}\napp_id: chat\n"
        "chunk_size: 8\npd_lease_sec: 3\npd_secret: hunter2"
    )
    assert PDConfig.load(path) == PDConfig(
        chunk_size=64, pd_lease_sec=3, pd_layer_groups=2, pd_secret="hunter2"
    )
    assert service.seen.startswith("/config?appId=chat ")
    assert "hunter2" not in service.seen and "from-the-environment" not in service.seen


def test_the_service_sets_only_sizes_and_timeouts(service, caplog):
    allowed = {"pd_buffer_size": "4GiB", "pd_allocation_timeout_sec": "5"}
    refused = {
        "pd_cache_address": "cache.invalid:7600",
        "pd_cache_migrate": "true",
        "pd_model_id": "any",
        "pd_trusted_network": "true",
        "nixl_peer_host": "0.0.0.0",
        "pd_advertised_host": "other.invalid",
        "pd_proxy_host": "proxy.invalid",
        "pd_proxy_port": "7500",
        "pd_role": "both",
        "local_cpu": "true",
        "local_disk": "/elsewhere",
    }
    service.reply = {"configs": [{"key": k, "value": v} for k, v in (allowed | refused).items()]}
    assert PDConfig.load(remote_config_url=service.url) == PDConfig(**allowed)
    assert caplog.text.count("can only be set locally") == len(refused)


@pytest.mark.parametrize(
    "reply", ["text", {"configs": [1]}, {"configs": [{"key": "chunk_size", "value": "many"}]}]
)
def test_a_bad_reply_keeps_the_local_settings(service, write, caplog, reply):
    service.reply = reply
    assert PDConfig.load(write(f"remote_config_url: {service.url}\nchunk_size: 8")).chunk_size == 8
    assert "keeping the local settings" in caplog.text


def test_a_silent_service_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(remote, "DEADLINE_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert PDConfig.load(remote_config_url=url) == PDConfig()
    assert "keeping the local settings" in caplog.text
