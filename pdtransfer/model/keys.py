"""Chunk keys: each names everything that decides a chunk's bytes.

They are SHA-256, cut to 128 bits. Clients choose their prompts, so the hash must withstand
someone who looks for a collision.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np

from pdtransfer.errors import UsageError
from pdtransfer.model.layout import Layout

# Tokens are a sequence of ints, a numpy array or a tensor.
Tokens = Any

KEY_BYTES = 16
TOKEN_BYTES = 4
_encode = msgspec.msgpack.encode


@dataclass(frozen=True)
class KeyExtras:
    """What decides a prompt's KV besides its token ids.

    `media` has a (first token, full hash) pair for each image, clip or run of prompt embeddings.
    `lora_digest` is of the adapter's content. It takes the place of `lora`, which is only a name.
    """

    lora: str | None = None
    salt: str | None = None
    media: Sequence[tuple[int, str]] = ()
    lora_digest: str | None = None

    def __post_init__(self) -> None:
        try:
            media = tuple((operator.index(first), digest) for first, digest in self.media)
        except (TypeError, ValueError):
            raise UsageError("media must be (first token, hash) pairs") from None
        texts = [text for text in (self.lora, self.salt, self.lora_digest) if text is not None]
        texts += [digest for _, digest in media]
        are_strings = all(isinstance(text, str) for text in texts)
        are_positions = all(0 <= first < 1 << 31 for first, _ in media)
        if not (are_strings and are_positions):
            raise UsageError("lora, salt and media hashes must be strings, and positions tokens")
        # A client's salt may hold half a surrogate pair, which has no UTF-8.
        for text in texts:
            if not text.isascii() and text != text.encode(errors="ignore").decode():
                raise UsageError(f"{text!r:.80} is not valid Unicode")
        object.__setattr__(self, "media", media)


class KeySpace:
    """The keys of one model. They do not depend on how the model is sharded.

    A sender passes its `receiver`, under whose name the keys are then made.
    """

    def __init__(self, layout: Layout, receiver: Layout | None = None) -> None:
        receiver = receiver or layout
        self.chunk_tokens = layout.chunk_tokens
        self.windows = layout.windows
        dtypes = sorted({group.dtype for group in receiver.groups if not group.state})
        self.root = sha256(_encode(["pdtransfer-key-1", receiver.model, dtypes])).digest()

    def prompt(self, tokens: Tokens = (), extras: KeyExtras | None = None) -> Prompt:
        prompt = Prompt(self, extras)
        prompt.extend(tokens)
        return prompt

    def seed(self, extras: KeyExtras | None) -> bytes:
        """What the first chunk's digest is chained to."""
        if extras is not None and not isinstance(extras, KeyExtras):
            raise UsageError(f"extras must be a KeyExtras, not {type(extras).__name__}")
        if extras is None:
            return self.root
        lora = extras.lora if extras.lora_digest is None else ["digest", extras.lora_digest]
        if lora is None and extras.salt is None:
            return self.root
        return sha256(self.root + _encode([lora, extras.salt])).digest()


class Prompt:
    """A growing list of tokens, hashed once and only as far as keys are asked for."""

    def __init__(self, space: KeySpace, extras: KeyExtras | None) -> None:
        self._space = space
        self._extras = extras
        self._data = bytearray()
        # The seed comes first, and then the digest of each whole chunk that has been hashed.
        self._chain = [space.seed(extras)]
        # Each item is under the index of the chunk in which it begins.
        self._media: dict[int, list[tuple[int, str]]] = {}
        if extras:
            for first, digest in sorted(extras.media):
                self._media.setdefault(first // space.chunk_tokens, []).append((first, digest))

    def __len__(self) -> int:
        return len(self._data) // TOKEN_BYTES

    def extend(self, tokens: Tokens) -> None:
        self._data += token_bytes(tokens)

    def in_space(self, space: KeySpace) -> Prompt:
        """Return these tokens with another space's keys, or this prompt if those are its own."""
        if space.seed(self._extras) == self._chain[0]:
            return self
        other = Prompt(space, self._extras)
        other._data = self._data
        return other

    def key(self, index: int, tokens: int, total: int = 0) -> str:
        """Return the key of chunk `index`, when it holds `tokens` tokens of a prompt of `total`.

        A sliding window leaves out what lies before it, so there `total` is part of the key.
        With a total of 0 nothing is left out.
        """
        digest = self._prefix_digest(index, tokens)
        size = self._space.chunk_tokens
        if self._space.windows:
            left_out = [
                min(max(total - window - index * size, 0), size) for window in self._space.windows
            ]
            if any(left_out):
                digest = sha256(b"window" + digest + _encode(left_out)).digest()
        return digest[:KEY_BYTES].hex()

    def keys(self, first: int, end_token: int, total: int = 0) -> list[str]:
        """Return the keys from chunk `first` on, of the tokens before `end_token`."""
        size = self._space.chunk_tokens
        return [
            self.key(start // size, min(size, end_token - start), total)
            for start in range(first * size, end_token, size)
        ]

    def state_keys(self, total: int, chunks: int) -> list[str]:
        """Return the keys of the recurrent state after `total` tokens, if there is one."""
        if not (total and chunks):
            return []
        index, before_last = divmod(total - 1, self._space.chunk_tokens)
        prefix = b"state" + self._prefix_digest(index, before_last + 1)
        return [sha256(prefix + _encode(n)).digest()[:KEY_BYTES].hex() for n in range(chunks)]

    def hash_ahead(self) -> None:
        """Hash all whole chunks now, so that their keys come at once later."""
        self._hash_up_to(len(self) // self._space.chunk_tokens)

    def packed_keys(self) -> bytes:
        """Join the keys of all whole chunks, as KEY_BYTES each, with nothing left out of any."""
        self.hash_ahead()
        return b"".join([digest[:KEY_BYTES] for digest in self._chain[1:]])

    def candidates(self, index: int, lengths: Iterable[int]) -> Iterable[tuple[str, int]]:
        """Yield each (key, tokens) that chunk `index` could have, for those lengths that fit."""
        room = len(self) - index * self._space.chunk_tokens
        return ((self.key(index, tokens), tokens) for tokens in lengths if tokens <= room)

    def _prefix_digest(self, index: int, tokens: int) -> bytes:
        """Return the digest of all chunks before `index`, and of that one's first `tokens`."""
        is_whole = tokens == self._space.chunk_tokens
        whole_chunks = index + 1 if is_whole else index
        if len(self._chain) <= whole_chunks:
            self._hash_up_to(whole_chunks)
        return self._chain[whole_chunks] if is_whole else self._digest(index, tokens)

    def _hash_up_to(self, chunks: int) -> None:
        """Each whole chunk's digest is the SHA-256 of the one before, followed by its tokens."""
        for index in range(len(self._chain) - 1, chunks):
            self._chain.append(self._digest(index, self._space.chunk_tokens))

    def _digest(self, index: int, tokens: int) -> bytes:
        start = index * self._space.chunk_tokens
        body = self._data[start * TOKEN_BYTES : (start + tokens) * TOKEN_BYTES]
        digest = sha256(self._chain[index] + body).digest()
        if self._media:
            media = [item for item in self._media.get(index, ()) if item[0] < start + tokens]
            if media:
                digest = sha256(b"media" + digest + _encode(media)).digest()
        return digest


def token_bytes(tokens: Tokens) -> bytes:
    """Encode token ids as little-endian 32-bit integers."""
    try:
        if isinstance(tokens, (list, tuple, range)):
            return struct.pack(f"<{len(tokens)}i", *tokens)
        array = np.asarray(tokens)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"got {array.dtype} of shape {array.shape}")
        narrow = array.astype("<i4", copy=False)
        if narrow is not array and not np.array_equal(narrow, array):
            raise TypeError("a value needs more than 32 bits")
        return narrow.tobytes()
    except (struct.error, TypeError) as error:
        raise UsageError(f"tokens must be a flat sequence of 32-bit integers: {error}") from None
