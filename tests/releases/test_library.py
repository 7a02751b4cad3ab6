"""Today's code beside each release, in both directions, each in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.kit import CHUNK, MODEL
from tests.releases.build import RELEASES, ROOT, built

pytestmark = pytest.mark.timeout(900)

LENGTH = 15 * CHUNK + 5  # the whole pool, which today's receiver grants in two rounds
ALWAYS = {"pd_compression": "on"}  # which a release without the codec must never notice


@contextlib.contextmanager
def engine(folder, **options):
    command = [sys.executable, "-m", "tests.releases.engine", json.dumps(options)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "UCX_NET_DEVICES": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:

        def call(*words):
            print(json.dumps(words), file=process.stdin, flush=True)
            # NIXL logs to standard output.
            return next(json.loads(x[6:]) for x in process.stdout if x.startswith("reply "))

        try:
            assert call("describe")["file"] == str(folder / "pdtransfer" / "__init__.py")
            yield call
        finally:
            process.kill()


@pytest.fixture(scope="module", params=RELEASES)
def released(request):
    with engine(built(request.param), model=MODEL) as call:
        yield call


@pytest.fixture(scope="module")
def today():
    with engine(ROOT, model=MODEL, fingerprint={"weights": "a"}, settings=ALWAYS) as call:
        yield call


@pytest.mark.parametrize("lora", [None, "tuned"])
@pytest.mark.parametrize("flow", ["staged", "streamed", "held"])
@pytest.mark.parametrize("upgraded", ["sender", "receiver"])
def test_each_flow_moves_exact_bytes(released, today, upgraded, flow, lora):
    extras = {released: {"lora": lora}, today: {"lora": lora, "lora_digest": lora and "content"}}
    sender, receiver = (today, released) if upgraded == "sender" else (released, today)
    name = f"{upgraded} {flow} {lora}"
    spec = {"req_id": name, "flow": flow, "total_tokens": LENGTH}
    sources = [sender("describe")["source"]] if flow == "held" else []
    spec |= {} if sources else receiver("describe")["ports"]
    sender("send", spec, name, LENGTH, extras[sender])
    if flow == "staged":
        assert sender("sent") is None
    req_id = None if flow == "staged" else name
    assert receiver("load", req_id, sources, name, LENGTH, extras[receiver]) == [LENGTH, True]
    assert sender("sent") is None and not receiver("holds_pages")


def test_names_decide_beside_a_release_without_fingerprints(released):
    with engine(ROOT, model="another/name", fingerprint={"weights": "a"}) as today:
        for sender, receiver in [(today, released), (released, today)]:
            sender("send", {"req_id": "r"} | receiver("describe")["ports"], 0, LENGTH, {})
            assert sender("sent") == "incompatible"
