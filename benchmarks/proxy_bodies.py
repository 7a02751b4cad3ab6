"""What a body of each shape costs the proxy in memory, and other clients in waiting.

    python benchmarks/proxy_bodies.py [--mib 64]

Each body goes through a new proxy to engines that read it and do not parse it, while another
client asks for /health without a pause.
"""

from __future__ import annotations

import argparse
import http.client
import json
import multiprocessing
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from proxy_rig import Engines, on_core
from rich.console import Console
from rich.table import Table
from servers import HOST, free_port

# A route, and the body's start, repeated middle and end.
SHAPES = {
    "text": ("completions", b'{"prompt":"', b"word ", b'"}'),
    "escapes": ("completions", b'{"prompt":"', b"\\ud83d\\ude00NaN Infinity\\uD83D", b'"}'),
    "token ids": ("completions", b'{"prompt":[', b"1,", b"1]}"),
    "empty prompts": ("completions", b'{"prompt":[', b"[],", b"[]]}"),
    "messages": ("chat/completions", b'{"messages":[', b'{"role":"user","content":"a"},', b"{}]}"),
    "parts": ("chat/completions", b'{"messages":[{"content":[', b"1,", b"1]}]}"),
    "empty objects": ("messages", b'{"messages":[', b"{},", b"{}]}"),
    "an image": ("responses", b'{"input":[{"image_url":"data:image/png;base64,', b"A", b'"}]}'),
    "keys": ("completions", b'{"prompt":"a","logit_bias":{', b'"1":1,', b'"1":1}}'),
    "fields": ("completions", b"{", b'"a":1,', b'"a":1}'),
    "nesting": ("completions", b'{"prompt":', b"[", b"}"),
    "spaces": ("completions", b'{"prompt":"a"', b" ", b',"kv_transfer_params":{}}'),
}


def run_engines(ports: list[int]) -> None:
    engines = Engines(ports)

    async def answer(request: web.Request) -> web.StreamResponse:
        if request.method == "POST" and "X-Request-Id" not in request.headers:
            return await engines.complete(request)  # It is one of the proxy's own requests.
        async for _ in request.content.iter_any():
            pass
        return web.json_response({})

    app = web.Application()
    app.router.add_route("*", "/{any:.*}", answer)
    sockets = [socket.create_server((HOST, port)) for port in ports]
    web.run_app(app, sock=sockets, print=None, handler_cancellation=True)


def call(port: int, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection(HOST, port, timeout=120)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def peak_bytes(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def measure(engine_ports: list[int], route: str, body: bytes) -> tuple[int, float, float]:
    """Return the status, the memory as a multiple of the body, and the longest wait in seconds."""
    port = free_port()
    prefiller, decoder = (f"{HOST}:{each}" for each in engine_ports)
    command = [sys.executable, "-m", "pdtransfer", "proxy", "--port", port, "--log-level", "error"]
    command += ["--prefiller", prefiller, "--decoder", decoder]
    with on_core(0, command) as pid, ThreadPoolExecutor(1) as pool:
        for _ in range(600):
            with suppress(OSError):
                if json.loads(call(port, "GET", "/health")[1])["prefillers"]:
                    break
            time.sleep(0.1)
        before = peak_bytes(pid)
        longest = 0.0
        answer = pool.submit(call, port, "POST", f"/v1/{route}", body)
        while not answer.done():
            start = time.perf_counter()
            call(port, "GET", "/health")
            longest = max(longest, time.perf_counter() - start)
        return answer.result()[0], (peak_bytes(pid) - before) / len(body), longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=float, default=64)
    size = int(parser.parse_args().mib * 2**20)
    ports = [free_port(), free_port()]
    multiprocessing.Process(target=run_engines, args=(ports,), daemon=True).start()
    table = Table("", "status", "memory, in bodies", "longest wait, s")
    for name, (route, start, middle, end) in SHAPES.items():
        body = start + middle * ((size - len(start + end)) // len(middle)) + end
        status, memory, longest = measure(ports, route, body)
        table.add_row(name, str(status), f"{memory:.1f}", f"{longest:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
