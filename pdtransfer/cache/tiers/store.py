"""What the remote tier needs of a store that all hosts share."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from pdtransfer.cache.format.entry import Flaw, Label
from pdtransfer.core.actions import Done


class RemoteCall(NamedTuple):
    """Call a method of the `RemoteStore`. The result is the method's own, or a PDError."""

    method: str
    arguments: tuple[Any, ...]
    done: Done


class Value(NamedTuple):
    """A chunk's key in the store, and its page in our RAM."""

    key: str
    label: Label
    offset: int
    nbytes: int
    # This is the size that the store has given for the value, or 0 if it has given none.
    seen_bytes: int


class RemoteStore(Protocol):
    """A stored value is an entry's header and its payload. Any call may block for long, several
    run at once, and one that fails raises a PDError.

    Others may be able to write to the store. So each value and record that is put must get a MAC
    from the server's `Seal`, and none may be returned whose MAC is wrong.
    """

    def sizes(self, keys: list[str]) -> list[int | None]:
        """Return each value's size, or None if it is absent. A compressed chunk's is smaller."""

    def get(self, values: list[Value]) -> list[bytes | Flaw]:
        """Fill each page. Return each chunk's checksums, or why it did not come."""

    def put(self, values: list[Value]) -> list[bool | None]:
        """Store each page. Return whether each was stored, or None if it was there already."""

    def remove(self, keys: list[str]) -> None:
        """Delete values that are damaged."""

    def purge(self, pattern: str) -> None:
        """Free the room of the values whose keys match a regular expression. No lookup leads to
        them any more, so nothing depends on this."""

    def sync(
        self, clears: dict[str, int], shards: dict[str, list[bytes]]
    ) -> tuple[dict[str, int], dict[str, list[bytes]]]:
        """Add to the store's records what they lack of ours, and return what they then hold.

        `clears` has each scope's latest clear, and `shards` each family's descriptions.
        """

    def close(self) -> None:
        """Leave the store."""
