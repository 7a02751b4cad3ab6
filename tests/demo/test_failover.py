"""Two prefillers and two decoders, real processes over real NIXL, lose one of each under load."""

import asyncio
import json
import multiprocessing
import random

import aiohttp
import pytest
import torch

from pdtransfer.demo import worker
from pdtransfer.demo.model import PagedModel
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.server import Proxy

CLIENTS, REQUESTS, TOKENS = 8, 96, 4


def serve(role, model, urls):
    torch.set_num_threads(1)
    worker.serve(role, model, "cpu", urls.send)


@pytest.fixture
def engines(tiny_model):
    """Forked from one process that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])
    processes, pipes = [], []
    try:
        for role in ("sender", "sender", "receiver", "receiver"):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(role, tiny_model, theirs), daemon=True)
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        yield processes, tuple(pipe.recv() for pipe in pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()


def test_killing_either_kind_fails_no_request_that_had_not_begun(engines, tiny_model):
    processes, urls = engines
    rng = random.Random(0)
    shared = rng.choices(range(256), k=300)
    prompts = [shared + rng.choices(range(256), k=rng.randint(1, 500)) for _ in range(REQUESTS)]
    victims = {REQUESTS // 4: processes[0], REQUESTS // 2: processes[2]}
    answers, broken = {}, {}

    async def client(session, url, queue):
        for index, prompt in queue:
            body = {"prompt": prompt, "max_tokens": TOKENS, "stream": True}
            async with session.post(url, json=body) as response:
                assert response.status == 200, await response.text()
                events = [json.loads(x[6:]) async for x in response.content if b"data: {" in x]
            tokens = [e["choices"][0]["token_ids"][0] for e in events if "choices" in e]
            (broken if "error" in events[-1] else answers)[index] = tokens
            if victim := victims.get(len(answers) + len(broken)):
                victim.kill()

    async def run():
        options = ProxyOptions(prefillers=urls[:2], decoders=urls[2:], port=0, health_interval=0.2)
        async with Proxy(options) as proxy, aiohttp.ClientSession() as session:
            await proxy.context.fleet.settle(proxy.context.fleet.roster.engines.values())
            while proxy.context.fleet.pairing.running:
                await proxy.context.fleet.await_canaries()
            base, queue = f"http://127.0.0.1:{proxy.port}", enumerate(prompts)
            url = f"{base}/v1/completions"
            await asyncio.gather(*(client(session, url, queue) for _ in range(CLIENTS)))
            async with session.get(f"{urls[3]}/demo/last") as last:
                record = await last.json()
            async with session.get(f"{base}/metrics") as metrics:
                return record, await metrics.text()

    last, metrics = asyncio.run(run())
    print(f"{len(answers)} whole, {len(broken)} broken in mid-stream\n{metrics}")
    model = PagedModel(tiny_model, "cpu")
    for index, tokens in (answers | broken).items():
        assert tokens and tokens == model.reference(prompts[index], TOKENS)[: len(tokens)]
    assert all(len(tokens) == TOKENS for tokens in answers.values())
    assert len(broken) <= CLIENTS
    assert 'stage="decode"' in metrics  # The kill met requests in flight.
    assert last["computed_tokens"] == 1  # And the survivors still transfer.
