"""Chunk keys, against hashlib and struct."""

import hashlib
import random
import struct

import numpy as np
import pytest

from pdtransfer import KeyExtras, UsageError
from pdtransfer.model.keys import KeySpace, token_bytes
from pdtransfer.model.layout import KVGroup, Layout


def space(size):
    return KeySpace(Layout("m", size, (KVGroup((0,), 1, 1, 8, "bfloat16", 1),)))


def digests(seed, tokens, size):
    for start in range(0, len(tokens) - size + 1, size):
        body = struct.pack(f"<{size}i", *tokens[start : start + size])
        yield (seed := hashlib.sha256(seed + body).digest())


def test_keys_are_a_chain_of_sha256_for_any_chunk_size():
    rng = random.Random(0)
    for size in (*range(1, 50), 255, 256, 1000):
        for count in (0, size - 1, size, 2 * size, 5 * size + size // 2):
            tokens = [rng.getrandbits(rng.choice((1, 17, 30))) for _ in range(count)]
            keys = b"".join(digest[:16] for digest in digests(space(size).root, tokens, size))
            for form in (tokens, tuple(tokens), np.array(tokens, np.int64)):
                assert space(size).prompt(form).packed_keys() == keys


@pytest.mark.parametrize("where", [0, 5, 8])
@pytest.mark.parametrize("odd", [-1, 2**30, 2**31 - 1, -(2**31), True, np.int64(7)])
def test_unusual_ints_keep_their_values(odd, where):
    tokens = [*range(where), odd, *range(8 - where)]
    assert token_bytes(tokens) == struct.pack("<9i", *tokens)
    assert space(4).prompt(tokens).packed_keys() == space(4).prompt(tuple(tokens)).packed_keys()


@pytest.mark.parametrize("where", [0, 5, 8])
@pytest.mark.parametrize("bad", [2**31, 2**32 + 1, 1.0, "1", b"1", None, [1], (1,), object()])
def test_what_is_no_token_is_refused(bad, where):
    tokens = [*range(where), bad, *range(8 - where)]
    for convert in (token_bytes, space(4).prompt):
        with pytest.raises(UsageError, match="32-bit"):
            convert(tokens)


def test_a_prompt_that_grows_in_steps_has_the_keys_of_the_whole():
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
        assert keys.prompt(tokens, extras).packed_keys().hex() == "".join(each[: len(tokens) // 4])
