"""A client's way to the cache server's RAM. It maps that memory, or else goes through a pool of
its own and NIXL."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pdtransfer.cache.client.session import ClientMachine, Operation, Outcome, Until
from pdtransfer.cache.format import messages as wire
from pdtransfer.core.actions import Connect, Disconnect, Map, Mapped, Write
from pdtransfer.core.base import log
from pdtransfer.core.messages import HOST
from pdtransfer.core.pages import Pages
from pdtransfer.errors import DeadlineExceeded, PDError, PeerLost, PoolFull


class Route(NamedTuple):
    """The way to one run of the server."""

    boot: str
    # The server's memory is mapped into ours.
    is_mapped: bool
    # NIXL needs these two where it is not.
    metadata: bytes = b""
    address: int = 0


class Batch(NamedTuple):
    """Chunks that move together, and whose pages at the server have one size."""

    route: Route
    chunks: list[int]
    remote_pages: list[int]
    remote_page_bytes: int
    # The kernels use these pages, which are the server's if they are mapped, and otherwise ours.
    pages: list[int]

    @property
    def mapped(self) -> Mapped | None:
        if not self.route.is_mapped:
            return None
        return Mapped(peer=self.route.boot, page_bytes=self.remote_page_bytes)

    @property
    def is_still_copied(self) -> bool:
        """Whether a copy that was given up on has taken the batch's pages with it."""
        return not self.pages

    def take_pages(self) -> list[int]:
        """Take the pages from the batch, so that its end does not give them back."""
        pages = self.pages.copy()
        self.pages.clear()
        return pages


class Routes:
    def __init__(
        self, machine: ClientMachine, *, pool_pages: int, page_bytes: int, batch_bytes: int
    ) -> None:
        """Our pool has `pool_pages` of `page_bytes`. Only a server on another host needs it."""
        self._machine = machine
        self._page_bytes = page_bytes
        self._batch_bytes = batch_bytes
        self.pages = Pages(pool_pages, rotate=False)
        self._boot = ""
        self._attached = Outcome()
        machine.on_new_server = self._on_new_server

    def to_server(self, boot: str) -> Operation[Route]:
        """Wait for the route to the run of the server that has answered."""
        route: Route = yield from self._attached.wait()
        if route.boot != boot:
            # The pages in that answer mean nothing to the server that came after it.
            raise PeerLost("the cache server restarted")
        return route

    def spans(self, route: Route, sizes: list[int]) -> Iterator[tuple[slice, int]]:
        """Cut pages of these sizes into batches. Yield each one's place and its pages' size."""
        end = 0
        for size, alike in groupby(sizes):
            start = end
            end += len(list(alike))
            most = max(self._batch_bytes // size, 1)
            if not route.is_mapped:
                most = min(most, self.pages.total // 2)
            for first in range(start, end, most):
                yield slice(first, min(first + most, end)), size

    def borrow(
        self,
        route: Route,
        chunks: list[int],
        remote_pages: list[int],
        remote_page_bytes: int,
        *,
        spare: int,
    ) -> Operation[Batch]:
        """Make a batch. If it needs pages of ours, wait until `spare` more are free."""
        pages = remote_pages
        if not route.is_mapped:
            yield from self._wait_for_pages(len(chunks) + spare)
            pages = self.pages.take(len(chunks))
        return Batch(
            route=route,
            chunks=chunks,
            remote_pages=remote_pages,
            remote_page_bytes=remote_page_bytes,
            pages=pages,
        )

    def give_back(self, batch: Batch) -> None:
        if not batch.route.is_mapped:
            for page in batch.pages:
                self.pages.give(page)

    def copy(self, batch: Batch, *, is_read: bool) -> Operation[None]:
        """Copy a batch between our pages and the server's, unless those are mapped."""
        machine = self._machine
        route = batch.route
        if route.boot != self._boot:
            raise PeerLost("the cache server restarted")
        if route.is_mapped:
            return
        size = batch.remote_page_bytes
        ranges = [
            (ours * self._page_bytes, route.address + theirs * size, size)
            for ours, theirs in zip(batch.pages, batch.remote_pages, strict=True)
        ]
        # An earlier failure may have closed the connection.
        machine.out.append(Connect(peer=route.boot, metadata=route.metadata, done=Outcome()))
        copied = Outcome()
        machine.out.append(
            Write(peer=route.boot, device=HOST, ranges=ranges, done=copied, is_read=is_read)
        )
        yield Until(copied.has_ended, machine.now + machine.limits.allocation_s)
        if not copied.has_ended() or isinstance(copied.value, DeadlineExceeded):
            # Nothing can cancel the copy, so it keeps its pages until it has ended.
            machine.run(self._give_back_after(copied, batch.take_pages()), (), machine.now)
            raise DeadlineExceeded("a copy to or from the cache did not end in time")
        yield from copied.wait()

    def _wait_for_pages(self, needed: int) -> Operation[None]:
        machine = self._machine
        deadline = machine.now + machine.limits.allocation_s
        while self.pages.count < needed:
            if machine.now >= deadline:
                raise PoolFull("earlier copies to or from the cache have not ended")
            yield Until(lambda: self.pages.count >= needed, deadline)

    def _give_back_after(self, copied: Outcome, pages: list[int]) -> Operation[None]:
        yield Until(copied.has_ended)
        for page in pages:
            self.pages.give(page)

    def _on_new_server(self, boot: str) -> None:
        """Attach now, since pinning a large cache takes seconds that no request should pay."""
        if self._boot:
            self._machine.out.append(Disconnect(self._boot))
        self._boot = boot
        self._attached = Outcome()
        self._machine.run(self._attach(boot, self._attached), (), self._machine.now)

    def _attach(self, boot: str, attached: Outcome) -> Operation[None]:
        machine = self._machine
        try:
            route = yield from self._open(boot)
        except PDError as error:
            log.warning("cannot reach the cache's memory: %s", error)
            if error.retryable and machine.boot == boot:
                # The answer to the next ping then looks like a new server's, so we try again.
                machine.boot = ""
            attached(error, machine.now)
        else:
            attached(route, machine.now)

    def _open(self, boot: str) -> Operation[Route]:
        machine = self._machine
        mapping = Outcome()
        machine.out.append(Map(peer=boot, done=mapping))
        is_mapped = yield from mapping.wait()
        if is_mapped:
            return Route(boot=boot, is_mapped=True)
        reply = yield machine.new_request(wire.CacheAttach)
        connecting = Outcome()
        machine.out.append(Connect(peer=reply.boot, metadata=reply.metadata, done=connecting))
        yield from connecting.wait()
        return Route(
            boot=reply.boot, is_mapped=False, metadata=reply.metadata, address=reply.address
        )
