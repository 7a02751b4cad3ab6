import importlib.metadata
import json
import os
import select
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from pdtransfer.cli import app
from pdtransfer.demo.model import PagedModel
from pdtransfer.errors import ConfigError

DEMO = [sys.executable, "-m", "pdtransfer", "demo", "--json"]


def test_paged_steps_give_the_tokens_of_generate(tiny_model):
    model = PagedModel(tiny_model, "cpu")
    prompt = [token * 7 % 256 for token in range(100)]
    expected = model._model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)

    blocks = model.free_blocks[:7]

    def step(tokens, start):
        return int(model.step(tokens, start, blocks).argmax())

    model.poison(blocks)
    step(prompt[:41], 0)
    tokens = [*prompt, step(prompt, 41)]
    while len(tokens) < 108:
        tokens.append(step(tokens, len(tokens) - 1))
    assert tokens == expected[0].tolist() == prompt + model.reference(prompt, 8)

    # The comparison has teeth: the same blocks in another order give another answer.
    step(prompt[::-1], 0)
    assert [step(tokens[:n], n - 1) for n in range(100, 108)] != tokens[100:]


@pytest.mark.timeout(600)
def test_the_default_demo():
    result = subprocess.run(DEMO, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["identical"] and report["kernel"] == "cpp" and report["transfer_ms"] > 0
    assert report["loaded_tokens"] == report["prompt_tokens"] > 512
    assert report["bytes"] == report["prompt_tokens"] * 30 * 2 * 3 * 64 * 4
    assert "Marta" in result.stderr.rpartition("?")[2]


def test_serve_answers_until_ctrl_c_and_leaves_nothing(tiny_model):
    # The prompt is longer than both pools.
    command = [*DEMO, "--serve", "--model", tiny_model, "--prompt", "word " * 1000]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    with subprocess.Popen(command, start_new_session=True, **pipes) as demo:
        try:
            report = json.loads(demo.stdout.readline() or pytest.fail(demo.stderr.read()))
            assert report["identical"] and report["loaded_tokens"] == 5000
            url = next(line for line in demo.stderr if line.startswith("Serving on ")).split()[2]
            body = json.dumps({"prompt": "Hello", "max_tokens": 3}).encode()
            with urllib.request.urlopen(f"{url}/v1/completions", body, timeout=60) as response:
                assert json.load(response)["usage"]["completion_tokens"] == 3

            pids = Path(f"/proc/{demo.pid}/task/{demo.pid}/children").read_text().split()
            children = [os.pidfd_open(int(pid)) for pid in pids]
            os.killpg(demo.pid, signal.SIGINT)
            assert demo.wait(60) == 0
            assert len(children) == 3 and select.select(children, [], [], 0)[0] == children
        finally:
            demo.kill()


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (needed,) = [x for x in importlib.metadata.requires("pdtransfer") if '"demo"' in x]
    error = CliRunner().invoke(app, ["demo"]).exception
    assert f"pip install '{needed.partition(';')[0].strip()}'" in str(error)


def test_mistakes_name_their_flag(tiny_model, tmp_path):
    for flag, value in (("--device", "gpu"), ("--prompt", " ")):
        assert flag in str(CliRunner().invoke(app, ["demo", flag, value]).exception)
    with pytest.raises(ConfigError, match="--model"):
        PagedModel(str(tmp_path), "cpu")
    with pytest.raises(ConfigError, match="--device"):
        PagedModel(tiny_model, "cuda:99")
