"""An engine's preStop hook: returns when vLLM is idle, or fails at the deadline.

Kubernetes sends SIGTERM after either. The chart passes this text to `python3 -c`, so the image
need not hold it.
"""

import argparse
import http.client
import re
import sys
import time
import urllib.request

VLLM = ("vllm:num_requests_running", "vllm:num_requests_waiting")
OURS = "pdtransfer_requests"  # absent until the engine's first step
SAMPLE = re.compile(r"^([\w:]+)(?:\{.*\})? (\S+)", re.MULTILINE)
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # whatever $http_proxy says


def reason_to_wait(port: int, timeout_s: float) -> str:
    """Empty if the engine is idle. Raises ConnectionRefusedError if nothing listens."""
    try:
        with DIRECT.open(f"http://127.0.0.1:{port}/metrics", timeout=timeout_s) as reply:
            samples = SAMPLE.findall(reply.read().decode())
    except (OSError, http.client.HTTPException) as error:
        if isinstance(getattr(error, "reason", None), ConnectionRefusedError):
            raise ConnectionRefusedError from None
        return f"/metrics failed: {error}"
    if missing := set(VLLM) - {name for name, _ in samples}:
        return f"/metrics lacks {min(missing)}"
    return ", ".join(f"{name} is {n}" for name, n in samples if name in (*VLLM, OURS) and float(n))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--settle", type=float, required=True)
    parser.add_argument("--timeout", type=float, required=True)
    parser.add_argument("--interval", type=float, default=1)
    options = parser.parse_args()

    settled = time.monotonic() + options.settle
    deadline = settled + options.timeout
    while True:
        now = time.monotonic()
        try:
            reason = reason_to_wait(options.port, min(5, max(1, deadline - now)))
        except ConnectionRefusedError:
            return  # It has died, or is still loading the model.
        # Until the proxy has seen it leave the service, an idle engine can get another request.
        if now >= settled and not reason:
            return
        if now >= deadline:
            sys.exit(f"not drained at the deadline: {reason}")
        time.sleep(options.interval)


if __name__ == "__main__":
    main()
