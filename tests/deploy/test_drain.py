"""The chart's preStop command, as rendered, against a server that plays vLLM's /metrics."""

import contextlib
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from pdtransfer.metrics import families
from pdtransfer.stats import Stats
from tests.deploy.support import container, run
from tests.kit import WAIT_S, free_port, until


def page(running=0, waiting=0, transfers=(0, 0)):
    registry = CollectorRegistry()
    for name, value in (("running", running), ("waiting", waiting), ("waiting_by_reason", 7)):
        gauge = Gauge(f"vllm:num_requests_{name}", "", ["model_name"], registry=registry)
        gauge.labels('a "model} 9').set(value)
    ranks = [({"rank": str(n)}, Stats(active_requests=x)) for n, x in enumerate(transfers)]
    registry.register(type("Ours", (), {"collect": lambda _: families(ranks)})())
    return 200, generate_latest(registry)


@contextlib.contextmanager
def engine(*pages):
    """Answers with each page in turn, and then with the last for ever. None hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = pages[min(server.asked, len(pages) - 1)]
            server.asked += 1
            if answer:
                self.send_response(answer[0] if self.path == "/metrics" else 404)
                self.end_headers()
                self.wfile.write(answer[1])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def hook(objects):
    python, *rest = container(objects, "decoder")["lifecycle"]["preStop"]["exec"]["command"]
    assert python == "python3"

    def command(port, settle=0, timeout=WAIT_S):
        ours = f"--port={port} --settle={settle} --timeout={timeout} --interval=0.01"
        return [sys.executable, "-S", *rest, *ours.split()]  # -S: the standard library alone

    return command


def test_it_waits_for_each_kind_of_work_and_through_errors(hook):
    busy = page(running=2), page(waiting=1), page(transfers=(0, 1)), (500, b""), None
    with engine(*busy, page()) as server:
        done = run(*hook(server.server_port))
    assert (done.returncode, server.asked) == (0, len(busy) + 1), done.stderr


def test_an_engine_that_has_had_no_request_is_idle(hook):
    with engine(page(transfers=())) as server:
        assert (run(*hook(server.server_port)).returncode, server.asked) == (0, 1)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (page(running=3), "vllm:num_requests_running is 3.0"),
        (page(transfers=(1, 0)), "pdtransfer_requests is 1.0"),
        ((200, b"python_info 1.0\n"), "lacks vllm:num_requests_running"),
        ((503, b""), "503"),
    ],
    ids=["running", "transfer", "no metrics", "error"],
)
def test_at_the_deadline_it_says_what_is_left(hook, answer, reason):
    with engine(answer) as server:
        done = run(*hook(server.server_port, timeout=0.05))
    assert done.returncode == 1 and reason in done.stderr


def test_a_frozen_engine_does_not_outlast_the_deadline(hook):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as never_served:
        done = run(*hook(never_served.server_port, timeout=0), timeout=WAIT_S)
    assert done.returncode == 1 and "timed out" in done.stderr


def test_idle_does_not_count_until_the_proxy_has_had_time(hook):
    with engine(page()) as server:
        process = subprocess.Popen(hook(server.server_port, settle=3600))
        try:
            until(lambda: server.asked >= 3 or process.poll() is not None)
            assert process.poll() is None
        finally:
            process.kill()
            process.wait()


def test_it_does_not_wait_for_an_engine_that_is_not_listening(hook):
    assert run(*hook(free_port(), settle=3600), timeout=WAIT_S).returncode == 0
