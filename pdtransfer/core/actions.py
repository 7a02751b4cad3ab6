"""What a state machine can ask for. The loop carries out the first group, and the mover the rest.

The mover answers by calling an action's `done` with a result or a PDError, and the time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from pdtransfer.core.messages import Message
from pdtransfer.errors import PDError
from pdtransfer.model.parts import Run

# A caller is whatever the loop needs to route a reply.
Caller = Any
# An event is a point in the work of the engine's CUDA stream.
Event = object
# The tables have the block ids of each PagedKV.
Tables = Sequence[Any]
# A range is an offset in our pool, an address at the peer, and a length.
Range = tuple[int, int, int]
Done = Callable[[Any, float], None]

# ---- for the loop


class Send(NamedTuple):
    """Send a request. What comes back goes to the machine's `on_reply`."""

    host: str
    port: int
    message: Message


class Reply(NamedTuple):
    caller: Caller
    message: Message


class Push(NamedTuple):
    """Send a report to a proxy, which does not answer."""

    host: str
    port: int
    message: Message


class Resolve(NamedTuple):
    """End a caller's Future, with a result or a PDError."""

    future: Future[Any]
    outcome: object


class Problem(NamedTuple):
    """Something for the log."""

    req_id: str
    error: PDError


# ---- for the mover


class Mapped(NamedTuple):
    """A peer's memory that `Map` has opened, seen as pages of one size."""

    peer: str
    page_bytes: int


class Packed(NamedTuple):
    """The result of a Pack. Each field has a row for each run, with a value for each part."""

    checksums: list[list[int]]
    # A length is less than the part's own size if the part was compressed.
    lengths: list[list[int]]


class Pack(NamedTuple):
    """Copy parts from the engine's blocks to pages. Without `tables` the parts are in their pages
    already, and are only checksummed."""

    tables: Tables | None
    runs: list[Run]
    after: Sequence[Event]
    # This is true once the engine has its blocks back, and nothing may be launched.
    is_revoked: Callable[[], bool]
    done: Done
    # This says where the pages are, if they are not in our pool.
    mapped: Mapped | None = None


class Unpack(NamedTuple):
    """Copy parts from pages to the engine's blocks, or without `tables` only read them. The
    result lists the chunks that failed their checksums."""

    tables: Tables | None
    runs: list[Run]
    after: Sequence[Event]
    done: Done
    mapped: Mapped | None = None


class Await(NamedTuple):
    """Say when the engine has reached an event, without holding up any pack."""

    event: Event
    done: Done


class Write(NamedTuple):
    """Copy from our pool to a peer's, or the other way. The result is the number of bytes."""

    peer: str
    # The peer's pool is on the GPU with this index, or with -1 in host memory.
    device: int
    ranges: list[Range]
    done: Done
    is_read: bool = False


class Connect(NamedTuple):
    """Open a route to a peer through NIXL."""

    peer: str
    metadata: bytes
    done: Done
    # The log calls the peer so.
    label: str = "the cache server"


class Map(NamedTuple):
    """Open a route to a cache server by mapping its memory. The result says if that could be."""

    peer: str
    done: Done


class Disconnect(NamedTuple):
    """Close a route of either kind."""

    peer: str
