"""What the two scripts on real vLLM share: an engine, its requests, and the command line."""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import shlex
import signal
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import requests
from figures import Row, show
from servers import BIN, HOST, WAIT_S, Server, free_port

Params = dict[str, Any]  # a request's kv_transfer_params
OURS = "PDTransferConnector"
_random = random.Random(0)


class Engine(Server):
    """Serves the model with room for a prompt of `tokens`. `transfer` is its connector's config."""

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
    ) -> None:
        self._session, port = requests.Session(), free_port()
        failing = {"kv_load_failure_policy": "fail"}  # so that no recompute is timed as a transfer
        command = ["ip", "netns", "exec", namespace] if namespace else []
        command += [str(BIN / "vllm"), "serve", args.model, "--served-model-name", "m"]
        command += ["--host", host, "--port", str(port), "--max-model-len", str(tokens + 128)]
        command += ["--kv-transfer-config", json.dumps({**transfer, **failing})]
        command += [*shlex.split(args.vllm_flags), *flags]
        environment = {
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",  # connections outlast an engine's pauses
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        super().__init__(command, host, port, log, environment)

    def post(self, prompt: list[int], params: Params | None, *, stream: bool) -> requests.Response:
        """Ask for one token."""
        body = {"model": "m", "prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": stream}
        response = self._session.post(
            f"{self.url}/v1/completions",
            json=body | {"kv_transfer_params": params},
            stream=stream,
            timeout=WAIT_S,
        )
        if not response.ok:
            raise SystemExit(f"{self.log.stem} answered {response.status_code}: {response.text}")
        return response

    def complete(self, prompt: list[int], params: Params | None = None) -> Any:
        return self.post(prompt, params, stream=False).json()

    def ports(self) -> Params:
        """Where a decoder's ranks listen."""
        return self.complete([1], {"pd_describe": True})["kv_transfer_params"]["pd_engine"]


def streamed_params(ports: Params) -> tuple[Params, Params]:
    """The prefiller's and the decoder's, for one new request in the streamed flow."""
    req_id = uuid.uuid4().hex
    spec = {"req_id": req_id, "flow": "streamed", **ports}
    return {"disagg_spec": spec}, {"do_remote_prefill": True, "pd_req_id": req_id}


def new_prompt(tokens: int) -> list[int]:
    return [_random.randrange(100, 20_000) for _ in range(tokens)]


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--vllm-flags",
        default="--enforce-eager --dtype float32 --kv-cache-memory-bytes 536870912",
        help="for every engine (default: %(default)s)",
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
        args.json.write_text(json.dumps({"settings": settings, "rows": rows}, indent=2))
