"""What the scripts on real vLLM share: an engine, its requests, and the command line."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import random
import shlex
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import requests
from figures import Row, show
from servers import HOST, WAIT_S, Server, free_port

Params = dict[str, Any]  # a request's kv_transfer_params
OURS = "PDTransferConnector"
TRANSFERRED = "vllm:external_prefix_cache_hits_total"
CPU_FLAGS = "--enforce-eager --dtype float32 --kv-cache-memory-bytes 536870912"
_random = random.Random(0)


class Api(Server):
    """An engine, or a proxy in front of some."""

    @functools.cached_property
    def _session(self) -> requests.Session:
        return requests.Session()

    def post(
        self, prompt: list[int], params: Params | None, *, stream: bool, name: str = ""
    ) -> requests.Response:
        """Ask for one token. `name` is the request's id."""
        body = {"model": "m", "prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": stream}
        response = self._session.post(
            f"{self.url}/v1/completions",
            data=msgspec.json.encode(body | {"kv_transfer_params": params}),
            headers={"Content-Type": "application/json", "X-Request-Id": name or uuid.uuid4().hex},
            stream=stream,
            timeout=WAIT_S,
        )
        if not response.ok:
            raise SystemExit(f"{self.log.stem} answered {response.status_code}: {response.text}")
        return response

    def complete(self, prompt: list[int], params: Params | None = None, name: str = "") -> Any:
        return self.post(prompt, params, stream=False, name=name).json()

    def first_token(self, prompt: list[int], params: Params | None = None, name: str = "") -> float:
        """When it came."""
        with self.post(prompt, params, stream=True, name=name) as response:
            events = (line for line in response.iter_lines(None) if line.startswith(b"data:"))
            first, at = next(events), time.perf_counter()
            list(events)
        if b'"choices"' not in first:
            raise SystemExit(f"{self.log.stem} answered {first!r}")
        return at


class Engine(Api):
    """Serves the model with room for a prompt of `tokens`. `transfer` is its connector's config.
    In the folder `cwd`, it takes the pdtransfer that lies there."""

    def __init__(
        self,
        args: argparse.Namespace,
        tokens: int,
        transfer: Mapping[str, Any],
        log: Path,
        *,
        host: str = HOST,
        namespace: str | None = None,
        flags: Sequence[str] = (),
        cwd: Path | None = None,
    ) -> None:
        port, self.nixl_port = free_port(), free_port()
        failing = {"kv_load_failure_policy": "fail"}  # so that no recompute is timed as a transfer
        command = ["ip", "netns", "exec", namespace] if namespace else []
        command += [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", args.model]
        command += ["--served-model-name", "m", "--host", host, "--port", str(port)]
        command += ["--max-model-len", str(tokens + 128)]
        command += ["--kv-transfer-config", json.dumps({**transfer, **failing})]
        command += [*shlex.split(args.vllm_flags), *flags]
        environment = {
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",  # connections outlast an engine's pauses
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.nixl_port),
        }
        if transfer["kv_connector"] != OURS:
            environment["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"  # which NIXL's connectors demand
        super().__init__(command, host, port, log, environment, cwd)

    def ports(self) -> Params:
        """Where a decoder's ranks listen."""
        return self.complete([1], {"pd_describe": True})["kv_transfer_params"]["pd_engine"]


def streamed_params(ports: Params) -> tuple[Params, Params]:
    """The prefiller's and the decoder's, for one new request in the streamed flow."""
    req_id = uuid.uuid4().hex
    spec = {"req_id": req_id, "flow": "streamed", **ports}
    return {"disagg_spec": spec}, {"do_remote_prefill": True, "pd_req_id": req_id}


def new_prompt(tokens: int) -> list[int]:
    return [_random.randrange(100, 8000) for _ in range(tokens)]


def new_parser(description: str | None, flags: str = CPU_FLAGS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--vllm-flags", default=flags, help="for every engine (default: %(default)s)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    return parser


def run(
    args: argparse.Namespace,
    measure: Callable[[argparse.Namespace, contextlib.ExitStack], Iterable[Row]],
) -> None:
    """Show the rows and save them. The servers on the stack are closed even after a SIGTERM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as stack:
        rows = list(measure(args, stack))
    show(args.model, [{name: x for name, x in row.items() if name != "times_ms"} for row in rows])
    if args.json:
        settings = {name: value for name, value in vars(args).items() if name != "json"}
        args.json.write_text(
            json.dumps({"settings": settings, "rows": rows}, indent=2, default=str)
        )
