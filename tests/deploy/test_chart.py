"""The rendered chart's flags and settings are ones that pdtransfer accepts."""

import base64
import json
import os
import sys
from types import SimpleNamespace

import pytest

from pdtransfer.config.store_address import StoreAddress
from pdtransfer.integrations.vllm.settings import read_config
from tests.deploy.support import (
    CHART,
    EVERYTHING,
    container,
    flags,
    get,
    pod,
    render,
    run,
    serving,
    succeed,
)
from tests.kit import free_port, until

SIDES = ["prefiller", "decoder"]
SCALED = {"autoscaling.enabled": True, "monitoring.podMonitor": True}


def flag(arguments, name):
    (value,) = [x.partition("=")[2] for x in arguments if x.startswith(f"{name}=")]
    return value


def localized(spec, tmp_path, swaps=()):
    """A container's command and variables, with temporary volumes, on loopback."""
    swaps = {**dict(swaps), "0.0.0.0": "127.0.0.1"}
    for mount in spec["volumeMounts"]:
        swaps[mount["mountPath"]] = str(tmp_path / mount["name"])
        (tmp_path / mount["name"]).mkdir()
    (tmp_path / "secret" / "secret").write_text("hunter2\n")

    def swap(text):
        for old, new in swaps.items():
            text = text.replace(old, new)
        return text

    env = {}
    for variable in spec["env"]:
        if "value" not in variable:
            assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}
        env[variable["name"]] = swap(variable.get("value", "127.0.0.2"))
    return [sys.executable, "-m", *spec["command"], *map(swap, spec["args"])], env


def test_lint():
    succeed("helm", "lint", "--strict", CHART, *flags(EVERYTHING))


@pytest.mark.parametrize(
    ("side", "role", "pool"), [("prefiller", "sender", 1 << 31), ("decoder", "receiver", 1 << 32)]
)
def test_the_connector_accepts_an_engines_settings(side, role, pool, tmp_path, monkeypatch, caplog):
    values = {
        "engine.settings": {"pd_buffer_size": "2GiB", "chunk_size": 128},
        "decoder.settings": {"pd_buffer_size": 1 << 32},
    }
    objects = render(EVERYTHING | values)
    command, env = localized(container(objects, side), tmp_path)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    transfer = json.loads(command[command.index("--kv-transfer-config") + 1])
    config = read_config(SimpleNamespace(**transfer))
    assert (config.pd_role, config.pd_buffer_size, config.chunk_size) == (role, pool, 128)
    assert (config.pd_peer_host, config.pd_secret) == ("127.0.0.2", "hunter2")
    assert transfer["kv_load_failure_policy"] == "recompute"
    name, port = config.pd_cache_address.split(":")
    assert objects["Service", name]["spec"]["ports"][0]["port"] == int(port)
    assert not caplog.text


def test_the_proxy_starts_and_follows_both_services(objects, tmp_path):
    spec, port = container(objects, "proxy"), free_port()
    swaps = {"--port=8000": f"--port={port}", "--proxy-port=7500": "--proxy-port=0"}
    engines = []
    for side in SIDES:
        service = objects["Service", f"llm-{side}"]["spec"]
        # Only so does a terminating pod leave the name.
        assert service["clusterIP"] == "None" and not service.get("publishNotReadyAddresses")
        name, engine = f"llm-{side}:{service['ports'][0]['port']}", free_port()
        assert flag(spec["args"], f"--{side}") == f"dns+http://{name}"
        swaps[name] = f"localhost:{engine}"
        engines.append(f'engine="http://127.0.0.1:{engine}"')
    command, env = localized(spec, tmp_path, swaps)
    with serving(command, port, env=os.environ | env):
        until(lambda: all(engine in get(port, "/metrics")[1] for engine in engines))
        assert get(port, spec["readinessProbe"]["httpGet"]["path"])[0] == 503
        assert get(port, spec["livenessProbe"]["httpGet"]["path"])[0] == 200


def test_the_cache_server_starts(objects, tmp_path):
    spec, port = container(objects, "cache"), free_port()
    swaps = {"--metrics-port=8000": f"--metrics-port={port}", ":7600": f":{free_port()}"}
    command, env = localized(spec, tmp_path, swaps)
    with serving(command, port, env=os.environ | env):
        status, page = get(port, spec["readinessProbe"]["httpGet"]["path"])
    assert status == 200 and 'pdtransfer_cache_capacity_bytes{tier="ram"} 1.6777216e+07' in page
    assert (tmp_path / "disk" / "FORMAT").exists()


def test_several_cache_servers_share_a_remote_tier():
    objects = render(EVERYTHING | {"cache.replicas": 3, "cache.remote": "master:50051?lend=64Gi"})
    address = StoreAddress.parse(flag(container(objects, "cache")["args"], "--remote"))
    assert (address.master, address.lend_bytes) == ("master:50051", 64 << 30)
    assert objects["StatefulSet", "llm-cache"]["spec"]["replicas"] == 3
    assert objects["Service", "llm-cache"]["spec"]["sessionAffinity"] == "ClientIP"


@pytest.mark.parametrize(
    ("component", "option"),
    [
        ("proxy", "--port"),
        ("prefiller", "--port"),
        ("decoder", "--port"),
        ("cache", "--metrics-port"),
    ],
)
def test_probes_and_scrapes_go_to_the_port_that_is_served(objects, component, option):
    spec = container(objects, component)
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    probes = [spec["startupProbe"], spec["readinessProbe"]]
    named = [(probe.get("httpGet") or probe["tcpSocket"])["port"] for probe in probes]
    named += [x["port"] for x in objects["PodMonitor", "llm-pods"]["spec"]["podMetricsEndpoints"]]
    assert {ports[name] for name in named} == {int(flag(spec["args"], option))}


def test_each_selector_finds_its_own_pods(objects):
    labels = {x: pod(objects, x)["metadata"]["labels"] for x in [*SIDES, "proxy", "cache"]}
    found = {}
    for (kind, name), each in objects.items():
        if selector := each.get("spec", {}).get("selector"):
            wanted = selector.get("matchLabels", selector).items()
            found[kind, name] = [x for x in labels if wanted <= labels[x].items()]
    assert found.pop(("PodMonitor", "llm-pods")) == list(labels)
    assert len(found) == 4 + 4 + 3  # services, workloads, budgets
    assert found == {(kind, name): [name.removeprefix("llm-")] for kind, name in found}


def test_the_grace_period_outlasts_the_drain():
    drain = {"settleSeconds": 100, "timeoutSeconds": 2_000_000}
    objects = render({"engine.drain": drain, "proxy.drain": drain})
    for component in [*SIDES, "proxy"]:
        spec = container(objects, component)
        hook = spec["lifecycle"]["preStop"]["exec"]["command"]
        if component == "proxy":
            waits = hook[1], flag(spec["args"], "--drain-timeout")
        else:
            waits = flag(hook, "--settle"), flag(hook, "--timeout")
            assert flag(hook, "--port") == flag(spec["args"], "--port")
        assert waits == ("100", "2000000")
        assert pod(objects, component)["spec"]["terminationGracePeriodSeconds"] > 2_000_100


def test_a_side_adds_to_the_common_values():
    own = {"args": ["--b"], "replicas": 0, "tensorParallelSize": 4}
    objects = render({"engine.args": ["--a"], "decoder": own})
    for side, replicas, gpus, last in (
        ("prefiller", 2, 1, ["--a"]),
        ("decoder", 0, 4, ["--a", "--b"]),
    ):
        spec = container(objects, side)
        assert objects["Deployment", f"llm-{side}"]["spec"]["replicas"] == replicas
        assert spec["resources"]["limits"]["nvidia.com/gpu"] == gpus
        assert flag(spec["args"], "--tensor-parallel-size") == str(gpus)
        assert spec["args"][-len(last) :] == last
    kinds = {kind for kind, _ in objects}
    assert kinds == {"Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy"}


def test_an_autoscaler_owns_each_sides_size_and_its_engines_still_drain():
    own = {"decoder": {"replicas": 3, "maxReplicas": 20}}
    by_hpa = render(SCALED | own)
    by_keda = render(
        SCALED
        | own
        | {"autoscaling": {"enabled": True, "kind": "keda", "prometheus": "http://p:9090"}}
    )
    for side, bounds in (("prefiller", (2, 8)), ("decoder", (3, 20))):
        name = f"llm-{side}"
        assert "replicas" not in by_hpa["Deployment", name]["spec"]
        assert container(by_hpa, side) == container(render({}), side)
        hpa = by_hpa["HorizontalPodAutoscaler", name]["spec"]
        keda = by_keda["ScaledObject", name]["spec"]
        assert hpa["scaleTargetRef"]["name"] == keda["scaleTargetRef"]["name"] == name
        assert (hpa["minReplicas"], hpa["maxReplicas"]) == bounds
        assert (keda["minReplicaCount"], keda["maxReplicaCount"]) == bounds
        assert hpa["behavior"] == keda["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
        selector = hpa["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]
        assert selector == {"job": "llm", "side": side}
        assert f'job="llm", side="{side}"' in keda["triggers"][0]["metadata"]["query"]


def test_only_a_pod_with_an_rdma_device_may_pin_memory():
    rdma = {"resources": {"limits": {"rdma/hca_shared_devices_a": 1}}}
    own = {"securityContext": {"runAsUser": 1000}}
    objects = render(
        EVERYTHING | {"decoder": rdma | own, "prefiller.resources.limits.memory": "1Gi"}
    )
    contexts = [container(objects, x)["securityContext"] for x in ("prefiller", "cache", "decoder")]
    assert contexts == [{}, {}, {"capabilities": {"add": ["IPC_LOCK"]}, "runAsUser": 1000}]


def test_every_pod_gets_the_secret(objects):
    made = render(EVERYTHING | {"secret.existingSecret": "", "secret.value": "hunter2"})
    assert base64.b64decode(made["Secret", "llm-secret"]["data"]["secret"]) == b"hunter2"
    for release, name in ((objects, "ours"), (made, "llm-secret")):
        for component in [*SIDES, "proxy", "cache"]:
            volume = {"name": "secret", "secret": {"secretName": name}}
            assert volume in pod(release, component)["spec"]["volumes"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"model": ""}, "set model"),
        ({"engine.image": ""}, "set engine.image"),
        ({"proxy.image": ""}, "set proxy.image"),
        ({"secret.existingSecret": ""}, "set one of secret"),
        ({"secret.value": "both"}, "set one of secret"),
        ({"decoder.replica": 3}, "replica"),
        ({"prefiller.replicas": -1}, "replicas"),
        ({"proxy.drain.timeoutSeconds": 0}, "timeoutSeconds"),
        ({"cache.ram": "lots"}, "ram"),
        ({"networkPolicy.clients": [{"matchLabels": {"app": "chat"}}]}, "matchLabels"),
        ({"cache.enabled": True, "cache.replicas": 2}, "cache.remote"),
        ({"cache.enabled": True, "cache.disk.size": "1Ti"}, "cache.disk.claimSize"),
        ({"decoder.args": ["--disable_log_stats"]}, "draining reads"),
        ({"engine.args": ["--port=9000"]}, "leave out --port"),
        ({"engine.args": ["-tp", "2"]}, "set tensorParallelSize"),
        ({"engine.settings.pd_secret": "x"}, "leave out pd_secret"),
        ({"engine.rollingUpdate.maxSurge": 0}, "cannot both be 0"),
        ({"proxy.args": ["--drain-timeout", "5"]}, "set proxy.drain.timeoutSeconds"),
        ({"autoscaling.enabled": True}, "autoscaling needs monitoring.podMonitor"),
        (SCALED | {"autoscaling.kind": "keda"}, "set autoscaling.prometheus"),
        (SCALED | {"decoder.replicas": 9}, "from 1 to maxReplicas"),
        (SCALED | {"prefiller.replicas": 0}, "from 1 to maxReplicas"),
        ({"monitoring.prometheusRule": True}, "needs monitoring.podMonitor"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_values_are_named(values, complaint):
    done = run("helm", "template", "llm", CHART, *flags(values))
    assert done.returncode and complaint in done.stderr
