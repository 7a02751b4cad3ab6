"""A running receiver. `Receiver` adds the engine's blocks to it, and LMCache's back end reads its
pool by key."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.receive.inbound import Source
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.errors import ConfigError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.endpoint import Endpoint
from pdtransfer.runtime.hardware import device_index
from pdtransfer.runtime.process import is_gone

# Nothing can stop a sender's write. Were such a pool unmapped, the write would land in whatever
# took its addresses, so it stays for the life of the process.
_STILL_WRITTEN: list[Pool] = []


class Lease(NamedTuple):
    """A readable chunk, which keeps its page of the pool until `give_back` is called."""

    page: int
    tokens: int
    # This must be called exactly once. Any thread may call it, and so may the garbage collector.
    give_back: Callable[[], None]


class Receiving(Endpoint[ReceiverMachine]):
    role = "receiver"

    def __init__(
        self,
        config: PDConfig,
        layout: Layout,
        device: torch.device,
        kv: Sequence[PagedKV] = (),
        *,
        reuse: bool = True,
    ) -> None:
        needed = layout.pages_for(layout.chunks(config.pd_max_prefill_len)) * layout.page_bytes
        if config.pd_buffer_size < needed:
            raise ConfigError(
                f"pd_max_prefill_len is {config.pd_max_prefill_len} tokens, which do not fit: "
                f"raise pd_buffer_size to {needed}"
            )
        super().__init__(config, layout, device, kv)
        with self.loop.setting_up():
            self.init_port = self._open_port("pd_peer_init_port")
            self.alloc_port = self._open_port("pd_peer_alloc_port")
            address = wire.Address(
                host=self.host, init_port=self.init_port, alloc_port=self.alloc_port
            )
            welcome = wire.Welcome(
                version=wire.VERSION,
                boot=self.mover.link.name,
                layout=layout,
                pages=self.pool.pages,
                address=self.pool.address,
                device=device_index(self.pool),
                heartbeat_s=self.limits.heartbeat_s,
                compression=self._compression,
                takes_attempts=True,
            )
            machine = ReceiverMachine(
                welcome=welcome,
                metadata=self.mover.link.metadata,
                address=address,
                limits=self.limits,
                is_gone=is_gone,
                reuse=reuse,
                source_refusal=self._dialling.source_refusal,
            )
            self._start(machine)

    def drop_request(self, req_id: str, sources: Sequence[Source] = ()) -> None:
        """Cancel a request, or drop it unread. With `sources`, a held one is freed too."""
        with self.loop.machine_lock() as now:
            self.machine.release(req_id, list(sources), now)

    def leave_room_for_streams(self) -> None:
        """Keep staged requests from filling the pool, for an engine that takes every flow."""
        with self.loop.machine_lock():
            self.machine.leave_room_for_streams()

    def watch_staged(self, on_staged: Callable[[bool], None]) -> None:
        """Tell `on_staged` whether any staged request is arriving or unread: now, and at each
        change."""
        with self.loop.machine_lock():
            self.machine.requests.watch_staged(on_staged)

    # ---- for an engine that names chunks itself, and reads them straight from the pool

    def count_keys(self, keys: Sequence[str], *, pin: bool) -> int:
        """Count the leading keys that are readable. A pin lasts until `unpin_key`, or for
        pd_progress_timeout_sec."""
        with self.loop.machine_lock() as now:
            return self.machine.by_key.count(keys, pin, now)

    def unpin_key(self, key: str) -> bool:
        """Take off a key's oldest pin. Return whether it had one."""
        with self.loop.machine_lock():
            was_pinned = self.machine.by_key.unpin(key)
        self._serve_waiting()
        return was_pinned

    def lease_keys(
        self, keys: Sequence[str], *, whole_prompt: bool
    ) -> tuple[list[Lease], Future[int]]:
        """Lease the leading chunks that are readable, and end the request that brought them.

        The Future ends with how many of the first have their checksums.
        """
        verified: Future[int] = self.loop.track(Future())
        with self.loop.machine_lock():
            chunks = self.machine.by_key.lease(keys, whole_prompt, verified)
        leases = [
            Lease(chunk.page, chunk.tokens, functools.partial(self._give_back, chunk))
            for chunk in chunks
        ]
        return leases, verified

    def drop_keys(self, keys: Sequence[str] | None = None) -> list[int]:
        """Forget those of these keys, or of all, that nothing pins. Return the number of tokens in
        each chunk that went."""
        with self.loop.machine_lock():
            return [chunk.tokens for chunk in self.machine.by_key.drop(keys)]

    def end_empty_request(self) -> None:
        """End a request that brought no chunks, which no read would end."""
        with self.loop.machine_lock():
            self.machine.requests.end_unread(last_key="")

    def _give_back(self, chunk: Chunk) -> None:
        self.machine.by_key.give_back(chunk)
        self._serve_waiting()

    def _serve_waiting(self) -> None:
        # Waking the loop costs the engine a fight for the GIL, so only if someone needs pages.
        if self.machine.requests.admission:
            self.loop.wake()

    def _release_pool(self) -> None:
        # A start that failed has left no machine.
        if hasattr(self, "machine"):
            ledger = self.machine.requests.ledger
            if ledger.filling or ledger.quarantined:
                _STILL_WRITTEN.append(self.pool)
                return
        super()._release_pool()
