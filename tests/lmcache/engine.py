"""A real LMCacheEngine, as a worker process runs it. Its GPU connector is a fake, unless the
test asks for blocks."""

import gc
import os
import signal
import threading
import traceback
from importlib import import_module, util
from types import SimpleNamespace

import torch
import zmq

from pdtransfer import PDError
from pdtransfer.integrations import lmcache as ours
from tests.kit import CHUNK, DIM, HEADS, HOST, LAYERS, MODEL, WAIT_S, true_kv

ROOT = "lmcache.inprocess.v1" if util.find_spec("lmcache.inprocess") else "lmcache.v1"


def lm(name):
    return import_module(f"{ROOT}.{name}")


# Imported here, so that the fork server pays for them once.
for _name in ("cache_engine", "cache_controller", "storage_backend.pd_backend_async"):
    lm(_name)
import_module("nixl._api")
import_module("pdtransfer.integrations.lmcache.backend")
gc.freeze()  # each engine starts with a collection, which would copy all of that into its process


class Connector:
    """Packs the KV that the tokens would have, and checks what it is given to unpack."""

    def __init__(self, metadata):
        self._metadata = metadata
        self.wrong = 0

    def _truth(self, tokens):
        halves, layers, _, width = self._metadata.get_shapes()[0]
        first = self._metadata.worker_id * halves
        kv = true_kv(tokens, range(layers), range(first, first + halves), width)
        return kv.permute(2, 0, 1, 3)

    def batched_from_gpu(self, objects, starts, ends, *, prompt, **_):
        truth = self._truth(prompt)
        for chunk, start, end in zip(objects, starts, ends, strict=True):
            chunk.tensor.view(torch.int16).copy_(truth[:, :, start:end])

    def batched_to_gpu(self, objects, starts, ends, *, prompt, **_):
        truth = self._truth(prompt)
        wanted = "KV_MLA_FMT" if self._metadata.use_mla else "KV_2LTD"
        for chunk, start, end in zip(objects, starts, ends, strict=True):
            right = torch.equal(chunk.tensor.view(torch.int16), truth[:, :, start:end])
            self.wrong += not right or chunk.metadata.fmt.name != wanted


class Engine:
    def __init__(self, path, *, register=True, rank=0, world=1, mla=False, weights=None, **changes):
        """With `weights` it is identified as one of vLLM's workers is."""
        os.environ["LMCACHE_CONFIG_FILE"] = path
        if register:
            ours.register()
        else:
            _keep_on_loopback()
        config = lm("config").LMCacheEngineConfig.from_file(path)
        config.validate()
        facts = {"model": MODEL, "dtype": torch.bfloat16, "heads": HEADS} | changes
        shape = (LAYERS, 1, CHUNK, 1, 72) if mla else (LAYERS, 2, CHUNK, facts["heads"], DIM)
        metadata = lm("metadata").LMCacheMetadata(
            facts["model"], world, world, rank, rank, facts["dtype"], shape, mla, chunk_size=CHUNK
        )
        metadata.engine_id = facts.get("engine_id")
        self.connector = Connector(metadata)
        self.connector.load_stream = None  # for MLA's broadcast, which has no GPU here
        self.engine = lm("cache_engine").LMCacheEngineBuilder.get_or_create(
            "test", config, metadata, self.connector, lambda *_: None, lambda *_: None
        )
        # LMCache 0.4.5 broadcasts MLA's chunks to the other ranks by way of a GPU.
        self.engine._broadcast_or_receive_memory_objs = self._broadcast
        if weights:
            self._identify()
        self.engine.post_init()
        if weights:
            self.take_weights(weights)
        backends = self.engine.storage_manager.storage_backends
        self.backend = backends.get("PDBackend") or backends["pdtransfer"]

    def _identify(self):
        from pdtransfer.integrations.lmcache.keys import Identity

        self._adapters = {}
        self._identity = Identity(self._adapters.get, reuse=True)
        self._identity.attach(self.engine)

    def use_blocks(self, memory):
        """Have the copier serve vLLM's tensors, which are [layer, block, head, token, content]."""
        from pdtransfer.integrations.lmcache.copier import Copier

        self._blocks = torch.from_numpy(memory.values).permute(memory.axes)
        self.engine.gpu_connector = Copier(list(self._blocks), self.engine.metadata)
        self.engine.gpu_connector.load_stream = self.connector.load_stream

    def blocks(self):
        return self._blocks.numpy()

    def with_slots(self, method, slots, *arguments, **options):
        return getattr(self, method)(*arguments, slot_mapping=torch.tensor(slots), **options)

    def take_weights(self, name, is_known=True):
        self._identity.renew({"weights": name}, is_known=is_known)

    def load_adapter(self, number, digest):
        self._adapters[number] = digest

    def store(self, req_id, tokens, address, *, start=0, end=None, **options):
        """As vLLM's connector calls it, for the prefill step from `start` to `end`."""
        end = len(tokens) if end is None else end
        spec = address and SimpleNamespace(
            req_id=req_id,
            is_last_prefill=end == len(tokens),
            total_chunks=-(-len(tokens) // CHUNK),
            **address,
        )
        mask = torch.arange(end) >= start
        self.engine.store(tokens[:end], mask=mask, prompt=tokens, transfer_spec=spec, **options)

    def lookup(self, tokens, **options):
        return self.engine.lookup(tokens, **options)

    def lookup_unpin(self, lookup_id):
        self.engine.lookup_unpin(lookup_id)

    def retrieve(self, tokens, start=0, **options):
        """How many tokens were loaded. Every byte of them is checked."""
        mask = torch.arange(len(tokens)) >= start
        loaded = int(self.engine.retrieve(tokens, mask=mask, prompt=tokens, **options).sum())
        assert not self.connector.wrong, "wrong KV was handed over"
        return loaded

    def stats(self, role=None):
        stats = self.backend.stats()
        return stats[role] if role else next(iter(stats.values()))

    def close(self):
        self.engine.close()

    def cancel(self, req_id):
        self.engine.storage_manager.cancel_request(req_id)

    def on_keys(self, method, tokens, *arguments, **options):
        """Call a method of the backend with each of a prompt's keys."""
        keys = self._keys(tokens, **options)
        return [getattr(self.backend, method)(key, *arguments) for key in keys]

    def tag_of(self, tokens, **options):
        return self._keys(tokens, **options)[0].tags[-1][1]

    def on_backend(self, method):
        return getattr(self.backend, method)()

    def put(self, req_id, tokens, address):
        """Whole chunks, without the engine. Returns the error, and which keys completed."""
        keys, metadata, completed = self._keys(tokens), self.engine.metadata, []
        chunks = self.backend.batched_allocate(
            metadata.get_shapes(), metadata.get_dtypes(), len(keys)
        )
        starts = range(0, len(tokens), CHUNK)
        self.connector.batched_from_gpu(chunks, starts, [s + CHUNK for s in starts], prompt=tokens)
        spec = SimpleNamespace(req_id=req_id, is_last_prefill=True, **address)
        (future,) = self.backend.batched_submit_put_task(keys, chunks, spec, completed.append)
        for chunk in chunks:
            chunk.ref_count_down()
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())  # runs after the backend's own callback
        assert ended.wait(WAIT_S)
        error = future.exception()
        assert error is None or isinstance(error, PDError)
        return error, [keys.index(key) for key in completed]

    def damage(self, tokens, index):
        """Flip a bit in a chunk that has arrived, as a stray write would."""
        receiver = self.backend.inbox.runtime
        chunk = receiver.machine.requests.ledger.chunks[self._keys(tokens)[index].to_string()]
        receiver.pool.tensor[chunk.page, 5] ^= 1

    def damage_in_flight(self, index):
        """Flip a bit in a chunk of the next request, between its checksum and its write."""
        pool = self.backend.outbox.runtime.pool

        def flip(ranges):
            pages = [page for at, _, n in ranges for page in range(at, at + n, pool.page_bytes)]
            pool.tensor.view(-1)[pages[index] - pool.address] ^= 1

        self._before_next_write(flip)

    def halt_before_write(self, how):
        """Send ourselves that signal when pages are granted, and nothing is written yet."""
        self._before_next_write(lambda ranges: signal.raise_signal(how))

    def _before_next_write(self, act):
        link = self.backend.outbox.runtime.mover.link
        post = link.post

        def once(name, device, ranges, read):
            link.post = post
            act(ranges)
            return post(name, device, ranges)

        link.post = once

    def _broadcast(self, chunks, mask):
        for _, chunk, _, _ in chunks:
            assert chunk.raw_tensor.nbytes == chunk.metadata.get_size()  # what other ranks expect

    def _keys(self, tokens, **options):
        return [key for _, _, key in self.engine.token_database.process_tokens(tokens, **options)]


def _keep_on_loopback():
    """LMCache's async receiver binds every interface, whatever pd_peer_host says."""
    bind = zmq.Socket.bind
    zmq.Socket.bind = lambda socket, url: bind(socket, url.replace("//*:", f"//{HOST}:"))


def serve(pipe, log_path):
    """Build an Engine from the first message, and call a method of it for each later one."""
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    engine = None
    while True:
        try:
            method, arguments, options = pipe.recv()
        except EOFError:
            os._exit(0)  # LMCache's threads would keep the process alive
        try:
            if engine is None:
                engine, result = Engine(*arguments, **options), None
            else:
                result = getattr(engine, method)(*arguments, **options)
        except PDError as error:
            pipe.send((None, error))
        except Exception:
            pipe.send((None, RuntimeError(traceback.format_exc())))
        else:
            pipe.send((result, None))
