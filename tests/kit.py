"""KV caches whose every byte can be predicted, and other things that many tests need."""

import os
import random
import socket
import threading
import time

import msgspec
import torch
import zmq

from pdtransfer import PagedKV, PagedState, PDConfig, TransferSpec

HOST = "127.0.0.1"
MODEL = "org/model"
CHUNK, BLOCK, LAYERS, HEADS, DIM = 32, 8, 4, 4, 8
CHUNK_BYTES = CHUNK * LAYERS * HEADS * 2 * DIM * 2
POISON = -21846
WAIT_S = 30
# Where there is a GPU, NIXL will not start without a transport that reaches its memory.
TCP_ONLY = {"UCX_TLS": "tcp,cuda_copy" if os.path.exists("/dev/nvidiactl") else "tcp"}


def prompt(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(50_000) for _ in range(length)]


def true_kv(tokens, layer_ids, head_ids, width):
    """int16 [layer, token, head, width]. Like real KV, a token's depends on all before it."""
    ids = torch.tensor(tokens, dtype=torch.int64)
    history = ((ids + 1) * torch.arange(1, len(tokens) + 1)).cumsum(0) * 2654435761 % 1000003
    layer = torch.tensor(list(layer_ids)).view(-1, 1, 1, 1) * 7919
    head = torch.tensor(list(head_ids)).view(1, 1, -1, 1) * 104729
    mixed = (history.view(1, -1, 1, 1) + layer + head) * (2 * torch.arange(width) + 3)
    return (mixed % 30011).to(torch.int16)


class Cache:
    """A poisoned paged cache with shuffled blocks, for some layers and heads of a model."""

    def __init__(
        self,
        blocks=256,
        *,
        layer_ids=range(LAYERS),
        head_ids=range(HEADS),
        block=BLOCK,
        dim=DIM,
        dims="kv block token head dim",
        device="cpu",
        **options,
    ):
        self.layer_ids, self.head_ids, self.block = list(layer_ids), list(head_ids), block
        self.width = 2 * dim
        sizes = {"kv": 2, "block": blocks, "token": block, "head": len(self.head_ids)}
        names = dims.split()
        sizes["dim"] = dim if "kv" in names else 2 * dim
        shape = [len(self.layer_ids), *(sizes[name] for name in names)]
        self.memory = view = torch.full(shape, POISON, dtype=torch.int16, device=device)
        layers = list(self.memory.view(torch.bfloat16))
        self.kv = PagedKV(layers, dims=dims, layer_ids=self.layer_ids, **options)
        for name in ("kv", "head"):
            if name not in names:
                view, names = view.unsqueeze(-1), [*names, name]
        order = [1 + names.index(name) for name in ("block", "token", "head", "kv", "dim")]
        self._cells = view.permute(0, *order)
        self._free = random.Random(blocks).sample(range(blocks), blocks)

    def take(self, tokens):
        """Poisoned blocks for these tokens. The least recently taken are used again."""
        count = -(-len(tokens) // self.block)
        assert count <= len(self._free)
        ids, self._free = self._free[:count], self._free[count:] + self._free[:count]
        self.poison(ids)
        return ids

    def poison(self, ids):
        self._cells[:, ids] = POISON

    def fill(self, tokens, ids=None):
        ids = self.take(tokens) if ids is None else ids
        where = self._where(ids, len(tokens))
        values = self._truth(tokens).to(self.memory.device)
        self._cells[where] = values.view(*values.shape[:3], *self._cells.shape[-2:])
        return ids

    def holds(self, tokens, ids, start=0):
        return torch.equal(self._read(ids, len(tokens))[:, start:], self._truth(tokens)[:, start:])

    def untouched(self, ids):
        return bool((self._cells[:, ids] == POISON).all())

    def _read(self, ids, count):
        return self._cells[self._where(ids, count)].flatten(-2).cpu()

    def _truth(self, tokens):
        return true_kv(tokens, self.layer_ids, self.head_ids, self.width)

    def _where(self, ids, count):
        position = torch.arange(count)
        blocks = torch.tensor(ids, dtype=torch.int64)[position // self.block]
        return slice(None), blocks, position % self.block


class Compressible(Cache):
    """Its values lie close together, as real KV's do. From a NOISE token on they are spread out."""

    NOISE, CHUNK_BYTES = 50_000, 4 * CHUNK_BYTES

    def __init__(self, blocks=256, **options):
        super().__init__(blocks, dim=4 * DIM, **options)

    def _truth(self, tokens):
        spread = super()._truth(tokens)
        close = torch.where(spread % 61 == 0, spread, 0x3E00 + spread % 0x200)
        is_noise = (torch.tensor(tokens, dtype=torch.int64) == self.NOISE).cumsum(0) > 0
        return torch.where(is_noise.view(1, -1, 1, 1), spread, close)


class State:
    """One recurrent state of some layers and heads, in poisoned blocks. It serves as a Cache."""

    def __init__(
        self,
        name,
        rows,
        width,
        *,
        layer_ids,
        head_ids=range(HEADS),
        dims="block head row dim",
        dtype=torch.float32,
        device="cpu",
        **options,
    ):
        self._ids, self._shape = (list(layer_ids), list(head_ids)), (rows, width)
        sizes = {"block": 64, "head": len(head_ids), "row": rows, "dim": width}
        names = dims.split()
        shape = len(layer_ids), *map(sizes.get, names)
        self.memory = torch.full(shape, -1, dtype=dtype, device=device)
        self._cells = self.memory.permute(0, *(1 + names.index(axis) for axis in sizes))
        self.kv = PagedState(list(self.memory), dims, name, layer_ids=layer_ids, **options)
        self._taken = 0

    def take(self, tokens):
        """A block of its own for each layer."""
        layers = range(len(self.memory))
        self._taken += 1
        ids = [(5 * self._taken + layer) % 64 for layer in layers]
        self._cells[layers, ids] = -1
        return ids

    def fill(self, tokens, ids=None):
        ids = ids or self.take(tokens)
        self._cells[range(len(ids)), ids] = self._truth(tokens).to(self.memory.device)
        return ids

    def holds(self, tokens, ids, start=0):
        return torch.equal(self._cells[range(len(ids)), ids].cpu(), self._truth(tokens))

    def _truth(self, tokens):
        rows, width = self._shape
        last = true_kv([hash(tuple(tokens)) % 10**6], *self._ids, rows * width)[:, 0]
        return (last % 251).unflatten(-1, self._shape).to(self.memory.dtype)


class Hybrid:
    """One rank of a model with states in layers 0, 1 and 3 and attention in layer 2. Its SSM
    state is larger than a page, and all ranks hold one part of its convolution."""

    def __init__(self, tp=(0, 1), layers=range(LAYERS), conv="block head row dim", device="cpu"):
        heads = range(tp[0] * HEADS // tp[1], (tp[0] + 1) * HEADS // tp[1])
        ours = {"layer_ids": [x for x in layers if x != 2], "device": device}
        short = {**ours, "dims": conv, "dtype": torch.bfloat16}
        self.caches = [Cache(layer_ids=[2], head_ids=heads, device=device)] if 2 in layers else []
        if ours["layer_ids"]:
            self.caches += [
                State("ssm", 40, 64, head_ids=heads, **ours),
                State("conv x", 3, 8, head_ids=heads, **short),
                State("conv B", 3, 8, head_ids=[0], total_heads=1, **short),
            ]
        self.kv = [each.kv for each in self.caches]

    def take(self, tokens):
        return [each.take(tokens) for each in self.caches]

    def fill(self, tokens, ids=None):
        pairs = zip(self.caches, ids or self.take(tokens), strict=True)
        return [each.fill(tokens, ids) for each, ids in pairs]

    def holds(self, tokens, ids, start=0):
        pairs = zip(self.caches, ids, strict=True)
        return start >= len(tokens) or all(x.holds(tokens, ids, start) for x, ids in pairs)


def config(pages=16, chunk_bytes=CHUNK_BYTES, **settings):
    return PDConfig(**{"chunk_size": CHUNK, "pd_buffer_size": pages * chunk_bytes, **settings})


def spec_for(req_id, *receivers, **options):
    init, alloc = [r.init_port for r in receivers], [r.alloc_port for r in receivers]
    return TransferSpec(req_id, HOST, init, alloc, **options)


_given_ports = set()  # a process that is still starting has not bound its own yet


def free_port():
    """Below the ephemeral range, where no outgoing connection can take it in the meantime."""
    while True:
        with socket.socket() as probe:
            port = random.SystemRandom().randrange(15_000, 30_000)
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
            if port not in _given_ports:
                _given_ports.add(port)
                return port


def until(condition, what="the condition", within_s=WAIT_S):
    """Wait for a state that has no event of its own, such as a counter in another thread."""
    deadline, pause = time.monotonic() + within_s, threading.Event()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never came true"
        pause.wait(0.005)
    return value


def is_clean(*ends):
    stats = [end.stats() for end in ends]
    return all(s.available_pages == s.total_pages and not s.active_requests for s in stats)


class Proxy:
    """A bare PULL socket, as LMCache's proxy has."""

    def __init__(self):
        self.socket = zmq.Context.instance().socket(zmq.PULL)
        self.socket.linger = 0
        self.port = self.socket.bind_to_random_port(f"tcp://{HOST}")
        self.settings = {"pd_proxy_host": HOST, "pd_proxy_port": self.port}

    def next(self):
        assert self.socket.poll(WAIT_S * 1000), "the proxy heard nothing"
        return msgspec.msgpack.decode(self.socket.recv())

    def is_silent(self):
        return not self.socket.poll(0)

    def close(self):
        self.socket.close()


def ask(port, message):
    """One exchange from a plain REQ socket."""
    with zmq.Context.instance().socket(zmq.REQ) as client:
        client.linger = 0
        client.connect(f"tcp://{HOST}:{port}")
        client.send(message if isinstance(message, bytes) else msgspec.msgpack.encode(message))
        assert client.poll(WAIT_S * 1000), "no reply"
        return msgspec.msgpack.decode(client.recv())
