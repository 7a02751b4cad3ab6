"""Processes of the guest that take each other for other hosts, and the cable between them."""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback

from pdtransfer import PDConfig, PDError, Receiver, Sender, TransferSpec
from pdtransfer.runtime.network import rdma
from tests.kit import Cache, prompt

ADDRESSES = "192.0.2.1", "192.0.2.2"
WAIT_S = 120
# A token takes 4 KiB, which is one packet.
SHAPE = {"layer_ids": range(4), "head_ids": range(2), "dim": 128, "block": 16, "blocks": 256}
_NEW_PIDS_AND_IPC = 0x20000000 | 0x08000000


def settings(host, **more):
    usual = {"pd_buffer_size": "16MiB", "pd_peer_host": ADDRESSES[host], "pd_secret": "0" * 32}
    return PDConfig(**usual | more)


class Side:
    """A sender on the first host, or a receiver on the second. A prompt follows from its number."""

    def __init__(self, kind, **more):
        self._cache = Cache(**SHAPE)
        self._end = kind(settings(kind is Receiver, **more), self._cache.kv, model="m")
        self._sends = {}

    def ports(self):
        return self._end.init_port, self._end.alloc_port

    def send(self, number, tokens, ports, host=ADDRESSES[1]):
        spec = TransferSpec(str(number), host, [ports[0]], [ports[1]])
        ids = prompt(number, tokens)
        self._sends[number] = self._end.send(spec, ids, self._cache.fill(ids, self._blocks(tokens)))

    def has_sent(self, number):
        self._sends.pop(number).result(WAIT_S)
        return True

    def load(self, number, tokens):
        ids, blocks = prompt(number, tokens), self._blocks(tokens)
        self._cache.poison(blocks)
        self._end.load(ids, blocks, req_id=str(number)).result(WAIT_S)
        assert self._cache.holds(ids, blocks), "wrong bytes were loaded"
        return True

    def stats(self):
        return self._end.stats()

    def _blocks(self, tokens):
        return list(range(tokens // SHAPE["block"]))


class Process:
    """It makes an object and calls its methods. A PDError is returned, in place of the result.

    It is a fork, since an import of torch takes minutes under emulation.
    """

    def __init__(self, make, **environment):
        self._pipe, theirs = multiprocessing.Pipe()
        self._warnings = multiprocessing.SimpleQueue()
        sys.stdout.flush()
        self._keeper = os.fork()
        if not self._keeper:
            self._keep(theirs, make, environment)
        theirs.close()
        self._pid = self._pipe.recv()
        self.refusal = self._result()

    def _keep(self, pipe, make, environment):
        """The process has namespaces of its own, so that it shares no memory with the others."""
        try:
            assert ctypes.CDLL(None).unshare(_NEW_PIDS_AND_IPC) == 0
            if pid := os.fork():
                pipe.send(pid)
                pipe.close()
                os.waitpid(pid, 0)
            else:
                os.environ.update(environment)
                self._serve(pipe, make)
        except BaseException:
            traceback.print_exc()
        os._exit(0)

    def _serve(self, pipe, make):
        logging.getLogger("pdtransfer").addFilter(self._note)
        try:
            served = make()
        except PDError as error:
            return pipe.send(error)
        pipe.send(None)
        while True:
            name, arguments = pipe.recv()
            try:
                pipe.send(getattr(served, name)(*arguments))
            except PDError as error:
                pipe.send(error)

    def _note(self, record):
        if record.levelno >= logging.WARNING and "RDMA" in record.getMessage():
            self._warnings.put(record.getMessage())
        return True

    def _result(self):
        assert self._pipe.poll(2 * WAIT_S), "the process hangs"
        return self._pipe.recv()

    def call(self, name, *arguments):
        assert not self.refusal, self.refusal
        self._pipe.send((name, arguments))
        return self._result()

    def warning(self):
        return None if self._warnings.empty() else self._warnings.get()

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, number)

    def close(self):
        if self._keeper:
            self.signal(signal.SIGKILL)
            os.waitpid(self._keeper, 0)
            self._keeper = 0


def sender(**more):
    return lambda: Side(Sender, **more)


def receiver(**more):
    return lambda: Side(Receiver, **more)


def packets(card=0):
    return rdma.sent_bytes()[f"rxe{card}:1"] // 4096


@contextlib.contextmanager
def cable(*faults):
    """What the first host sends meanwhile is shaped by these words of netem's."""
    shape(*faults)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "cable0", "root"], check=True)


def shape(*faults):
    netem = ["tc", "qdisc", "replace", "dev", "cable0", "root", "netem", "limit", "10000"]
    subprocess.run([*netem, *faults], check=True)
