"""A sender or a receiver in a process of its own, which a test can kill, pause and restart."""

import codecs
import contextlib
import functools
import itertools
import logging
import multiprocessing
import os
import signal
import threading
from concurrent.futures import Future
from pathlib import Path

import torch

from pdtransfer import PDError, Receiver, Sender
from pdtransfer.cache.client.client import CacheClient
from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.runtime.agent import available_backends
from pdtransfer.runtime.engine_kv import EngineKV
from pdtransfer.runtime.network import hub
from tests.kit import (
    BLOCK,
    CHUNK_BYTES,
    HOST,
    MODEL,
    WAIT_S,
    Cache,
    config,
    free_port,
    prompt,
    until,
)
from tests.namespaces import enter_namespace

SLOTS, SLOT_BLOCKS = 48, 128

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [__name__, "pdtransfer.sender", "pdtransfer.receiver", "tests.cache.test_crashes"]
)


class Died(Exception):
    pass


def tokens_of(parts):
    """A prompt, from (seed, length) pairs."""
    return [token for seed, length in parts for token in prompt(seed, length)]


def become(user):
    """Make this process that user's. What is loaded lazily comes first, as its files are root's."""
    available_backends()
    codecs.lookup("idna")
    os.setgid(user)
    os.setuid(user)


class _Engine:
    """Runs in the child. Each method is a command."""

    def __init__(self, role, pages, device, settings):
        self.cache = Cache(SLOTS * SLOT_BLOCKS, device=device)
        blocks = self.cache.take([0] * (SLOTS * SLOT_BLOCKS * BLOCK))
        self.slots = [blocks[n::SLOTS] for n in range(SLOTS)]
        kind = {"sender": Sender, "receiver": Receiver}[role]
        self.end = kind(config(pages, **settings), self.cache.kv, model=MODEL)
        self.end.pool.tensor.fill_(0x55)
        if device != "cpu":
            torch.cuda.synchronize()

    def send(self, spec, parts, steps=1):
        tokens, ids = tokens_of(parts), self.slots.pop()
        self.cache.fill(tokens, ids)
        for step in range(1, steps + 1):
            sent = self.end.send(spec, tokens[: len(tokens) * step // steps], ids, step == steps)
        sent.blocks_free.add_done_callback(lambda _: self.slots.append(ids))
        return sent

    def load(self, parts, req_id=None, sources=()):
        """Ends with how many tokens were loaded, and whether each of their bytes is right."""
        tokens, ids, checked = tokens_of(parts), self.slots.pop(), Future()
        self.cache.poison(ids)

        def check(loaded):
            if error := loaded.exception():
                checked.set_exception(error)
            else:
                count = loaded.result()
                checked.set_result((count, self.cache.holds(tokens[:count], ids)))
            self.slots.append(ids)

        self.end.load(tokens, ids, req_id, sources=sources).add_done_callback(check)
        return checked

    def lookup(self, parts):
        return self.end.lookup(tokens_of(parts))

    def signal_at_next_write(self, number):
        agent = self.end.mover.link
        post = agent.post

        def interrupted(*arguments, **keywords):
            agent.post = post
            signal.raise_signal(number)  # at this thread, or it could write before it stops
            return post(*arguments, **keywords)

        agent.post = interrupted

    def usage(self):
        """Resident bytes and open descriptors."""
        with open("/proc/self/statm") as statm:
            resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, len(os.listdir("/proc/self/fd"))

    def try_to_listen(self, role, host, **settings):
        """Start and close another sender, receiver or cache server at that host."""
        chosen = config(pd_peer_host=host, **settings)
        if role == "cache":
            CacheServer(chosen, CHUNK_BYTES, host=host).close()
        else:
            {"sender": Sender, "receiver": Receiver}[role](chosen, self.cache.kv, MODEL).close()

    def serve_cache(self):
        """Run a cache server with this engine's settings, and return its address."""
        self.cache_server = CacheServer(self.end.config, 16 * CHUNK_BYTES)
        return f"{HOST}:{self.cache_server.port}"

    def use_cache(self, address, command, parts=()):
        """A command of a new client of that cache server, which has this engine's settings."""
        settings, tokens = self.end.config, tokens_of(parts)
        kv = EngineKV(settings, self.cache.kv, MODEL, None, None)
        if command == "save":
            self.cache_client = CacheClient(settings, address, kv)
            return self.cache_client.open().extend(tokens, self.cache.fill(tokens))
        with contextlib.closing(CacheIndex(settings, address, [kv.layout])) as index:
            if command == "lookup":
                return index.lookup(tokens).result(WAIT_S).tokens
            return index.clear().result(WAIT_S)

    def __getattr__(self, name):
        return getattr(self.end, name)


def _serve(pipe, user, environment, namespace, arguments):
    os.environ.pop("UCX_NET_DEVICES", None)
    os.environ.update({name: value for name, value in environment.items() if value is not None})
    logging.getLogger("pdtransfer").setLevel(environment.get("LOG_LEVEL", "WARNING"))
    hub._IDLE_S = float(environment.get("IDLE_S", hub._IDLE_S))
    torch.set_num_threads(1)
    if namespace:
        enter_namespace(namespace)
    if user is not None:
        become(user)
    engine, lock = _Engine(*arguments), threading.Lock()

    def reply(number, value):
        with lock, contextlib.suppress(OSError):
            pipe.send((number, value))

    def reply_later(number, future):
        reply(number, future.exception() or future.result())

    with contextlib.suppress(EOFError):
        while command := pipe.recv():
            number, name, positional, keywords = command
            try:
                value = getattr(engine, name)(*positional, **keywords)
            except PDError as error:
                value = error
            if isinstance(value, Future):
                value.add_done_callback(functools.partial(reply_later, number))
            else:
                reply(number, value)
    engine.end.close()


class Remote:
    """`remote.begin(name, ...)` gives a Future, and `remote(name, ...)` its result."""

    def __init__(
        self, role, pages=16, *, environment=(), namespace=None, user=None, device="cpu", **settings
    ):
        self.host = settings.get("pd_peer_host", HOST)
        self.init_port, self.alloc_port = free_port(), free_port()
        if role == "receiver":
            settings |= {"pd_peer_init_port": self.init_port, "pd_peer_alloc_port": self.alloc_port}
        environment = {"UCX_NET_DEVICES": "lo", **dict(environment)}
        self._arguments = environment, namespace, (role, pages, device, settings)
        self.user = user
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self.start()

    def start(self):
        pipe, theirs = FORKS.Pipe()
        arguments = theirs, self.user, *self._arguments
        self.process = FORKS.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        with self._lock:
            self._pipe, self._waiting = pipe, {}
        threading.Thread(target=self._read, args=(pipe, self._waiting), daemon=True).start()

    def begin(self, name, *positional, **keywords):
        future, number = Future(), next(self._numbers)
        with self._lock:
            self._waiting[number] = future
            try:
                self._pipe.send((number, name, positional, keywords))
            except OSError:
                self._waiting.pop(number).set_exception(Died())
        return future

    def __call__(self, name, *positional, **keywords):
        return self.begin(name, *positional, **keywords).result(WAIT_S)

    def pause(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        until(self.is_stopped)

    def is_stopped(self):
        """Threads stop one by one, and the last may still answer a peer."""
        stats = Path(f"/proc/{self.process.pid}/task").glob("*/stat")
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has ended
            return all(stat.read_text().rpartition(")")[2].split()[0] == "T" for stat in stats)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join(WAIT_S)

    def stats(self):
        return self("stats")

    def _read(self, pipe, waiting):
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, value = pipe.recv()
                future = waiting.pop(number)
                (future.set_exception if isinstance(value, Exception) else future.set_result)(value)
        with self._lock:
            pipe.close()
            for future in waiting.values():
                future.set_exception(Died())
            waiting.clear()
