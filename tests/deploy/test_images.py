"""No image is built. The proxy's is acted out: its own commands, in a temporary root."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.deploy.support import ROOT, get, run, serving, succeed
from tests.kit import free_port


def instructions(name):
    text = (ROOT / "deploy" / "docker" / f"{name}.Dockerfile").read_text().replace("\\\n", "")
    return re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE)


@pytest.mark.parametrize("name", ["engine", "proxy"])
def test_what_is_copied_is_in_the_build_context(name):
    let_through = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = [x for word, rest in instructions(name) if word == "COPY" for x in rest.split()[:-1]]
    assert copied and set(copied) <= set(let_through)
    assert all((ROOT / source).exists() for source in copied)


def test_the_proxy_is_not_root():
    user = dict(instructions("proxy"))["USER"]
    assert int(user.partition(":")[0]) > 0  # runAsNonRoot accepts only a number


def test_the_proxy_installs_and_serves_without_torch_or_nixl(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    folder = tmp_path
    for word, rest in instructions("proxy"):
        rest = rest.replace("/opt/", f"{tmp_path}/opt/")
        if word == "WORKDIR":
            folder = tmp_path / rest.lstrip("/")
            folder.mkdir(exist_ok=True)
        elif word == "COPY":
            *sources, target = rest.split()
            for source in (ROOT / name for name in sources):
                if source.is_dir():
                    ignored = shutil.ignore_patterns("__pycache__", "*.so")
                    shutil.copytree(source, folder / target, ignore=ignored)
                else:
                    shutil.copy(source, folder / target)
        elif word == "RUN":
            succeed("sh", "-c", rest, cwd=folder, env=env)
        elif word == "ENV":
            name, _, value = rest.partition("=")
            env[name] = value.replace("$PATH", os.defpath)
        elif word == "ENTRYPOINT":
            entry = json.loads(rest)
        else:
            assert word in ("FROM", "USER", "EXPOSE", "CMD")
    inside = {"cwd": folder, "env": env}

    listed = json.loads(succeed("python", "-m", "pip", "list", "--format=json", **inside))
    names = [package["name"].lower() for package in listed]
    assert "pdtransfer" in names
    assert not [name for name in names if re.match("torch|nixl|nvidia", name)]

    port, nobody = free_port(), f"http://127.0.0.1:{free_port()}"
    options = [f"--port={port}", f"--decoder={nobody}", f"--otlp-endpoint={nobody}"]
    with serving([*entry, "proxy", *options], port, **inside):
        status, body = get(port, "/health")
        assert (status, json.loads(body)["decoders"]) == (503, 0)
    doctor = run(*entry, "doctor", f"--prefiller={nobody}", f"--decoder={nobody}", **inside)
    assert doctor.returncode == 1 and doctor.stderr.startswith("error: "), doctor.stderr
    assert succeed(*entry, "keygen", **inside).strip()
