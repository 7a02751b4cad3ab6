"""Engines in processes of their own, each built from a YAML file."""

import functools
import multiprocessing

import yaml

from tests.kit import CHUNK, CHUNK_BYTES, HOST, WAIT_S, Proxy, free_port

# LMCache takes seconds to import, so one process does that, and forks the others.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.lmcache.engine"])

PLUGIN = {
    "enable_pd": False,
    "save_unfull_chunk": True,
    "max_local_cpu_size": 0.01,
    "storage_plugins": ["pdtransfer"],
    "extra_config": {
        "storage_plugin.pdtransfer.module_path": "pdtransfer.integrations.lmcache",
        "storage_plugin.pdtransfer.class_name": "PDBackend",
    },
}


def _serve(*arguments):
    from tests.lmcache.engine import serve

    serve(*arguments)


class Worker:
    """Has the methods of `engine.Engine`."""

    def __init__(self, log, address):
        self.log, self.address = log, address
        self._pipe, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(theirs, str(log)))
        self.process.start()
        theirs.close()

    def begin(self, method, *arguments, **options):
        self._pipe.send((method, arguments, options))

    def result(self):
        assert self._pipe.poll(2 * WAIT_S), f"the engine hangs; see {self.log}"
        result, error = self._pipe.recv()
        if error:
            raise error
        return result

    def call(self, method, *arguments, **options):
        self.begin(method, *arguments, **options)
        return self.result()

    def __getattr__(self, method):
        return functools.partial(self.call, method)

    def kill(self):
        self.process.kill()
        self.process.join(WAIT_S)
        self._pipe.close()


def new_address(ranks=1):
    ports = set()
    while len(ports) < 2 * ranks:
        ports.add(free_port())
    return {
        "receiver_host": HOST,
        "receiver_init_port": list(ports)[:ranks],
        "receiver_alloc_port": list(ports)[ranks:],
    }


class Cluster:
    def __init__(self, folder):
        self.proxy = Proxy()
        self._folder, self._workers = folder, []

    def sender(self, pages=16, engine=None, **settings):
        return self._start(
            None, pages, engine, {"pd_role": "sender"} | self.proxy.settings | settings
        )

    def receiver(self, pages=16, engine=None, address=None, **settings):
        address = address or new_address()
        listen = {
            "pd_role": "receiver",
            "pd_peer_host": HOST,
            "pd_peer_init_port": address["receiver_init_port"],
            "pd_peer_alloc_port": address["receiver_alloc_port"],
        }
        return self._start(address, pages, engine, listen | settings)

    def notified(self):
        message = self.proxy.next()
        assert message["type"] == "ProxyNotif"
        return message["req_id"]

    def send(self, sender, req_id, tokens, receiver, **options):
        sender.store(req_id, tokens, receiver.address, **options)
        assert self.notified() == req_id

    def close(self):
        for worker in self._workers:
            worker.kill()
        self.proxy.close()

    def _start(self, address, pages, engine, settings):
        common = {
            "chunk_size": CHUNK,
            "local_cpu": False,
            "enable_pd": True,
            "transfer_channel": "nixl",
            "pd_buffer_device": "cpu",
            "pd_buffer_size": pages * CHUNK_BYTES,
        }
        path = self._folder / f"engine-{len(self._workers)}.yaml"
        path.write_text(yaml.safe_dump(common | settings))
        worker = Worker(path.with_suffix(".log"), address)
        self._workers.append(worker)
        worker.call("build", str(path), **(engine or {}))
        return worker
