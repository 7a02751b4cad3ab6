"""Conversations stay where their KV is, and skip a prefiller that would not pay."""

import heapq
import itertools
import json
import random
from collections import Counter

import pytest

from pdtransfer.core import hints
from pdtransfer.core.messages import HintsRequest
from pdtransfer.proxy.http.apis import CHAT
from pdtransfer.proxy.http.bodies import Body
from pdtransfer.proxy.queue.ticket import Shortcut, State
from pdtransfer.proxy.replay.hits import count_hits
from pdtransfer.proxy.request.completion import Completion
from pdtransfer.proxy.routing.policies import CacheAware
from pdtransfer.proxy.routing.prompts import Outline
from tests.proxy.test_queue import Among, new_queue, room, submit
from tests.proxy.test_queue_in_proxy import status
from tests.proxy.test_routing import conversations

DECODERS = range(8)
CACHING = room(caches_prefixes=True)


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def outline(*texts):
    return Completion(Body(json.dumps({"messages": chat(*texts)}).encode()), CHAT).outline


def talk(users, *, proxies, has_hints, system_blocks, longest_pause_s):
    """Return the share of later turns that move, and the busiest decoder's load over the mean."""
    rng, fresh = random.Random(0), itertools.count(system_blocks)
    policies = [CacheAware() for _ in range(proxies)]
    prompts = [[*range(system_blocks), next(fresh)] for _ in range(users)]
    turns = sorted((rng.uniform(0, longest_pause_s), user, 0, None) for user in range(users))
    running, moves, busy_s = [], [], Counter()
    while turns:
        now, user, turn, last = heapq.heappop(turns)
        policy = rng.choice(policies)
        running = [each for each in running if each[0] > now]
        seen = Counter(decoder for _, decoder, its in running if has_hints or its is policy)
        blocks = prompts[user]
        answer = range(len(blocks) - 2, len(blocks) - 1) if turn else range(0)
        prompt = Outline(blocks=blocks, last_answer=answer, opening=user)
        decoder = policy.assign_decoder(
            {x: seen[x] for x in DECODERS}, prompt, hears_others=has_hints
        )
        for other in policies if has_hints else ():
            if other is not policy:
                other.hear(decoder, blocks)
        seconds = rng.uniform(0.3, 1.5)
        running.append((now + seconds, decoder, policy))
        busy_s[decoder] += seconds
        moves += [decoder != last] * bool(turn)
        prompts[user] = [*blocks, next(fresh), next(fresh)]
        if turn < 9:
            heapq.heappush(
                turns, (now + seconds + rng.uniform(0, longest_pause_s), user, turn + 1, decoder)
            )
    return sum(moves) / len(moves), max(busy_s.values()) * len(DECODERS) / busy_s.total()


@pytest.mark.parametrize("longest_pause_s", [0.5, 8])
@pytest.mark.parametrize("system_blocks", [0, 20])
@pytest.mark.parametrize("proxies", [1, 3])
@pytest.mark.parametrize("users", [96, 256])
def test_conversations_stay_and_the_load_is_even(users, proxies, system_blocks, longest_pause_s):
    moved, load = talk(
        users,
        proxies=proxies,
        has_hints=True,
        system_blocks=system_blocks,
        longest_pause_s=longest_pause_s,
    )
    assert moved <= 0.1 and load <= 1.25


def test_proxies_that_hear_nothing_of_each_other_still_agree_on_most_turns():
    moved, load = talk(256, proxies=3, has_hints=False, system_blocks=20, longest_pause_s=0.5)
    assert moved <= 0.2 and load <= 1.5


def test_a_much_busier_decoder_loses_its_conversation():
    policy, first = CacheAware(), outline("a" * 2000)
    assert policy.assign_decoder({"a": 0, "b": 1}, first, hears_others=True) == "a"
    second, third = outline("a" * 2000, "b", "c"), outline("a" * 2000, "b", "c", "d", "e")
    assert policy.assign_decoder({"a": 3, "b": 1}, second, hears_others=True) == "a"
    assert policy.assign_decoder({"a": 40, "b": 1}, third, hears_others=True) == "b"


def test_a_full_fleet_keeps_a_conversation_at_home():
    queue, needs = new_queue(d=room(seats=16), e=room(seats=16)), Among("", "de")
    first = submit(queue, needs=needs, prompt=outline("Hello"))
    others = [submit(queue, 1, needs=needs) for _ in range(31)]
    queue.end(next(each for each in others if each.decoder != first.decoder), 0.0)
    assert (
        submit(queue, needs=needs, prompt=outline("Hello", "Yes?", "More")).decoder == first.decoder
    )


def test_three_proxies_keep_the_hits_of_one():
    trace = conversations(1, 8, 0.7)
    trace = [type(each)(each.hash_ids, each.timestamp * 300) for each in trace]
    one, three = (count_hits(trace, 4, 20_000, proxies).hit_rate for proxies in (1, 3))
    assert three >= 0.95 * one


def test_the_board_gives_each_proxy_the_others_hints_once_and_is_bounded():
    board = hints.HintBoard()
    assert board.answer(HintsRequest("a", [b"1", b"2"], 0)).hints == []
    answer = board.answer(HintsRequest("b", [b"3"], 0))
    assert (answer.hints, answer.until) == ([b"1", b"2"], 3)
    assert board.answer(HintsRequest("b", [], 3)).hints == []
    assert board.answer(HintsRequest("a", [], 2)).hints == [b"3"]
    assert board.answer(HintsRequest("a", [], 99)).hints == []
    board.answer(HintsRequest("a", [bytes(1 << 16)] * 100, 0))
    assert sum(map(len, board.answer(HintsRequest("c", [], 0)).hints)) == hints.MOST_BYTES


async def test_a_proxy_hears_through_the_engines_where_another_sent_a_conversation(rig):
    engines = await rig.engines(*["sender"] * 3, *["receiver"] * 3)
    for engine in engines:
        engine.status = status(seats=100)
    proxies = [await rig.proxy(*engines, min_prefill_tokens=0) for _ in range(2)]

    async def pairs(proxy, *later):
        rig.url = f"http://127.0.0.1:{proxy.port}"
        found = {}
        for number in random.Random(len(later)).sample(range(9), 9):
            body = {"messages": chat(f"{number} " * 2000, *later)}
            reply = await rig.call("POST", "/v1/chat/completions", json=body)
            found[number] = reply.headers["Server-Timing"].split('"')[1]
        return found

    first = await pairs(proxies[0])
    boards = proxies[1].context.dispatcher._hints._boards
    await rig.eventually(lambda: sum(board.read for board in boards.values()) == 18)
    second = await pairs(proxies[1], "Yes?", "More")
    assert all(second[number].split()[-1] == pair.split()[-1] for number, pair in first.items())
    # A prefiller may give up a hit, to even the work out.
    assert len(first.items() & second.items()) >= 7
    assert len({pair.split()[-1] for pair in first.values()}) == 3


def ask(queue, prompt, now=0.0):
    return submit(queue, now=now, prompt=prompt, may_take_shortcut=True)


def taught(step_s, **rooms):
    """A queue that has seen prompts take 0.1 ms a token, and steps take `step_s`."""
    queue = new_queue(**{"d": CACHING} | rooms)
    ticket = submit(queue, 1000)
    queue.first_token(ticket, 0.1)
    queue.end(ticket, 0.1 + 10 * step_s, 11)
    return queue


def test_a_tiny_prompt_and_a_short_next_turn_skip_the_prefiller():
    queue, history = new_queue(d=CACHING), ["a" * 4000, "b" * 4000]
    for texts, shortcut in [
        (["Hello"], Shortcut.SHORT),
        (history[:1], None),
        ([*history, "Why?"], Shortcut.CACHED),
        ([*history, "Why?", "c", "d" * 4000], None),
        (["another", "b" * 4000, "Why?"], None),
    ]:
        ticket = ask(queue, outline(*texts))
        assert (ticket.shortcut, ticket.prefiller) == (shortcut, None if shortcut else "p")
        queue.end(ticket, 0.0)


@pytest.mark.parametrize("loss", ["no prefix cache", "evicted", "a long answer", "a pause"])
def test_a_history_that_may_be_gone_goes_to_the_prefiller(loss):
    small = room(caches_prefixes=loss != "no prefix cache", kv_tokens=20_000)
    queue = new_queue(d=small)
    queue.end(ask(queue, outline("a" * 4000)), 0.0)
    other = ask(queue, outline("z" * (40_000 if loss == "evicted" else 4)))
    queue.end(other, 0.0, 10_000 if loss == "a long answer" else 0)
    if loss == "a pause":
        queue.hear("d", room(caches_prefixes=True, is_paused=True))
        queue.hear("d", small)
    assert ask(queue, outline("a" * 4000, "b", "Why?")).prefiller == "p"


@pytest.mark.parametrize(
    ("step_s", "backlog", "most"),
    [(0.01, 0, 100), (0.04, 0, 400), (0.04, 100, 500), (0.04, 1900, 800)],
)
def test_the_limit_follows_the_measured_times_and_the_prefillers_queue(step_s, backlog, most):
    for tokens, skips in [(most - 2, True), (most + 2, False)]:
        queue = taught(step_s)
        if backlog:
            submit(queue, backlog)
        assert bool(ask(queue, Outline(tokens=tokens)).shortcut) == skips


def test_a_tiny_prompt_does_not_wait_behind_those_that_need_a_prefiller():
    queue = new_queue()
    *_, waiting = [ask(queue, Outline(tokens=1500)) for _ in range(3)]
    assert ask(queue, Outline(tokens=5)).state is State.STARTED and waiting.state is State.WAITING


def test_shortcuts_take_a_small_share_of_a_busy_decoders_time():
    queue = taught(0.04)
    queue.prefilled(submit(queue, 1), 0.0)
    seconds = 0.0
    for step in range(2000):
        ticket = ask(queue, Outline(tokens=300), now=step * 0.05)
        seconds += 0.03 * bool(ticket.shortcut)
        queue.end(ticket, step * 0.05)
    assert 9 <= seconds <= 11


@pytest.mark.parametrize(
    ("least", "content", "outcome"),
    [
        (None, "Hello", "short"),
        (0, "Hello", "streamed"),
        (100, "Hello", "skipped"),
        (None, [{"type": "image_url", "image_url": {"url": "http://a/b.png"}}], "streamed"),
    ],
)
async def test_the_outcome_says_why_a_prefiller_was_skipped(rig, least, content, outcome):
    prefiller, decoder = await rig.engines("sender", "receiver")
    decoder.status = status()
    await rig.proxy(prefiller, decoder, min_prefill_tokens=least)
    await rig.eventually(
        lambda: rig.context.dispatcher.origin_at(rig.context.fleet.roster.decoders[0])
    )
    await rig.call("POST", "/v1/chat/completions", json={"messages": chat(content)})
    assert f'prefills_total{{outcome="{outcome}"}} 1.0' in await rig.metrics()
