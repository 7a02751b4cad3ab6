"""What one save or load moves of one section, and how a batch of that is cut into runs."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pdtransfer.cache.client.route import Batch
from pdtransfer.cache.format.sections import Entry, Section
from pdtransfer.model.keys import KEY_BYTES
from pdtransfer.model.parts import Run


class Share(NamedTuple):
    section: Section
    # These are the packed keys of the prompt's chunks, up to the last one that moves.
    keys: bytes
    first_token: int

    @property
    def end_chunk(self) -> int:
        return len(self.keys) // KEY_BYTES

    def runs(self, batch: Batch, stored: Mapping[int, bytes]) -> list[Run]:
        """`stored` has the checksums that the chunks were saved with, if they are being loaded."""
        entries = [
            Entry(
                key=self.keys[index * KEY_BYTES : (index + 1) * KEY_BYTES].hex(),
                chunk=index,
                page=page,
                checksums=self._unpacked(stored.get(index, b"")),
            )
            for index, page in zip(batch.chunks, batch.pages, strict=True)
        ]
        return self.section.runs(entries, self.first_token, batch.remote_page_bytes)

    def _unpacked(self, checksums: bytes) -> Sequence[int | None]:
        """Return one checksum for each slice. If their number is wrong, none will match."""
        count = len(self.section.slices)
        if len(checksums) != 8 * count:
            return (None,) * count
        return struct.unpack(f"<{count}Q", checksums)
