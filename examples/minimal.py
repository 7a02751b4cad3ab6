"""The shortest use of the API. The two sides would normally be two processes."""

import torch

from pdtransfer import PagedKV, PDConfig, Receiver, Sender, TransferSpec

config, dims = PDConfig(pd_buffer_size="64MiB"), "kv block token head dim"
prefilled = [torch.randn(2, 64, 16, 4, 64) for _ in range(8)]
empty = [torch.zeros_like(layer) for layer in prefilled]
tokens, ours, theirs = list(range(320)), list(range(20)), list(range(40, 60))

with (
    Sender(config, PagedKV(prefilled, dims), model="org/name") as sender,
    Receiver(config, PagedKV(empty, dims), model="org/name") as receiver,
):
    spec = TransferSpec("r1", receiver.host, [receiver.init_port], [receiver.alloc_port])
    sender.send(spec, tokens, ours).result()
    print(receiver.load(tokens, theirs).result(), "tokens loaded")

assert all(torch.equal(a[:, ours], b[:, theirs]) for a, b in zip(prefilled, empty, strict=True))
