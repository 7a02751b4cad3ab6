"""A send follows the work that is on the caller's CUDA stream."""

import torch

from pdtransfer import Receiver, Sender
from tests.kit import CHUNK, MODEL, WAIT_S, Cache, config, prompt, spec_for, until
from tests.memory.support import needs_gpu
from tests.memory.test_gpu_order import held


@needs_gpu
def test_nothing_is_packed_before_the_engine_has_computed_it():
    source, target, engine = Cache(device="cuda"), Cache(device="cuda"), torch.cuda.Stream()
    prompts = {name: prompt(name, 2 * CHUNK) for name in ("warm", "slow", "quick")}
    ids = {name: source.fill(tokens) for name, tokens in prompts.items()}
    computed = source.memory.clone()
    source.poison(ids["slow"])
    with (
        Sender(config(), source.kv, MODEL) as sender,
        Receiver(config(), target.kv, MODEL) as receiver,
    ):

        def send(name):
            return sender.send(spec_for(name, receiver), prompts[name], ids[name])

        send("warm").result(WAIT_S)  # first launches wait for the device, which a gate would stop
        with held(engine):
            with torch.cuda.stream(engine):
                source.memory.copy_(computed)
                slow = send("slow")
            until(lambda: receiver.stats().filling_pages or slow.done())
            # Once a later request is granted, a pack that did not wait has been launched.
            quick = send("quick")
            until(lambda: sum(sender.stats().latency["alloc"].counts) == 3)
        slow.result(WAIT_S)
        quick.result(WAIT_S)
        blocks = target.take(prompts["slow"])
        assert receiver.load(prompts["slow"], blocks).result(WAIT_S) == 2 * CHUNK
        assert target.holds(prompts["slow"], blocks)
