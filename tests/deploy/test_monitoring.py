"""The alerts fire when they should, and whatever names a metric names one that exists."""

import json
import re
from pathlib import Path

import pytest
import yaml

from pdtransfer import metrics
from pdtransfer.cache.format.messages import CacheStats, TierStats
from pdtransfer.engine.scheduler.cache_link import CacheFigures
from pdtransfer.engine.scheduler.courier import FirstTokenFigures
from pdtransfer.proxy.metrics import Metrics
from tests.deploy.support import CHART, ROOT, succeed

FILES = CHART / "files"
AUTOSCALING = "../templates/autoscaling.yaml"
RULE_TESTS = Path(__file__).with_name("alerts_test.yaml")
RULES = [
    rule
    for group in yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
]
SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}


def named(prefix, *files):
    texts = [(FILES / file).read_text() for file in files]
    return {name for text in texts for name in re.findall(rf"\b{prefix}\w+", text)}


@pytest.fixture
def exported():
    """The names from each real collector."""
    server = CacheStats(TierStats(), TierStats(), remote=TierStats())
    cache = CacheFigures(loaded_tokens=0, failed_loads=0, server=server)
    families = [*metrics.families([]), *cache.families(), *Metrics().registry.collect()]
    families += FirstTokenFigures().families()
    return {x.name + suffix for x in families for suffix in SUFFIXES[x.type]}


@pytest.mark.parametrize("file", ["alerts.yaml", "dashboard.json", "drain.py", AUTOSCALING])
def test_our_metrics_exist(file, exported):
    names = named("pdtransfer_", file)
    assert names and not names - exported


def test_vllms_metrics_exist():
    """By the source of each vLLM that `make test-vllm` has fetched."""
    places = ["lib/*/site-packages", "official/*"]
    folders = [x for at in places for x in ROOT.glob(f".venv-vllm/{at}/vllm/v1/metrics")]
    if not folders:
        pytest.skip("needs the vLLM that `make test-vllm` installs")
    names = named("vllm:", "alerts.yaml", "dashboard.json", "drain.py")
    for folder in folders:
        source = "".join(path.read_text() for path in folder.rglob("*.py"))
        assert names and not names - set(re.findall(r'name="(vllm:\w+)"', source)), folder


def test_each_alert_fires_when_it_should():
    succeed("promtool", "test", "rules", RULE_TESTS)
    cases = [
        x
        for test in yaml.safe_load(RULE_TESTS.read_text())["tests"]
        for x in test["alert_rule_test"]
    ]
    assert {x["alertname"] for x in cases if x.get("exp_alerts")} == {x["alert"] for x in RULES}


def test_the_chart_narrows_the_rules_to_its_release(objects, tmp_path):
    spec = objects["PrometheusRule", "llm-alerts"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(spec))
    assert f"{len(RULES)} rules" in succeed("promtool", "check", "rules", tmp_path / "rules.yaml")
    for rule in (rule for group in spec["groups"] for rule in group["rules"]):
        ours = rule["expr"].count('{namespace="serving", job="llm"')
        assert ours == rule["expr"].count("pdtransfer_") > 0


def test_the_dashboards_queries_parse(objects, tmp_path):
    dashboard = json.loads(objects["ConfigMap", "llm-dashboard"]["data"]["pdtransfer.json"])
    queries = [x["expr"] for panel in dashboard["panels"] for x in panel.get("targets", [])]
    variables = {x["name"] for x in dashboard["templating"]["list"]} | {"__rate_interval"}
    assert queries and set(re.findall(r"\$(\w+)", " ".join(queries))) <= variables
    rules = [
        {"record": f"query{n}", "expr": query.replace("$__rate_interval", "1m")}
        for n, query in enumerate(queries)
    ]
    (tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "x", "rules": rules}]})
    )
    succeed("promtool", "check", "rules", tmp_path / "rules.yaml")
