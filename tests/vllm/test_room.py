"""What an engine's status says of its room, on vLLM's own scheduler."""

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from pdtransfer.core import messages as wire
from pdtransfer.core.messages import MAX_ORIGINS, Tally
from tests.kit import prompt
from tests.vllm.rig import TOKENS, hold, hybrid, run, settle


def room(engine):
    """Read the room as a proxy would."""
    ends = engine.ranks[0].connector.worker.peers.ends
    return wire.decode(wire.encode(ends["receiver"].machine.status)).room


@pytest.mark.parametrize("specs", [None, hybrid()], ids=["full", "windows"])
def test_the_room_follows_each_step_and_ends_empty(engine, specs):
    one = engine(specs, max_num_batched_tokens=128, max_num_seqs=3)
    empty = room(one)
    assert (empty.seats, empty.step_tokens, empty.tallies) == (3, 128, {})
    assert empty.free_tokens == empty.kv_tokens >= 128 * 16 // 2
    first = one.add(TOKENS, {"pd_origin": "a"})
    one.add(prompt(1, 100), {"pd_origin": "a"}, max_tokens=300)
    one.add(prompt(2, 50), {"pd_origin": "b", "do_remote_prefill": True, "pd_req_id": "late"})
    one.step()
    assert room(one).tallies == {"a": Tally(requests=2, backlog=300), "b": Tally(requests=1)}
    assert room(one).free_tokens <= empty.kv_tokens - 350
    one.step()
    assert room(one).tallies["a"] == Tally(requests=2, backlog=172)
    run(first, one)
    one.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    settle(one)
    assert room(one) == empty


def test_pinned_blocks_are_not_free_and_a_pause_shows(engine):
    one = engine()
    empty = room(one)
    hold(one, TOKENS)
    one.step()
    assert room(one).tallies == {}
    assert room(one).free_tokens <= empty.kv_tokens - len(TOKENS)
    for state, is_paused in (PauseState.PAUSED_ALL, True), (PauseState.UNPAUSED, False):
        one.scheduler.set_pause_state(state)
        one.step()
        assert room(one).is_paused == is_paused


def test_odd_origins_and_too_many_are_counted_as_none(engine):
    one = engine()
    odd = [7, ["a"], "x" * 300, "\ud800"]
    for origin in [*map(str, range(MAX_ORIGINS + 5)), *odd]:
        one.add([1, 2], {"pd_origin": origin})
    one.step()
    assert len(room(one).tallies) == MAX_ORIGINS
    assert room(one).tallies[""].requests == 6 + len(odd)
