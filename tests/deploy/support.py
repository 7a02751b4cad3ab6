"""Renders the chart with the real helm, and runs its containers' commands on this machine."""

import contextlib
import json
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import yaml

from tests.kit import WAIT_S, until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm" / "pdtransfer"
REQUIRED = {
    "model": "org/model",
    "engine.image": "engine",
    "proxy.image": "proxy",
    "secret.existingSecret": "ours",
}
EVERYTHING = {
    "cache": {"enabled": True, "ram": "16Mi", "disk": {"size": "64Mi", "claimSize": "1Gi"}},
    "monitoring": {"podMonitor": True, "prometheusRule": True, "dashboard": True},
}


def run(*command, **keywords):
    return subprocess.run(command, capture_output=True, text=True, **keywords)


def succeed(*command, **keywords):
    done = run(*command, **keywords)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def flags(values):
    return [f"--set-json={key}={json.dumps(value)}" for key, value in (REQUIRED | values).items()]


def render(values):
    """The objects of a release called llm, by kind and name."""
    text = succeed("helm", "template", "llm", CHART, "--namespace=serving", *flags(values))
    return {(x["kind"], x["metadata"]["name"]): x for x in yaml.safe_load_all(text) if x}


def pod(objects, component):
    kind = "StatefulSet" if component == "cache" else "Deployment"
    return objects[kind, f"llm-{component}"]["spec"]["template"]


def container(objects, component):
    (only,) = pod(objects, component)["spec"]["containers"]
    return only


def get(port, path):
    """The status and the body, or None while nothing listens."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}{path}", timeout=WAIT_S) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as reply:
        return reply.code, reply.read().decode()
    except urllib.error.URLError:
        return None


@contextlib.contextmanager
def serving(command, port, **keywords):
    """Runs a server until it answers on `port`. Afterwards it must exit 0 at SIGTERM."""
    with subprocess.Popen(command, **keywords) as process:
        try:
            until(lambda: process.poll() is not None or get(port, "/metrics"), "a server's start")
            assert process.poll() is None
            yield
            process.terminate()
            assert process.wait(WAIT_S) == 0
        finally:
            process.kill()
