"""Our calls to Mooncake Store. They run in a process that mooncake_process.py starts.

Any of them may block for long, so each runs on its own thread.

Whoever reaches Mooncake's ports can read and write the memory that is registered with it. So under
a secret the cache's RAM is not registered: values pass through buffers, and are verified in RAM.
"""

from __future__ import annotations

import contextlib
import ctypes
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
from itertools import accumulate, compress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import msgspec

from pdtransfer.cache.format import entry
from pdtransfer.cache.format.entry import HEADER_BYTES, Flaw
from pdtransfer.cache.format.record import with_hash, without_hash
from pdtransfer.cache.format.seal import Seal
from pdtransfer.cache.tiers.store import RemoteStore, Value
from pdtransfer.config.store_address import StoreAddress
from pdtransfer.errors import ConfigError, PDError, PeerLost
from pdtransfer.runtime.shared_memory import address_of, attach

_SETUP_S = 10
# Each of so many threads computes MACs at about 1.5 GB/s.
_HASHERS = 8
# A smaller chunk is hashed sooner than it is handed to a thread.
_THREADED_BYTES = 1 << 20
_RECORD_BYTES = 64 << 10
_BUFFER_STEP_BYTES = 1 << 20
_NO_LOCAL_BUFFER = 0
_TRIES = 4
_PAUSE_S = 0.02
# These are Mooncake's codes.
_FULL = -200
_TOO_LARGE = -600
_BEING_WRITTEN = -703
_ABSENT = -704


class _Place(NamedTuple):
    """Where Mooncake reads or writes one value."""

    value: Value
    header: memoryview
    header_address: int
    payload_address: int


class MooncakeStore(RemoteStore):
    def __init__(
        self, address: StoreAddress, host: str | None, seal: Seal, memory: mmap.mmap
    ) -> None:
        try:
            mooncake = import_module("mooncake.store")
        except ImportError as error:
            raise ConfigError(
                f"the remote tier cannot load Mooncake ({error}): pip install "
                "'pdtransfer[mooncake]', and install the system's libibverbs1"
            ) from None
        self._chunk_config = mooncake.ReplicateConfig()
        self._chunk_config.replica_num = address.replicas
        # The record of a clear must never be evicted.
        self._clear_config = mooncake.ReplicateConfig()
        self._clear_config.with_hard_pin = True
        self._store = mooncake.MooncakeDistributedStore()
        try:
            with socket.create_connection((address.host, address.port), _SETUP_S / 4) as probe:
                # By default we use the address that faces the master.
                host = host or probe.getsockname()[0]
        except OSError as error:
            raise PeerLost(f"no master answers at {address.master}: {error}") from None
        code = self._store.setup(
            host,
            "P2PHANDSHAKE",
            address.lend_bytes,
            _NO_LOCAL_BUFFER,
            address.protocol,
            address.devices,
            address.master,
        )
        if code:
            raise PeerLost(f"Mooncake could not start with the master at {address.master}: {code}")
        self._seal = seal
        self._is_buffered = bool(seal.mac_bytes)
        self._memory = memoryview(memory)
        self._address = address_of(memory) if self._is_buffered else self._register(memory)
        self._buffers: list[mmap.mmap] = []
        self._taking_buffer = threading.Lock()
        self._hashers = ThreadPoolExecutor(_HASHERS)

    def close(self) -> None:
        self._store.close()

    def exists(self, keys: list[str]) -> list[bool]:
        codes = self._store.batch_is_exist(keys) if keys else []
        if failures := [code for code in codes if code < 0]:
            raise PeerLost(f"its master does not answer (code {failures[0]})")
        return [code == 1 for code in codes]

    def sizes(self, keys: list[str]) -> list[int | None]:
        there = list(compress(keys, self.exists(keys)))
        replicas = self._store.batch_get_replica_desc(there) if there else {}
        sizes = {key: self._size(key, replicas.get(key, ())) for key in there}
        return list(map(sizes.get, keys))

    def get(self, values: list[Value]) -> list[bytes | Flaw]:
        with self._places(values) as places:
            codes = self._store.batch_get_into_multi_buffers(*_columns(places))
            results = list(self._map_for(values)(self._receive, places, codes))
        pairs = zip(values, results, strict=True)
        if damaged := [value.key for value, result in pairs if result is Flaw.DAMAGED]:
            # They go before the answer, so that the save that follows can replace them.
            self.remove(damaged)
        return results

    def put(self, values: list[Value]) -> list[bool | None]:
        # Asking about a value that is there also renews its place in the store.
        is_there = self.exists([value.key for value in values])
        # Each value that is to be put has the code of its latest try, under its index.
        codes = {index: _FULL for index in range(len(values)) if not is_there[index]}
        with self._places(values) as places:
            list(self._map_for(values)(self._prepare, [places[index] for index in codes]))
            # A full store evicts in the background, so a later try may find room.
            for attempt in range(_TRIES):
                left = [index for index, code in codes.items() if code == _FULL]
                if not left:
                    break
                time.sleep(attempt * _PAUSE_S)
                columns = _columns([places[index] for index in left])
                answers = self._store.batch_put_from_multi_buffers(*columns, self._chunk_config)
                codes.update(zip(left, answers, strict=True))
        return [None if there else codes[index] == 0 for index, there in enumerate(is_there)]

    def remove(self, keys: list[str]) -> None:
        self._store.batch_remove(keys, True)

    def purge(self, pattern: str) -> None:
        self._store.remove_by_regex(pattern, True)

    def sync(
        self, clears: dict[str, int], shards: dict[str, list[bytes]]
    ) -> tuple[dict[str, int], dict[str, list[bytes]]]:
        clear_keys = {scope: f"{self._seal.root}/cleared/{scope}" for scope in clears}
        shard_keys = {family: f"{self._seal.root}/shards/{family}" for family in shards}
        keys = [*clear_keys.values(), *shard_keys.values()]
        records = dict(zip(keys, self._read_records(keys), strict=True))
        their_clears = {
            scope: self._sync_clear(key, clears[scope], records[key])
            for scope, key in clear_keys.items()
        }
        their_shards = {
            family: self._sync_shards(key, shards[family], records[key])
            for family, key in shard_keys.items()
        }
        return their_clears, their_shards

    def _sync_clear(self, key: str, ours: int, record: object) -> int:
        """Record our clear if it is the later one. Return the one that the store then holds."""
        theirs = record if isinstance(record, int) else 0
        if ours > theirs and self._write_record(key, ours, self._clear_config):
            return ours
        return theirs

    def _sync_shards(self, key: str, ours: list[bytes], record: object) -> list[bytes]:
        """Add our descriptions to a family's record. Return those that it had."""
        theirs = []
        if isinstance(record, list):
            theirs = [description for description in record if isinstance(description, bytes)]
        news = [description for description in ours if description not in theirs]
        if news:
            self._write_record(key, theirs + news, self._chunk_config)
        return theirs

    def _prepare(self, place: _Place) -> None:
        """Make a value ready for a put. Its MAC takes the place of the shard's description."""
        value = place.value
        mac = self._seal.entry_mac(value.key, value.label, self._page(value))
        entry.write(place.header, value.label._replace(description=mac), self._page(value))
        if self._is_buffered:
            ctypes.memmove(place.payload_address, self._address + value.offset, value.nbytes)

    def _receive(self, place: _Place, code: int) -> bytes | Flaw:
        """Verify a value after a get, which gave that length or failed with that code."""
        value = place.value
        value_bytes = HEADER_BYTES + value.nbytes
        if code == _ABSENT:
            return Flaw.GONE
        if code != value_bytes:
            # The page is of another size than was seen only if no entry can have that size.
            return Flaw.DAMAGED if value.seen_bytes not in (0, value_bytes) else Flaw.UNREAD
        header = entry.read(bytes(place.header), value.label.name, value_bytes)
        if isinstance(header, Flaw):
            return header
        if self._is_buffered:
            ctypes.memmove(self._address + value.offset, place.payload_address, value.nbytes)
        result = entry.verify(header, value.label, self._page(value))
        mac = self._seal.entry_mac(value.key, header.label, self._page(value))
        is_ours = self._seal.matches(header.label.description, mac)
        return result if is_ours and isinstance(result, bytes) else Flaw.DAMAGED

    def _map_for(self, values: list[Value]) -> Callable[..., Iterator[Any]]:
        return self._hashers.map if values[0].nbytes >= _THREADED_BYTES else map

    def _read_records(self, keys: list[str]) -> list[object]:
        """Return each record, or None for one that is absent, damaged or not the fleet's own."""
        with self._buffer(len(keys) * _RECORD_BYTES) as (buffer, address):
            offsets = range(0, len(keys) * _RECORD_BYTES, _RECORD_BYTES)
            addresses = [address + offset for offset in offsets]
            # Another host may be writing a record, so one that cannot be read is tried again.
            for attempt in range(_TRIES):
                time.sleep(attempt * _PAUSE_S)
                # A code is the record's length, or else negative.
                codes = self._store.batch_get_into(keys, addresses, [_RECORD_BYTES] * len(keys))
                records = [
                    self._decode(key, bytes(buffer[offset : offset + max(code, 0)]))
                    for key, offset, code in zip(keys, offsets, codes, strict=True)
                ]
                unread = [
                    code
                    for code, record in zip(codes, records, strict=True)
                    if record is None and code != _ABSENT
                ]
                if not any(code >= 0 or code == _BEING_WRITTEN for code in unread):
                    break
        if failures := [code for code in unread if code < 0 and code != _TOO_LARGE]:
            raise PeerLost(f"its master or one of its nodes does not answer (code {failures[0]})")
        return records

    def _decode(self, key: str, data: bytes) -> object:
        sealed = without_hash(data)
        body = sealed[self._seal.mac_bytes :]
        with contextlib.suppress(msgspec.DecodeError):
            if self._seal.matches(sealed, self._seal.mac(key, body)):
                return msgspec.msgpack.decode(body)
        return None

    def _write_record(self, key: str, record: object, config: Any) -> bool:
        body = msgspec.msgpack.encode(record)
        data = with_hash(self._seal.mac(key, body) + body)
        if len(data) > _RECORD_BYTES:
            return False
        with self._buffer(len(data)) as (buffer, address):
            buffer[: len(data)] = data
            return bool(self._store.batch_upsert_from([key], [address], [len(data)], config) == [0])

    def _size(self, key: str, replicas: Iterable[Any]) -> int:
        for replica in replicas:
            if replica.is_memory_replica():
                return int(replica.get_memory_descriptor().buffer_descriptor.size)
        return int(self._store.get_size(key))

    @contextlib.contextmanager
    def _places(self, values: list[Value]) -> Iterator[list[_Place]]:
        sizes = [HEADER_BYTES + (value.nbytes if self._is_buffered else 0) for value in values]
        with self._buffer(sum(sizes)) as (buffer, address):
            places = []
            for value, start in zip(values, accumulate(sizes, initial=0), strict=False):
                end = start + HEADER_BYTES
                payload = address + end if self._is_buffered else self._address + value.offset
                places.append(
                    _Place(
                        value=value,
                        header=buffer[start:end],
                        header_address=address + start,
                        payload_address=payload,
                    )
                )
            yield places

    def _page(self, value: Value) -> memoryview:
        return self._memory[value.offset : value.offset + value.nbytes]

    def _register(self, memory: mmap.mmap) -> int:
        if code := self._store.register_buffer(address_of(memory), len(memory)):
            raise PeerLost(f"Mooncake cannot register memory (code {code}): check `ulimit -l`")
        return address_of(memory)

    @contextlib.contextmanager
    def _buffer(self, nbytes: int) -> Iterator[tuple[memoryview, int]]:
        """Lend the smallest registered buffer that is large enough. A new one is a step more than
        a power of two, which suits a batch with its headers, and keeps their number small."""
        with self._taking_buffer:
            large_enough = [buffer for buffer in self._buffers if len(buffer) >= nbytes]
            buffer = min(large_enough, key=len, default=None)
            if buffer is not None:
                self._buffers.remove(buffer)
        if buffer is None:
            size = (1 << max(nbytes - _BUFFER_STEP_BYTES, 0).bit_length()) + _BUFFER_STEP_BYTES
            buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            self._register(buffer)
        try:
            yield memoryview(buffer), address_of(buffer)
        finally:
            self._buffers.append(buffer)


def _columns(places: list[_Place]) -> tuple[list[str], list[list[int]], list[list[int]]]:
    """Return the keys, addresses and lengths, as Mooncake's calls take them."""
    return (
        [place.value.key for place in places],
        [[place.header_address, place.payload_address] for place in places],
        [[HEADER_BYTES, place.value.nbytes] for place in places],
    )


def main() -> None:
    """Answer each (number, method, arguments) with (number, result), until the pipe closes."""
    pipe = Connection(int(sys.argv[1]))
    sending = threading.Lock()

    def answer(number: int, work: Callable[..., object], *arguments: Any) -> None:
        try:
            result = work(*arguments)
        except Exception as error:
            result = error if isinstance(error, PDError) else PeerLost(repr(error))
        with sending, contextlib.suppress(OSError):
            pipe.send((number, result))

    def open_store(address: StoreAddress, host: str | None, seal: Seal, boot: str) -> None:
        memory = attach(boot)
        if memory is None:
            raise PeerLost("the cache's RAM cannot be mapped")
        stores.append(MooncakeStore(address, host, seal, memory))

    # The server ends us itself, after it has sent what it has left.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # This holds the store once it is open.
    stores: list[RemoteStore] = []
    address, host, seal, boot = pipe.recv()
    # Mooncake's setup and close keep the GIL, even for minutes. The alarm ends the process.
    signal.alarm(_SETUP_S + address.lend_bytes // 2**30)
    answer(0, open_store, address, host, seal, boot)
    signal.alarm(0)
    with contextlib.suppress(EOFError, OSError):
        while stores:
            number, method, arguments = pipe.recv()
            call = number, getattr(stores[0], method), *arguments
            threading.Thread(target=answer, args=call, daemon=True).start()
    signal.alarm(1)
    for store in stores:
        # This makes the master drop the RAM that we lent at once.
        store.close()
    os._exit(0)


if __name__ == "__main__":
    main()
