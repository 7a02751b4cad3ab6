"""Huge pages are only ever a matter of speed: no byte may change, whoever is writing."""

import contextlib
import mmap
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pdtransfer.runtime import shared_memory
from pdtransfer.runtime.huge_pages import HUGE_PAGE_BYTES, HugePages
from tests.kit import CHUNK, CHUNK_BYTES, WAIT_S, prompt


@pytest.fixture
def views():
    """The server's mapping and a client's, of eight huge pages and a little."""
    boot, nbytes = uuid.uuid4().hex, 8 * HUGE_PAGE_BYTES + mmap.PAGESIZE
    with contextlib.closing(shared_memory.SharedMemory(boot, nbytes)) as shared:
        yield shared.memory, shared_memory.attach(boot)


def test_each_range_is_made_once_and_only_when_it_is_used(views):
    pages, data = HugePages(views[0]), os.urandom(5000)
    views[1][HUGE_PAGE_BYTES : HUGE_PAGE_BYTES + len(data)] = data
    made = pages.cover(HUGE_PAGE_BYTES - 1, 2)
    assert views[0][: 2 * HUGE_PAGE_BYTES].strip(b"\0") == data.strip(b"\0")
    assert pages.cover(0, 2 * HUGE_PAGE_BYTES) == pages.cover(8 * HUGE_PAGE_BYTES, 1) == 0
    if not made:
        pytest.skip("this system gives shared memory no huge pages")
    assert made <= 2 and pages.cover(0, len(views[0])) <= 6


def test_what_a_client_writes_meanwhile_is_kept(views):
    ours, theirs = (np.frombuffer(view, np.int64) for view in views)
    with ThreadPoolExecutor(1) as thread:
        covering, rounds = thread.submit(HugePages(views[0]).cover, 0, len(views[0])), 0
        while not (rounds and covering.done()):
            theirs += 1
            rounds += 1
        covering.result(WAIT_S)
    assert (ours == rounds).all()


def test_chunks_pass_through_huge_pages_to_the_disk_and_back(site):
    sizes, tokens = {"ram": 2 * HUGE_PAGE_BYTES // CHUNK_BYTES, "disk": 8}, prompt(1, 4 * CHUNK)
    server, engine = site.serve(**sizes), site.engine()
    engine.save(tokens)
    engine.settled()
    assert engine.restore(tokens) == 4 * CHUNK
    server.close()
    site.serve(**sizes)
    assert site.engine().restore(tokens) == 4 * CHUNK
