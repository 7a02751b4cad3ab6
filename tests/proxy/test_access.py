"""Who may send the proxy reports, and whose key its clients use."""

import asyncio
import dataclasses

import pytest
from typer.testing import CliRunner

from pdtransfer.cli import app
from pdtransfer.diagnose import doctor
from pdtransfer.errors import ConfigError
from pdtransfer.proxy import lmcache_flags, server
from pdtransfer.proxy.fleet.address import EngineUrl
from pdtransfer.proxy.options import ProxyOptions
from tests import namespaces

needs_hosts = pytest.mark.skipif(not namespaces.ARE_AVAILABLE, reason="needs root and iproute2")


@needs_hosts
def test_a_report_port_that_others_can_reach_needs_a_secret_or_the_waiver():
    async def start(**options):
        decoders = ("http://127.0.0.1:1",)
        chosen = ProxyOptions(decoders=decoders, port=0, proxy_host="0.0.0.0", **options)
        async with server.Proxy(chosen) as proxy:
            return proxy.context.link.port

    with namespaces.own_network():
        with pytest.raises(ConfigError, match=r"--secret-file.*--trusted-network"):
            asyncio.run(start())
        assert asyncio.run(start(secret="a secret"))
        assert asyncio.run(start(trusted_network=True))


@pytest.mark.parametrize(
    ("flags", "variables", "is_waived"),
    [
        ([], {}, False),
        (["--trusted-network"], {}, True),
        ([], {"LMCACHE_PD_TRUSTED_NETWORK": "yes"}, True),
        ([], {"LMCACHE_PD_TRUSTED_NETWORK": "yes", "PDTRANSFER_PD_TRUSTED_NETWORK": "0"}, False),
    ],
)
def test_the_waiver_is_a_flag_or_the_engines_variable(monkeypatch, flags, variables, is_waived):
    started = []
    monkeypatch.setattr(server, "run", started.append)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    CliRunner().invoke(app, ["proxy", "--decoder", "http://127.0.0.1:1", *flags])
    assert [options.trusted_network for options in started] == [is_waived]
    assert lmcache_flags.parse(flags).trusted_network == is_waived


@needs_hosts
def test_doctor_opens_no_port_to_the_network_for_a_prefiller_on_its_own_host():
    with namespaces.two_hosts() as (near, far), near.visit():
        urls = [EngineUrl.parse(f"{host.address}:8100") for host in (near, far)]
        hosts = [asyncio.run(doctor._report_host(url)) for url in urls]
    assert hosts == ["127.0.0.1", near.address]


async def test_the_example_proxy_lends_its_key_only_under_a_flag(rig, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    engines = await rig.engines("sender", "receiver", api_key="k")
    for flags, status in (([], 401), (["--lend-api-key"], 200)):
        options = dataclasses.asdict(lmcache_flags.parse(flags))
        await rig.proxy(*engines, **{x: options[x] for x in ("api_key", "lend_api_key")})
        assert (await rig.ask()).status == status
