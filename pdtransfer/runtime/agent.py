"""The NIXL agent: one registered pool, and one-sided copies to and from peers' pools."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import uuid
from collections.abc import Iterator, Sequence, Set
from importlib import import_module
from typing import Any

from pdtransfer.core.base import log
from pdtransfer.core.messages import HOST
from pdtransfer.errors import ConfigError, TransferFailed
from pdtransfer.runtime.network import interfaces, rdma
from pdtransfer.runtime.network.sockets import resolve
from pdtransfer.runtime.network.transports import Transports

# With no delay, which is all that NIXL's Python wrapper offers, an idle agent spins a whole core.
# Under UCX the thread still wakes for each event, so a long delay costs no latency. LIBFABRIC's
# sleeps through it, and posts the writes too.
_UCX_DELAY_US = 100_000
_OTHER_DELAY_US = 50
_environment_lock = threading.Lock()


@functools.cache
def _nixl() -> Any:
    # NIXL's wheel brings a copy of libnl, and also loads the system's libibverbs, if there is one.
    # Loaded in that order the two libnls get mixed up, and the process crashes as it exits.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libibverbs.so.1")
    try:
        return import_module("nixl._bindings")
    except ImportError as error:
        raise ConfigError(f"NIXL cannot be loaded ({error}): pip install nixl") from error


def available_backends() -> list[str]:
    nixl = _nixl()
    return sorted(nixl.nixlAgent(uuid.uuid4().hex, nixl.nixlAgentConfig()).getAvailPlugins())


def progress_delay_us(backends: Sequence[str]) -> int:
    return _UCX_DELAY_US if set(backends) == {"UCX"} else _OTHER_DELAY_US


class Agent:
    """One thread at a time may use an agent, and never the engine's: a write can block to copy."""

    def __init__(
        self,
        backends: Sequence[str],
        address: int,
        nbytes: int,
        device: int,
        *,
        name: str | None = None,
        host: str = "127.0.0.1",
    ) -> None:
        """UCX's TCP transport listens on loopback and on the interface that has `host`."""
        defaults = _ucx_defaults(host, device)
        wants_card = "UCX" in backends and _wants_card(host)
        if wants_card and rdma.has_usable_card():
            rdma.check_pinning(nbytes if device == HOST else 0)
            rdma.use_hosts_drivers()
            if _is_turned_on({"tcp"}):
                # UCX would otherwise send a part of each write over TCP, beside the card.
                defaults["UCX_TCP_MAX_BW"] = "10MBs"
        nixl = _nixl()
        self._nixl = nixl
        # Each start has a new name, because a peer refuses new metadata under a name it knows.
        self.name = name or uuid.uuid4().hex
        self.open_handles = 0
        self.transports = Transports()
        self._device = device
        # Each peer that has been connected is still usable, or not.
        self._remotes: dict[str, bool] = {}
        # These handles are of copies under way that nobody waits for. Each has its peer.
        self._abandoned: dict[int, str] = {}
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = progress_delay_us(backends)
        config.useListenThread = False
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(self.name, config)
        have = self._agent.getAvailPlugins()
        for backend in backends:
            if backend not in have:
                raise ConfigError(f"nixl_backends: there is no {backend} here, only {sorted(have)}")
        try:
            with _environment(defaults):
                for backend in backends:
                    self._agent.createBackend(backend, {})
            # This is taken before the pool is registered, so it gives no access to any memory.
            self.greeting: bytes = self._agent.getLocalMD()
            self._pool = nixl.nixlRegDList(
                self._kind(device), [(address, nbytes, max(device, 0), "")]
            )
            self._agent.registerMem(self._pool)
        except Exception as error:
            raise ConfigError(
                f"NIXL could not start {list(backends)} with a pool of {nbytes} bytes: {error!r}. "
                "Check UCX_TLS, UCX_NET_DEVICES, pd_buffer_device and `ulimit -l`."
            ) from error
        self.metadata: bytes = self._agent.getLocalMD()
        if wants_card and (reason := rdma.why_unused()):
            log.warning("%s", reason)

    def connect(self, name: str, metadata: bytes, label: str = "a peer") -> None:
        """The log calls the peer by its `label`."""
        if self._remotes.get(name):
            return
        self.disconnect(name)
        try:
            loaded = self._agent.loadRemoteMD(metadata)
        except Exception as error:
            raise TransferFailed(f"NIXL cannot reach the peer: {error!r}") from None
        if loaded not in (name, name.encode()):
            raise TransferFailed("the peer's NIXL metadata is someone else's")
        self._remotes[name] = True
        self.transports.has_connected(name, label)

    def disconnect(self, name: str) -> None:
        self.transports.forget(name)
        if self._remotes.pop(name, None) is not None:
            # NIXL drops a dead peer by itself, and then raises here.
            with contextlib.suppress(Exception):
                self._agent.invalidateRemoteMD(name)

    def post(
        self, name: str, device: int, ranges: Sequence[tuple[int, int, int]], *, read: bool = False
    ) -> int | None:
        """Start a write, or a read, of these (our address, theirs, length) ranges. Return a
        handle to poll, or None if it is done already."""
        nixl = self._nixl
        our_index = max(self._device, 0)
        their_index = max(device, 0)
        local = [(ours, nbytes, our_index) for ours, _, nbytes in ranges]
        remote = [(theirs, nbytes, their_index) for _, theirs, nbytes in ranges]
        total = sum(nbytes for _, _, nbytes in ranges)
        self.transports.will_write(name, total, is_alone=not self.open_handles)
        handle = None
        try:
            handle = self._agent.createXferReq(
                nixl.NIXL_READ if read else nixl.NIXL_WRITE,
                nixl.nixlXferDList(self._kind(self._device), local),
                nixl.nixlXferDList(self._kind(device), remote),
                name,
            )
            self.open_handles += 1
            status = self._agent.postXferReq(handle, b"")
        except Exception as error:
            raise self._failed(name, handle, error) from None
        return None if self._is_done(name, handle, status) else handle

    def poll(self, name: str, handle: int) -> bool:
        """Return whether the bytes have landed. After that, or an error, the handle is gone."""
        try:
            status = self._agent.getXferStatus(handle)
        except Exception as error:
            raise self._failed(name, handle, error) from None
        return self._is_done(name, handle, status)

    def abandon(self, name: str, handle: int) -> None:
        """Stop asking about a copy. Nothing cancels it, and a back end may still use its handle,
        so `reap` frees that once the copy has ended."""
        self._abandoned[handle] = name

    def reap(self) -> None:
        for handle, name in list(self._abandoned.items()):
            with contextlib.suppress(TransferFailed):
                if not self.poll(name, handle):
                    continue
            del self._abandoned[handle]

    def _release(self, handle: int) -> None:
        self.open_handles -= 1
        with contextlib.suppress(Exception):
            self._agent.releaseXferReq(handle)

    def close(self) -> None:
        """Stop NIXL's threads. The pool must stay mapped until this returns."""
        for name in list(self._remotes):
            self.disconnect(name)
        with contextlib.suppress(Exception):
            self._agent.deregisterMem(self._pool)
        self._agent = None

    def _is_done(self, name: str, handle: int, status: Any) -> bool:
        if status == self._nixl.NIXL_IN_PROG:
            return False
        if status != self._nixl.NIXL_SUCCESS:
            raise self._failed(name, handle, status)
        self._release(handle)
        if not self.open_handles:
            self.transports.has_ended(name, is_whole=True)
        return True

    def _failed(self, name: str, handle: int | None, cause: object) -> TransferFailed:
        self.transports.has_ended(name, is_whole=False)
        if handle is not None:
            self._release(handle)
        # UCX keeps the sockets of a healthy connection that is dropped, so one that was not even
        # tried is kept.
        if name in self._remotes and (handle is not None or not self._knows(name)):
            self._remotes[name] = False
        return TransferFailed(f"the NIXL transfer failed: {cause!r}")

    def _knows(self, name: str) -> bool:
        nixl = self._nixl
        status = self._agent.checkRemoteMD(name, nixl.nixlXferDList(nixl.DRAM_SEG))
        return bool(status == nixl.NIXL_SUCCESS)

    def _kind(self, device: int) -> Any:
        return self._nixl.DRAM_SEG if device == HOST else self._nixl.VRAM_SEG


def _is_turned_on(names: Set[str]) -> bool:
    """Whether UCX_TLS allows the transport with these names. After a ^, it lists what is off."""
    setting = os.environ.get("UCX_TLS", "all")
    listed = set(setting.lstrip("^").split(","))
    is_listed = "all" in listed or not names.isdisjoint(listed)
    return not is_listed if setting.startswith("^") else is_listed


def _wants_card(host: str) -> bool:
    """Peers on one host need no card, unless UCX_TLS leaves UCX nothing else to connect by."""
    is_local = resolve(host, "pd_peer_host").is_loopback
    return _is_turned_on(rdma.TRANSPORTS) and not (is_local and _is_turned_on({"tcp"}))


def _ucx_defaults(host: str, device: int) -> dict[str, str]:
    defaults = {}
    # UCX warns of a setting for a transport that is turned off.
    if _is_turned_on({"sm", "shm", "cma"}):
        # A copy would otherwise be cut into calls of 512 KiB.
        defaults["UCX_CMA_SEG_SIZE"] = "16m"
    if device != HOST and _is_turned_on({"cuda", "cuda_ipc"}):
        # UCX would keep a dead peer's pool mapped, and so its GPU memory taken.
        defaults["UCX_CUDA_IPC_CACHE"] = "n"
    if _is_turned_on({"tcp"}):
        # A firewall would otherwise block us inside connect().
        defaults["UCX_TCP_CONN_NB"] = "y"
        others = interfaces.others_than(resolve(host, "pd_peer_host"))
        if others and "UCX_NET_DEVICES" not in os.environ:
            # Naming what to leave out keeps every RDMA device.
            defaults["UCX_NET_DEVICES"] = "^" + ",".join(others)
            if "UCX_TLS" not in os.environ:
                # UCX may not know one of the interfaces, such as a bridge.
                defaults["UCX_WARN_INVALID_CONFIG"] = "n"
    return defaults


@contextlib.contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    """UCX reads its settings from the environment. The user's win, and ours do not stay."""
    with _environment_lock:
        added = [name for name in defaults if name not in os.environ]
        os.environ.update({name: defaults[name] for name in added})
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]
