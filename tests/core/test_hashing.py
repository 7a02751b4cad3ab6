"""The native chain and list reader, against hashlib and struct."""

import hashlib
import platform
import random
import struct
from pathlib import Path

import numpy as np
import pytest

from pdtransfer import KeyExtras, UsageError, hashing
from pdtransfer.keys import KeySpace, token_bytes
from pdtransfer.layout import Group, Layout

SEED = bytes(range(32))


@pytest.fixture(autouse=True, params=["native", "lists unread", "no library"])
def native(request, monkeypatch):
    if request.param == "lists unread":
        monkeypatch.setattr(hashing, "_reads_lists", False)
    if request.param == "no library":
        monkeypatch.setattr("pdtransfer.native.library", None)
    return request.param == "native"


def space(size):
    return KeySpace(Layout("m", size, (Group((0,), 1, 1, 8, "bfloat16", 1),)))


def digests(seed, tokens, size):
    for start in range(0, len(tokens) - size + 1, size):
        body = struct.pack(f"<{size}i", *tokens[start : start + size])
        yield (seed := hashlib.sha256(seed + body).digest())


def test_the_fast_paths_are_taken_where_they_can_be(native):
    assert (hashing.int32s([0, 1, 2**30 - 1]) is not None) == native
    has_sha = platform.machine() == "x86_64" and " sha_ni" in Path("/proc/cpuinfo").read_text()
    assert (hashing.chain_list(SEED, [0, 1], 1, 16) is not None) == (native and has_sha)


def test_chunks_of_every_padding_are_hashed_as_hashlib_does():
    rng = random.Random(0)
    for size in (*range(1, 50), 255, 256, 1000):
        for count in (0, size - 1, size, 2 * size, 5 * size + size // 2):
            tokens = [rng.getrandbits(rng.choice((1, 17, 30))) for _ in range(count)]
            assert hashing.chain(SEED, token_bytes(tokens), size) == b"".join(
                digests(SEED, tokens, size)
            )
            keys = b"".join(digest[:16] for digest in digests(space(size).root, tokens, size))
            for form in (tokens, tuple(tokens), np.array(tokens, np.int64)):
                assert space(size).packed_keys(form) == keys


@pytest.mark.parametrize("where", [0, 5, 8])
@pytest.mark.parametrize("odd", [-1, 2**30, 2**31 - 1, -(2**31), True, np.int64(7)])
def test_unusual_ints_keep_their_values(odd, where):
    tokens = [*range(where), odd, *range(8 - where)]
    assert token_bytes(tokens) == struct.pack("<9i", *tokens)
    assert space(4).packed_keys(tokens) == space(4).packed_keys(tuple(tokens))


@pytest.mark.parametrize("where", [0, 5, 8])
@pytest.mark.parametrize("bad", [2**31, 2**32 + 1, 1.0, "1", b"1", None, [1], (1,), object()])
def test_what_is_no_token_is_refused(bad, where):
    tokens = [*range(where), bad, *range(8 - where)]
    for convert in (token_bytes, space(4).packed_keys):
        with pytest.raises(UsageError, match="32-bit"):
            convert(tokens)


def test_runs_between_media_give_the_keys_of_one_chunk_at_a_time():
    rng, keys = random.Random(0), space(4)
    for _ in range(200):
        tokens = rng.choices(range(1000), k=rng.randrange(60))
        media = [(rng.randrange(64), "image") for _ in range(rng.randrange(4))]
        extras = KeyExtras(salt=rng.choice((None, "salt")), media=media)
        slow, growing = keys.prompt(tokens, extras), keys.prompt((), extras)
        each = [slow.key(at // 4, min(4, len(tokens) - at)) for at in range(0, len(tokens), 4)]
        while len(growing) < len(tokens):
            growing.extend(tokens[len(growing) :][: rng.randrange(30)])
            assert growing.keys(0, len(growing) // 4 * 4) == each[: len(growing) // 4]
        assert growing.keys(0, len(tokens)) == each
        assert keys.packed_keys(tokens, extras).hex() == "".join(each[: len(tokens) // 4])
