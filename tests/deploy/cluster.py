"""The chart against Kubernetes' real API server. No pod runs. `make test-cluster` runs it."""

import os
import re
import subprocess

import pytest
import requests
import yaml

from tests.deploy.support import EVERYTHING, ROOT, render, succeed
from tests.kit import HOST, free_port, until
from tests.namespaces import own_network

pytestmark = pytest.mark.timeout(300)

TOKEN = os.urandom(16).hex()
LEVEL = "pod-security.kubernetes.io/enforce"
# Other projects define these kinds, and a plain cluster does not know them.
CUSTOM = {"PodMonitor", "PrometheusRule", "ScaledObject"}
RDMA = {"engine.resources.limits": {"rdma/hca_shared_devices_a": 1}}
SCALED = {"autoscaling.enabled": True, "monitoring.podMonitor": True}


def in_the_manual():
    for page in ("deployment.md", "fleet.md"):
        for block in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
            if "decoders" not in (values := yaml.safe_load(block)):
                yield values


VALUES = [
    {},
    *in_the_manual(),
    EVERYTHING,
    SCALED,
    {"cache": {"enabled": True, "replicas": 2, "remote": "mooncake:50051?lend=64Gi"}},
    {"secret.existingSecret": "", "secret.value": "hunter2"},
    {"engine.env": [{"name": "VLLM_API_KEY", "value": "k"}]},
    {"engine.rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
    {"networkPolicy.clients": [{"podSelector": {"matchLabels": {"app": "chat"}}}]},
]


class Cluster:
    def __init__(self, port, authority):
        self._url, self._authority = f"https://{HOST}:{port}", authority

    def call(self, method, path, **options):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        options |= {"headers": headers, "verify": self._authority, "timeout": 60}
        return requests.request(method, self._url + path, **options)

    def is_ready(self):
        try:
            return self._authority.exists() and self.call("GET", "/readyz").ok
        except (requests.RequestException, OSError):
            return False

    def namespace(self, level):
        name = f"{level}-{os.urandom(4).hex()}"
        namespace = {"metadata": {"name": name, "labels": {LEVEL: level}}}
        assert self.call("POST", "/api/v1/namespaces", json=namespace).ok
        self.create(
            name, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        )
        return name

    def create(self, namespace, item):
        group = "api" if item["apiVersion"] == "v1" else "apis"
        plural = re.sub("y$", "ie", item["kind"].lower()) + "s"
        path = f"/{group}/{item['apiVersion']}/namespaces/{namespace}/{plural}"
        return self.call("POST", path, json=item, params={"fieldValidation": "Strict"})

    def refusals(self, namespace, values):
        """Create a release's objects, and a pod of each workload, as its controller would."""
        items = [item for item in render(values).values() if item["kind"] not in CUSTOM]
        items += [pod_of(item) for item in items if "template" in item.get("spec", ())]
        replies = [self.create(namespace, item) for item in items]
        return [reply.json()["message"] for reply in replies if not reply.ok]


def pod_of(workload):
    template = workload["spec"]["template"]
    claims = [each["metadata"]["name"] for each in workload["spec"].get("volumeClaimTemplates", ())]
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": template["metadata"] | {"name": workload["metadata"]["name"]},
        "spec": template["spec"] | {"volumes": template["spec"]["volumes"] + volumes},
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    port, store = free_port(), f"http://{HOST}:{free_port()}"
    (folder / "tokens").write_text(f"{TOKEN},admin,admin,system:masters\n")
    succeed("openssl", "genrsa", "-out", folder / "key", "2048")
    etcd = ["etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    server = f"""kube-apiserver --etcd-servers={store} --bind-address={HOST} --secure-port={port}
        --advertise-address=192.0.2.1 --endpoint-reconciler-type=none --cert-dir=certificates
        --token-auth-file=tokens --service-cluster-ip-range=10.0.0.0/16
        --service-account-issuer=tests --service-account-key-file=key
        --service-account-signing-key-file=key""".split()
    with own_network(), (folder / "log").open("w") as log:
        processes = [
            subprocess.Popen(x, cwd=folder, stdout=log, stderr=log) for x in (etcd, server)
        ]
        try:
            cluster = Cluster(port, folder / "certificates" / "apiserver.crt")
            until(cluster.is_ready, f"the API server, whose log is {log.name},", 120)
            yield cluster
        finally:
            for process in processes:
                process.kill()
                process.wait()


@pytest.mark.parametrize("values", VALUES, ids=" ".join)
def test_the_baseline_level_admits_each_documented_set_of_values(cluster, values):
    assert cluster.refusals(cluster.namespace("baseline"), values) == []


def test_only_engines_with_rdma_need_more(cluster):
    refusals = cluster.refusals(cluster.namespace("baseline"), RDMA)
    assert len(refusals) == 2 and all("IPC_LOCK" in each for each in refusals)
    assert cluster.refusals(cluster.namespace("privileged"), RDMA) == []
