import asyncio
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pdtransfer.errors import ConfigError
from pdtransfer.proxy import lmcache_flags
from pdtransfer.proxy.fleet import discovery
from pdtransfer.proxy.fleet.address import EngineUrl, facing_host
from pdtransfer.proxy.options import ProxyOptions

EXAMPLES = Path(__file__).parents[2] / "examples"


async def test_engines_change_sides_when_the_file_does(rig, tmp_path, caplog):
    one, two = await rig.engines("both", "both")
    path = tmp_path / "engines.yaml"
    path.write_text(f"prefillers: [{one.url}]\ndecoders: [{two.url}]")
    await rig.proxy(engines=path)
    await rig.ask()
    for content in (f"prefillers: [{two.url}]\ndecoders: [{one.url}]", "decoders: ["):
        path.write_text(content)
        await rig.context.fleet.refresh()
        await rig.ask()
    sent = ["disagg_spec" in body["kv_transfer_params"] for body in one.requests + two.requests]
    assert sent == [True, False, False, False, True, True]
    assert "keeping the engines known so far" in caplog.text


async def test_a_name_stands_for_each_of_its_addresses(rig, monkeypatch):
    answers = [["127.0.0.1", "127.0.0.2"], socket.gaierror(), ["127.0.0.2"]]

    async def resolve(name):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    assert await discovery.resolve("localhost") == ["127.0.0.1"]
    monkeypatch.setattr(discovery, "resolve", resolve)
    source = discovery.Discovery(ProxyOptions(decoders=("dns+http://decoders:8200",)))
    seen = [[address.url for address in (await source.engines())[1]] for _ in range(3)]
    both = ["http://127.0.0.1:8200", "http://127.0.0.2:8200"]
    assert seen == [both, both, both[1:]]


def test_addresses():
    assert EngineUrl.parse("host:8200/v1/").url == "http://host:8200"
    assert EngineUrl.parse("https://[::1]").url == "https://[::1]:443"
    assert EngineUrl.parse(f"host:1?config={EXAMPLES / 'decoder.yaml'}").ports == ((7300, 7400),)
    for bad in ("ftp://host", "host:port", "host:1?init_port=1", "h:1?init_port=1,2&alloc_port=3"):
        with pytest.raises(ConfigError, match=re.escape(bad)):
            EngineUrl.parse(bad)


@pytest.mark.parametrize(
    ("flags", "decoders"),
    [
        ("", [("localhost", 8200, ((8300, 8400),))]),
        (
            "--num-decoders 2 --model m --chunk-size 256",
            [("localhost", 8200, ((8300, 8400),)), ("localhost", 8201, ((8301, 8401),))],
        ),
        (
            "--decoder-host a,b --decoder-init-port 1,2 --decoder-alloc-port 3,4",
            [("a", 8200, ((1, 3), (2, 4))), ("b", 8200, ((1, 3), (2, 4)))],
        ),
    ],
)
def test_lmcache_flags(flags, decoders):
    addresses = map(EngineUrl.parse, lmcache_flags.parse(flags.split()).decoders)
    assert [(address.host, address.port, address.ports) for address in addresses] == decoders


def test_one_port_for_each_decoder_is_not_taken_for_ranks():
    flags = "--num-decoders 2 --decoder-init-port 7300,7301 --decoder-alloc-port 7400,7401"
    with pytest.raises(ConfigError, match="not one for each decoder"):
        discovery.Discovery(lmcache_flags.parse(flags.split()))


@pytest.mark.parametrize("script", [False, True], ids=["pdtransfer proxy", "disagg_proxy.py"])
async def test_sigterm_drains(rig, script):
    prefiller, decoder = await rig.engines("sender", "receiver", ours=not script)
    command = ["-m", "pdtransfer", "proxy", "--prefiller", prefiller.url, "--decoder", decoder.url]
    if script:
        command = [EXAMPLES / "disagg_proxy.py", "--proxy-port", 0, "--host", "127.0.0.1"]
        command += ["--prefiller-port", prefiller.port, "--decoder-port", decoder.port]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *map(str, command), "--port", "0", stderr=subprocess.PIPE
    )
    rig.stack.callback(lambda: process.returncode is None and process.kill())
    await process.stderr.readuntil(b"serving on ")
    rig.url = (await process.stderr.readuntil(b";")).decode()[:-1]
    assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()

    gate = asyncio.Event()
    decoder.after_first_event = gate.wait
    async with rig.post(stream=True) as response:
        process.send_signal(signal.SIGTERM)
        await process.stderr.readuntil(b"draining 1 requests")
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection("127.0.0.1", response.url.port)
        gate.set()
        assert (await response.read()).endswith(b"[DONE]\n\n")
    assert await process.wait() == 0
    assert len(prefiller.requests) == 1


async def test_a_wildcard_is_replaced_by_the_address_that_faces_the_engine(rig):
    (decoder,) = await rig.engines("receiver")
    assert await facing_host(EngineUrl.parse(decoder.url)) == "127.0.0.1"
