"""What a stream needs from a kind of kernel, and the calls that it hands over."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdtransfer.errors import UsageError
from pdtransfer.memory.job import Job
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.scan import int64s
from pdtransfer.model.parts import Region

# A PdtCopy has so many fields before its chunks and their pages.
_COPY_FIELDS = 17


class Copy(NamedTuple):
    kv: PagedKV
    pool: Pool
    region: Region
    block_ids: np.ndarray | array[int]
    chunks: Sequence[int]
    pages: Sequence[int]
    chunk_tokens: int
    first_token: int
    end_token: int
    unpack: bool
    codec_room: int = 0

    @property
    def results(self) -> int:
        """The number of results: a checksum a chunk, and after a compressed pack a length too."""
        has_lengths = self.codec_room and not self.unpack
        return 2 * len(self.chunks) if has_lengths else len(self.chunks)

    def encode(self, pool_address: int) -> bytes:
        """Lay out a PdtCopy of csrc/api.h. It points into `block_ids` and `kv`."""
        count = len(self.chunks)
        if len(self.pages) != count:
            raise UsageError(f"{count} chunks need {count} pages, not {len(self.pages)}")
        ids = self.block_ids
        ids_address = ids.buffer_info()[0] if isinstance(ids, array) else ids.ctypes.data
        return int64s(
            _COPY_FIELDS + 2 * count,
            self.kv.descriptor,
            pool_address,
            self.pool.page_bytes,
            self.pool.pages,
            *self.region,
            ids_address,
            len(ids),
            self.chunk_tokens,
            self.first_token,
            self.end_token,
            self.unpack,
            self.codec_room,
            count,
            *self.chunks,
            *self.pages,
        )


class Backend(ABC):
    kernel: str
    # The kernel's codec saves time on a link that is slower than this.
    codec_pays_below_bytes_per_s = 0.0

    @abstractmethod
    def copy(self, copy: Copy) -> Job: ...

    @abstractmethod
    def scan(self, pool: Pool, pages: Sequence[int], lengths: Sequence[int]) -> Job: ...

    # Work on the host is over when its call returns, so by default there is nothing to order.

    def record_event(self) -> object | None:
        return None

    def wait_event(self, event: object) -> None:
        raise UsageError("this event comes from another kind of stream; pass one from this stream")

    def spin(self, fd: int, spin_s: float, timeout_s: float) -> bool:
        return False

    def fence(self) -> None:
        return None

    def close(self) -> None:
        return None
