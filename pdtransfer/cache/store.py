"""Our calls to Mooncake Store. They run in a process of their own, which store_process.py starts.

Any of them may block for long, so each runs on its own thread.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import compress
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from xxhash import xxh3_64_digest

from pdtransfer.cache import entry
from pdtransfer.cache.entry import HEADER_BYTES
from pdtransfer.cache.remote import MOST_SYNCED, Value
from pdtransfer.config.store_address import StoreAddress
from pdtransfer.errors import ConfigError, PDError, PeerLost
from pdtransfer.runtime.shared_memory import address_of, attach

_SETUP_S = 10
_THREADED_BYTES = 1 << 20  # a smaller chunk is hashed sooner than it is handed to a thread
_RECORD_BYTES = 64 << 10
_BUFFER_BYTES = (2 * MOST_SYNCED + 1) * _RECORD_BYTES  # also enough for one call's headers
_TRIES, _PAUSE_S = 4, 0.02
# Mooncake's codes.
_FULL, _TOO_LARGE, _BEING_WRITTEN, _ABSENT = -200, -600, -703, -704


class Store:
    def __init__(self, address: StoreAddress, host: str | None, memory: mmap.mmap) -> None:
        try:
            mooncake = import_module("mooncake.store")
        except ImportError as error:
            raise ConfigError(
                f"the remote tier cannot load Mooncake ({error}): pip install "
                "'pdtransfer[mooncake]', and install the system's libibverbs1"
            ) from None
        self._chunks, self._clears = mooncake.ReplicateConfig(), mooncake.ReplicateConfig()
        self._chunks.replica_num, self._clears.with_hard_pin = address.replicas, True
        self._store = mooncake.MooncakeDistributedStore()
        try:
            with socket.create_connection((address.host, address.port), _SETUP_S / 4) as probe:
                host = host or probe.getsockname()[0]  # our address that faces the master
        except OSError as error:
            raise PeerLost(f"no master answers at {address.master}: {error}") from None
        settings = address.lend_bytes, 0, address.protocol, address.devices, address.master
        if code := self._store.setup(host, "P2PHANDSHAKE", *settings):
            raise PeerLost(f"Mooncake could not start with the master at {address.master}: {code}")
        self._memory, self._address = memoryview(memory), self._register(memory)
        self._buffers: list[mmap.mmap] = []
        self._hashers = ThreadPoolExecutor(4)

    def close(self) -> None:
        self._store.close()

    def exists(self, keys: list[str]) -> list[bool]:
        codes = self._store.batch_is_exist(keys) if keys else []
        if failures := [code for code in codes if code < 0]:
            raise PeerLost(f"its master does not answer (code {failures[0]})")
        return [code == 1 for code in codes]

    def sizes(self, keys: list[str]) -> list[int | None]:
        """None for a key that is absent. A compressed chunk's value is shorter than a raw one's."""
        there = list(compress(keys, self.exists(keys)))
        replicas = self._store.batch_get_replica_desc(there) if there else {}
        sizes = {key: self._size(key, replicas.get(key, ())) for key in there}
        return list(map(sizes.get, keys))

    def get(self, values: list[Value]) -> list[bytes | bool]:
        """For each, its checksums; or True for an error, and False if it is merely gone."""
        with self._buffer() as (headers, address):
            places = self._places(values, address)
            codes = self._store.batch_get_into_multi_buffers(*_columns(places))

            def verify(number: int) -> bytes | None:
                value, header = values[number], _header(headers, number)
                is_whole = codes[number] == HEADER_BYTES + value.nbytes
                return entry.verify(header, value.label, self._page(value)) if is_whole else None

            is_large = values[0].nbytes >= _THREADED_BYTES
            found = list((self._hashers.map if is_large else map)(verify, range(len(values))))
        results: list[bytes | bool] = []
        damaged = []
        for value, code, checksums in zip(values, codes, found, strict=True):
            if checksums is None and code != _ABSENT and self._is_damage(value, code):
                damaged.append(value.key)
            results.append(code != _ABSENT if checksums is None else checksums)
        if damaged:
            self.remove(damaged)  # before the answer, so that the save that follows can replace it
        return results

    def put(self, values: list[Value]) -> list[bool | None]:
        """For each, whether it was stored; or None if it was there, which renews its place."""
        is_there = self.exists([value.key for value in values])
        codes = {n: _FULL for n in range(len(values)) if not is_there[n]}
        with self._buffer() as (headers, address):
            places = self._places(values, address)
            for n in codes:
                entry.write(_header(headers, n), values[n].label, self._page(values[n]))
            for attempt in range(_TRIES):  # A full store evicts in the background.
                if not (left := [n for n, code in codes.items() if code == _FULL]):
                    break
                time.sleep(attempt * _PAUSE_S)
                columns = _columns([places[n] for n in left])
                answers = self._store.batch_put_from_multi_buffers(*columns, self._chunks)
                codes |= dict(zip(left, answers, strict=True))
        return [codes[n] == 0 if n in codes else None for n in range(len(values))]

    def remove(self, keys: list[str]) -> None:
        self._store.batch_remove(keys, True)

    def purge(self, pattern: str) -> None:
        self._store.remove_by_regex(pattern, True)

    def sync(
        self, root: str, clears: dict[str, int], shards: dict[str, list[bytes]]
    ) -> tuple[dict[str, int], dict[str, list[bytes]]]:
        """Add to the store's records what they lack of ours, and return what they then hold."""
        keys = [f"{root}/cleared/{x}" for x in clears] + [f"{root}/shards/{x}" for x in shards]
        found = iter(zip(keys, self._read_records(keys), strict=True))
        their_clears, their_shards = {}, {}
        for (name, ours), (key, theirs) in zip(clears.items(), found, strict=False):
            theirs = theirs if isinstance(theirs, int) else 0
            is_newer = ours > theirs and self._write_record(key, ours, self._clears)
            their_clears[name] = ours if is_newer else theirs
        for (name, known), (key, theirs) in zip(shards.items(), found, strict=True):
            listed = [x for x in theirs if isinstance(x, bytes)] if isinstance(theirs, list) else []
            if news := [x for x in known if x not in listed]:
                self._write_record(key, listed + news, self._chunks)
            their_shards[name] = listed
        return their_clears, their_shards

    def _read_records(self, keys: list[str]) -> list[object]:
        """None for one that is absent or damaged."""
        with self._buffer() as (buffer, address):
            offsets = range(0, len(keys) * _RECORD_BYTES, _RECORD_BYTES)
            places = keys, [address + x for x in offsets], [_RECORD_BYTES] * len(keys)
            for attempt in range(_TRIES):  # Another host may be writing one.
                time.sleep(attempt * _PAUSE_S)
                codes = self._store.batch_get_into(*places)
                records = [
                    _decode(buffer[x : x + max(n, 0)]) for x, n in zip(offsets, codes, strict=True)
                ]
                unread = [
                    n for n, x in zip(codes, records, strict=True) if x is None and n != _ABSENT
                ]
                if not any(code >= 0 or code == _BEING_WRITTEN for code in unread):
                    break
        if failures := [code for code in unread if code < 0 and code != _TOO_LARGE]:
            raise PeerLost(f"its master or one of its nodes does not answer (code {failures[0]})")
        return records

    def _write_record(self, key: str, record: object, config: Any) -> bool:
        data = msgspec.msgpack.encode(record)
        data = xxh3_64_digest(data) + data
        if len(data) > _RECORD_BYTES:
            return False
        with self._buffer() as (buffer, address):
            buffer[: len(data)] = data
            return bool(self._store.batch_upsert_from([key], [address], [len(data)], config) == [0])

    def _size(self, key: str, replicas: Iterable[Any]) -> int:
        in_ram = [x.get_memory_descriptor() for x in replicas if x.is_memory_replica()]
        return int(in_ram[0].buffer_descriptor.size if in_ram else self._store.get_size(key))

    def _is_damage(self, value: Value, code: int) -> bool:
        """A value that is too short fails with the same code as a node that is dead."""
        if code >= 0 or code == _TOO_LARGE:
            return True
        return bool(0 <= self._store.get_size(value.key) < HEADER_BYTES + value.nbytes)

    def _places(self, values: list[Value], headers: int) -> list[tuple[str, list[int], list[int]]]:
        return [
            (
                x.key,
                [headers + n * HEADER_BYTES, self._address + x.offset],
                [HEADER_BYTES, x.nbytes],
            )
            for n, x in enumerate(values)
        ]

    def _page(self, value: Value) -> memoryview:
        return self._memory[value.offset : value.offset + value.nbytes]

    def _register(self, memory: mmap.mmap) -> int:
        if code := self._store.register_buffer(address_of(memory), len(memory)):
            raise PeerLost(f"Mooncake cannot register memory (code {code}): check `ulimit -l`")
        return address_of(memory)

    @contextlib.contextmanager
    def _buffer(self) -> Iterator[tuple[memoryview, int]]:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            self._register(buffer := mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE))
        try:
            yield memoryview(buffer), address_of(buffer)
        finally:
            self._buffers.append(buffer)


def _columns(rows: list[tuple[str, list[int], list[int]]]) -> list[list[Any]]:
    return list(map(list, zip(*rows, strict=True)))


def _header(headers: memoryview, number: int) -> memoryview:
    return headers[number * HEADER_BYTES : (number + 1) * HEADER_BYTES]


def _decode(data: memoryview) -> object:
    with contextlib.suppress(msgspec.DecodeError):
        if data[:8] == xxh3_64_digest(data[8:]):
            return msgspec.msgpack.decode(data[8:])
    return None


def main() -> None:
    """Answers (number, method, arguments) with (number, result), until the pipe closes."""
    pipe, sending = Connection(int(sys.argv[1])), threading.Lock()

    def answer(number: int, work: Callable[..., object], *arguments: Any) -> None:
        try:
            result = work(*arguments)
        except Exception as error:
            result = error if isinstance(error, PDError) else PeerLost(repr(error))
        with sending, contextlib.suppress(OSError):
            pipe.send((number, result))

    def open_store(address: StoreAddress, host: str | None, boot: str) -> None:
        if (memory := attach(boot)) is None:
            raise PeerLost("the cache's RAM cannot be mapped")
        stores.append(Store(address, host, memory))

    for number in (signal.SIGINT, signal.SIGTERM):  # The server first sends what it has left.
        signal.signal(number, signal.SIG_IGN)
    # Mooncake's setup and close keep the GIL, even for minutes. The alarm ends the process.
    stores: list[Store] = []
    settings = pipe.recv()
    signal.alarm(_SETUP_S + settings[0].lend_bytes // 2**30)
    answer(0, open_store, *settings)
    signal.alarm(0)
    with contextlib.suppress(EOFError, OSError):
        while stores:
            number, method, arguments = pipe.recv()
            call = number, getattr(stores[0], method), *arguments
            threading.Thread(target=answer, args=call, daemon=True).start()
    signal.alarm(1)
    for store in stores:
        store.close()  # so that the master drops the RAM that we lent at once
    os._exit(0)


if __name__ == "__main__":
    main()
