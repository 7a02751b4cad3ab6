"""A vLLM that does not fit is refused in one sentence, as the connector is imported."""

import subprocess
import sys

import pytest

from pdtransfer import ConfigError
from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.connector import PDTransferConnector
from tests.kit import prompt
from tests.vllm.flows import waiting_for

SENTENCE = "PDTransferConnector supports vLLM 0.32 to 0.36, and vLLM"


def test_a_name_that_has_moved_stops_the_connector_and_not_the_plugin():
    code = """if True:
        import sys, vllm
        from pdtransfer.integrations.vllm import register
        vllm.__version__ = "0.99.0"
        register()
        print("registered")
        sys.modules["vllm.v1.metrics.cache_hit_source"] = None
        import pdtransfer.integrations.vllm.connector
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "registered" in run.stdout
    assert f"ConfigError: {SENTENCE} 0.99.0 does not fit" in run.stderr


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (compat.Request, "num_tokens", None),
        (compat.KVCacheManager, "evict_blocks", None),
        (compat.KVConnectorBase_V1, "handle_preemptions", None),
        (compat.KVConnectorBase_V1, "on_new_request", lambda self, request, more: None),
    ],
)
def test_what_would_fail_in_mid_request_is_found_first(monkeypatch, owner, name, value):
    if value:
        monkeypatch.setattr(owner, name, value)
    else:
        monkeypatch.delattr(owner, name)
    with pytest.raises(ConfigError, match=f"{SENTENCE}.*{name}"):
        compat.check_interface(PDTransferConnector)


def test_vllm_is_told_which_requests_may_load(engine, site):
    def may_load(engine, tokens, params=None):
        return engine.scheduler.connector.may_load_async(engine.add(tokens, params))

    decoder = engine(role="kv_consumer")
    assert may_load(decoder, prompt(0, 50), waiting_for("r"))
    assert not may_load(decoder, prompt(0, 50))
    assert not may_load(engine(role="kv_producer"), prompt(0, 50))
    caching = engine(role="kv_producer", settings=site.settings())
    assert may_load(caching, prompt(0, 50)) and not may_load(caching, prompt(0, 20))
