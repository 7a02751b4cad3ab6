"""`pdtransfer demo`."""

from __future__ import annotations

import importlib.util
import re
from typing import Annotated

import typer

from pdtransfer.errors import ConfigError


def demo(
    model: Annotated[
        str, typer.Option(help="A Hugging Face model's name, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: Annotated[str | None, typer.Option(help="Instead of the built-in one.")] = None,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    serve: Annotated[bool, typer.Option("--serve", help="Stay up afterwards, for curl.")] = False,
) -> None:
    """Prefill in one process, decode in another, and compare with an undivided one."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise ConfigError(f"--device: {device!r}; write cpu or cuda")
    if prompt is not None and not prompt.strip():
        raise ConfigError("--prompt is empty; give some text, or leave the flag out")
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("the demo needs transformers; run: pip install 'transformers>=5'")
    from pdtransfer.demo.launcher import Demo
    from pdtransfer.demo.prompt import DEFAULT_PROMPT

    raise typer.Exit(
        Demo(
            model=model,
            prompt=prompt or DEFAULT_PROMPT,
            device=device,
            as_json=as_json,
            serve=serve,
        ).run()
    )
