"""Bugs that the simulation must find. Each overrides one small method of the production code."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from pdtransfer.cache.client import route
from pdtransfer.cache.client.saves import Saves
from pdtransfer.cache.server.fetch import Fetch
from pdtransfer.cache.server.machine import CacheMachine
from pdtransfer.cache.tiers.drive_tier import DriveTier
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.core.actions import Resolve
from pdtransfer.core.courier import CourierMachine
from pdtransfer.core.eviction import Ring
from pdtransfer.core.ledger import Ledger
from pdtransfer.core.receive.admission import Admission
from pdtransfer.core.receive.commits import Commits
from pdtransfer.core.receive.inbound import Inbound
from pdtransfer.core.receive.loads import Loads
from pdtransfer.core.receive.mailbox import Mailbox
from pdtransfer.core.receive.turnstile import Turnstile
from pdtransfer.core.receive.unpacks import Unpacks
from pdtransfer.core.seals import Sealer
from pdtransfer.core.send.held import HeldRequests
from pdtransfer.core.send.outbound import Leg, Outbound
from pdtransfer.core.send.peers import Peers
from pdtransfer.core.waiting import Pulse
from pdtransfer.engine.scheduler.claims import Claims, Prefill
from pdtransfer.engine.scheduler.shares import Shares
from pdtransfer.runtime.mover import Mover


class Bug(NamedTuple):
    owner: type
    method: str
    override: Callable
    # The simulation must fail with an error that matches this regular expression.
    symptom: str
    # The search begins at this seed, which saves time for as long as that seed finds the bug.
    first_seed: int = 0


def returns(value):
    return lambda self, *arguments: value


def does_nothing(self, *arguments):
    pass


def reuses_the_page_without_evicting(ring, page, evict):
    del ring._unpinned_by_page[page]


def forgets_only_the_requests_own_count(admission, inbound):
    inbound.reserved = 0


def takes_all_parts_for_compressed_if_any_is(commits, commit):
    return [[bool(commit.compressed)] * len(commit.chunks)] * len(commit.slices)


def unpins_at_once(remote, chunks):
    while chunks:
        chunk = chunks.pop()
        remote._tiers.end_filling(chunk, None)
        remote._tiers.ram.unpin(chunk)


def beats_whatever_the_engine_does(pulse, steps, now, *, is_paused):
    pulse.at = now


def never_beats(pulse, steps, now, *, is_paused):
    pass


def seals_with(change, seal_of=Sealer._seal_of):
    """`change` edits what a seal covers: the token, the request's id and the request's digest."""
    return lambda sealer, *covered: seal_of(sealer, *change(*covered))


def ignores_the_secret(sealer, secret, init=Sealer.__init__):
    init(sealer, None)


def sends_once(kind, send=CourierMachine._send):
    """`kind` names the courier's errands that are not repeated."""

    def override(courier, place, errand, now):
        is_repeat = errand.tries and getattr(courier, kind).get(place) is errand
        send(courier, place, errand, now)
        if is_repeat:
            courier.out.pop()

    return override


def forgets_what_it_delivers(mailbox, caller, req_id, token, deliver=Mailbox._deliver):
    deliver(mailbox, caller, req_id, token)
    mailbox._tokens.pop(req_id)


def keeps_the_errand_after_a_token(courier, place, outcome):
    if errand := courier.collections.get(place):
        courier.out.append(Resolve(errand.future, outcome))
    if isinstance(outcome, Exception):
        courier.collections.pop(place, None)


def never_drops_a_chunk(request, layout, drop=Outbound.drop_last_token):
    if request.total_tokens % layout.chunk_tokens != 1:
        drop(request, layout)


def shortens_a_state_too(held, request, pull, now, start=HeldRequests._start):
    if request.spec.hands_over and pull.tokens < request.total_tokens and request.latest.is_last:
        request.drop_last_token(held._layout)
    start(held, request, pull, now)


IN_THE_FLEET = {
    "a page is reused while a write may land": Bug(
        owner=Inbound,
        method="may_be_written",
        override=returns(False),
        symptom="not kept for it",
    ),
    "a key is readable after its first slice": Bug(
        owner=Commits,
        method="_is_covered",
        override=returns(True),
        symptom="wrong byte",
    ),
    "a repeated commit counts twice": Bug(
        owner=Commits,
        method="_is_repeat",
        override=returns(False),
        symptom="wrong byte",
        first_seed=80,
    ),
    "the sender confirms with a write under way": Bug(
        owner=Leg,
        method="is_writing",
        override=returns(False),
        symptom="not kept for it|KeyError",
    ),
    "a restarted receiver is still known by its address": Bug(
        owner=Peers,
        method="_forget_addresses",
        override=does_nothing,
        symptom="with no fault|no rest",
        first_seed=9,
    ),
    "an evicted chunk keeps its key": Bug(
        owner=Ring,
        method="_vacate",
        override=reuses_the_page_without_evicting,
        symptom="a page|page is free",
    ),
    "a failed request keeps its reservation": Bug(
        owner=Admission,
        method="_drop_reservation",
        override=forgets_only_the_requests_own_count,
        symptom="reserved in vain",
    ),
    "the proxy is told twice": Bug(
        owner=Leg,
        method="owes_report",
        override=lambda leg: leg.notifies,
        symptom="heard twice",
    ),
    "the proxy is told too soon": Bug(
        owner=Inbound,
        method="has_arrived",
        override=lambda inbound: inbound.fault is None,
        symptom="notified before",
    ),
    "ranks admit in different orders": Bug(
        owner=Turnstile,
        method="_fits_every_rank",
        override=returns(True),
        symptom="with no fault: PoolFull",
    ),
    "a load ends while its blocks are being written": Bug(
        owner=Unpacks,
        method="_writes_blocks_of",
        override=returns(False),
        symptom="after their load",
    ),
    "one sender may take the whole pool": Bug(
        owner=Admission,
        method="_most_for_one_sender",
        override=lambda admission, usable_pages: max(usable_pages, 1),
        symptom="no progress|never heard",
    ),
    "a reset leaves old chunks readable": Bug(
        owner=Ledger,
        method="forget_all",
        override=does_nothing,
        symptom="wrong byte",
        first_seed=79,
    ),
    "a kernel does not wait for the engine": Bug(
        owner=Mover,
        method="_wait_for_engine",
        override=does_nothing,
        symptom="wrong byte",
    ),
    "a pack is launched after its cancel": Bug(
        owner=Mover,
        method="_is_revoked",
        override=returns(False),
        symptom="given back",
    ),
    "an unpack verifies nothing": Bug(
        owner=Mover,
        method="_damaged_chunks",
        override=returns([]),
        symptom="a wrong byte'",
        first_seed=16,
    ),
    "a part that stayed raw is unpacked as compressed": Bug(
        owner=Commits,
        method="_compressed_parts",
        override=takes_all_parts_for_compressed_if_any_is,
        symptom="wrong byte",
    ),
}

IN_THE_HAND_OVER = {
    "a seal leaves out the request's id": Bug(
        owner=Sealer,
        method="_seal_of",
        override=seals_with(lambda token, req_id, digest: (token, "", digest)),
        symptom="foreign token",
    ),
    "a seal leaves out the prompt": Bug(
        owner=Sealer,
        method="_seal_of",
        override=seals_with(lambda token, req_id, digest: (token, req_id, b"")),
        symptom="foreign token",
    ),
    "a seal leaves out the logprobs": Bug(
        owner=Sealer,
        method="_seal_of",
        override=seals_with(lambda token, *rest: (structs.replace(token, logprobs=[]), *rest)),
        symptom="foreign token",
        first_seed=18,
    ),
    "a seal leaves out the engine": Bug(
        owner=Sealer,
        method="name_engine",
        override=does_nothing,
        symptom="foreign token",
    ),
    "a seal leaves out the secret": Bug(
        owner=Sealer,
        method="__init__",
        override=ignores_the_secret,
        symptom="foreign token",
    ),
    "a post is not repeated": Bug(
        owner=CourierMachine,
        method="_send",
        override=sends_once("posts"),
        symptom="token never came",
        first_seed=13,
    ),
    "a collection is not repeated": Bug(
        owner=CourierMachine,
        method="_send",
        override=sends_once("collections"),
        symptom="token never came",
    ),
    "a token is forgotten once it is collected": Bug(
        owner=Mailbox,
        method="_deliver",
        override=forgets_what_it_delivers,
        symptom="token never came",
        first_seed=38,
    ),
    "a mailbox keeps its tokens for ever": Bug(
        owner=Mailbox,
        method="tick",
        override=does_nothing,
        symptom="no rest",
    ),
    "a collection goes on after its token has come": Bug(
        owner=CourierMachine,
        method="_end_collection",
        override=keeps_the_errand_after_a_token,
        symptom="ended twice",
    ),
    "a collection cannot be stopped": Bug(
        owner=CourierMachine,
        method="stop_collecting",
        override=does_nothing,
        symptom="no rest|collection hangs",
    ),
    "a short pull gets the last token too": Bug(
        owner=Outbound,
        method="drop_last_token",
        override=does_nothing,
        symptom="with no fault",
    ),
    "a short pull gets a last token that has a chunk to itself": Bug(
        owner=Outbound,
        method="drop_last_token",
        override=never_drops_a_chunk,
        symptom="with no fault",
    ),
    "a short pull gets a state that has the last token in it": Bug(
        owner=HeldRequests,
        method="_start",
        override=shortens_a_state_too,
        symptom="wrong byte|state was not refused",
        first_seed=18,
    ),
}

UNDER_LOAD = {
    "a decoder gives its blocks to a request whose prefill has not begun": Bug(
        owner=Claims,
        method="prefill",
        override=returns(Prefill.BEGUN),
        symptom="computed twice.*no room in sight",
    ),
    "no claim is renewed": Bug(
        owner=Pulse,
        method="take",
        override=never_beats,
        symptom="computed twice",
    ),
    "a decoder does not wait for a prefiller's queue": Bug(
        owner=Loads,
        method="hear_promises",
        override=does_nothing,
        symptom="computed twice",
    ),
    "a promise ends before the first page is asked for": Bug(
        owner=Peers,
        method="_promised_to",
        override=lambda peers, peer: list(peers.promised.get(peer.address, ())),
        symptom="computed twice",
    ),
    "our own thread passes for progress": Bug(
        owner=Pulse,
        method="take",
        override=beats_whatever_the_engine_does,
        symptom="a frozen decoder kept",
    ),
    "staged requests may fill the pool": Bug(
        owner=Admission,
        method="_may_stage",
        override=returns(True),
        symptom="computed twice",
    ),
    "one decoder may hold all of a prefiller's blocks": Bug(
        owner=Shares,
        method="may_take",
        override=returns(True),
        symptom="starved another",
    ),
}

IN_THE_CACHE = {
    "the cache reuses a silent client's pages at once": Bug(
        owner=CacheMachine,
        method="_may_be_written",
        override=returns(False),
        symptom="not kept for it",
    ),
    "a hit is not pinned while it loads": Bug(
        owner=CacheMachine,
        method="_will_be_read",
        override=returns(False),
        symptom="was readable",
    ),
    "a page is reused while the remote store may still write it": Bug(
        owner=RemoteTier,
        method="_give_up_get",
        override=unpins_at_once,
        symptom="not kept for it",
    ),
    "a chunk is built before its sources have arrived": Bug(
        owner=Fetch,
        method="_have_arrived",
        override=returns(True),
        symptom="wrong byte",
    ),
    "a cache client reuses a page that it is still copying": Bug(
        owner=route.Batch,
        method="take_pages",
        override=lambda batch: batch.pages.copy(),
        symptom="a copy uses it",
    ),
    "a chunk that did not fit its page is stored": Bug(
        owner=Saves,
        method="_overflows",
        override=returns(False),
        symptom="was readable",
    ),
    "a read that fails deletes its file": Bug(
        owner=DriveTier,
        method="_is_reason_to_delete",
        override=lambda tier, flaw: flaw is not None,
        symptom="a sound entry",
    ),
}
