"""A scheduler like vLLM's, with seats, blocks, preemption and pauses, over the production ranks.

A block holds one token. The production `Claims`, `Shares` and `Demand` make the decisions.
"""

import functools
from collections import Counter

from pdtransfer.contract import AwaitedTransfer
from pdtransfer.core import messages as wire
from pdtransfer.core.receive.inbound import Claim, Load
from pdtransfer.core.send.outbound import Outbound, Step
from pdtransfer.engine.orders import Orders, RequestPrompt
from pdtransfer.engine.scheduler.claims import Claims, Prefill
from pdtransfer.engine.scheduler.demand import Demand
from pdtransfer.engine.scheduler.shares import Shares
from pdtransfer.errors import PDError, Preempted
from pdtransfer.model.keys import KeySpace
from tests.sim.fakes import CHUNK, Blocks, Future

ORIGIN = "proxy"
# An engine that waits for news takes an empty step this often.
EMPTY_STEP_S = 0.5


class Job:
    """One request in one engine. A prefill has a `spec`, and a decode has `outputs` to make."""

    def __init__(self, name, tokens, on_end, *, spec=None, proxy=None, awaited=None, outputs=0):
        self.name = name
        self.tokens = tokens
        self.on_end = on_end
        self.spec = spec
        self.proxy = proxy
        self.awaited = awaited
        self.length = len(tokens) + outputs
        self.computed = 0
        self.blocks = 0
        # A decode without `awaited` looks for staged KV.
        self.wants_load = spec is None
        self.is_loaded = False
        self.errors = []
        # A prefill has a request and its KV on each rank. A load has an outcome from each.
        self.parts = {}
        self.outcomes = []
        self.unread_ranks = 0


class Scheduler:
    def __init__(self, world, *, senders, receivers, blocks, seats, step_tokens, step_s):
        self.world = world
        self.senders = senders
        self.receivers = receivers
        self.blocks = self.free = blocks
        self.seats = seats
        self.step_tokens = step_tokens
        self.step_s = step_s
        # Otherwise a prompt is begun as soon as its first step fits, and is preempted more often.
        self.reserves_prompts = world.rng.random() < 0.5
        self.is_paused = self.is_frozen = False
        self.waiting, self.running, self.loading, self.pinned = [], [], [], []
        self.seen = Counter()
        self._claims = Claims()
        self._claims.ranks = len(receivers)
        self._shares = Shares(blocks)
        self._demand = Demand()
        self._orders = Orders()
        self._claims_at_ranks = {}
        self._status = wire.StatusResponse()
        self._is_computing = False
        self._next_step = None
        for node in receivers:
            node.machine.leave_room_for_streams()

    def add(self, job):
        self.waiting.append(job)
        self._demand.add(job.name, ORIGIN)
        if job.spec and job.spec.flow != "held":
            for node in self.senders:
                node.handle(node.machine.promises.make, self._outbound(job, node))
        elif job.wants_load:
            self._claims.make(
                job.name, job.awaited or RequestPrompt(job.tokens, None), self._orders
            )
        self.wake()

    def pause(self, is_paused):
        self.is_paused = is_paused
        self.wake()

    def wake(self, delay_s=0.001):
        self._next_step = self.world.number()
        self.world.after(delay_s, self._step, self._next_step)

    def is_empty(self):
        return not (self.waiting or self.running or self.loading or self.pinned)

    def room(self):
        for job in self.waiting + self.running + self.loading:
            backlog = 0 if job.wants_load else max(len(job.tokens) - job.computed, 0)
            unplaced = max(len(job.tokens) - job.blocks, 0)
            self._demand.update(job.name, backlog=backlog, unplaced=unplaced)
        return wire.Room(
            seats=self.seats,
            step_tokens=self.step_tokens,
            kv_tokens=self.blocks,
            free_tokens=self.free - self._demand.unplaced,
            is_paused=self.is_paused,
            tallies=self._demand.tallies(),
        )

    # ---- a step

    def _step(self, number):
        if number != self._next_step or self._is_computing or self.is_frozen:
            return
        plan = {}
        if not self.is_paused and self._plan_running(plan):
            self._plan_waiting(plan)
        self._shares.end_step()
        self._give_orders()
        self._status = wire.StatusResponse(
            steps=self._status.steps + 1,
            room=self.room(),
            computing_steps=self._status.computing_steps + bool(plan),
        )
        for node in self.senders + self.receivers:
            node.machine.status = self._status
        for job, count in plan.items():
            if job.spec:
                self._extend(job, job.computed + count, is_computed=False)
        if plan:
            self._is_computing = True
            self.world.after(self.step_s, self._end_step, plan)
        elif number == self._next_step and not self.is_paused and not self.is_empty():
            self.wake(EMPTY_STEP_S)

    def _plan_running(self, plan):
        """Return False after a preemption, since vLLM then admits nothing."""
        for job in list(self.running):
            if job not in self.running:
                return False
            count = self._next_count(job, plan)
            while job.computed + count - job.blocks > self.free:
                youngest = self.running[-1]
                self._preempt(youngest)
                if youngest is job:
                    return False
            self._schedule(job, count, plan)
        return True

    def _plan_waiting(self, plan):
        for job in list(self.waiting):
            count = self._next_count(job, plan)
            if len(self.running) >= self.seats or not count:
                return
            if self._must_wait(job):
                continue
            if self._blocks_to_begin(job, count) - job.blocks > self.free:
                return
            self.waiting.remove(job)
            if job.wants_load:
                self._load(job)
                continue
            if job.spec:
                self._shares.take(job, job.spec.addresses, len(job.tokens))
            self.running.append(job)
            self._schedule(job, count, plan)

    def _must_wait(self, job):
        if job.spec:
            return not self._shares.may_take(job.spec.addresses, len(job.tokens))
        if not job.wants_load or not job.awaited:
            return False
        prefill = self._claims.prefill(job.name, job.awaited, self._orders)
        if prefill is Prefill.FAILED:
            self._end_load(job)
        return prefill is Prefill.AWAITED

    def _blocks_to_begin(self, job, count):
        if job.wants_load:
            return len(job.tokens) + 1
        return max(job.computed + count, self.reserves_prompts * len(job.tokens))

    def _next_count(self, job, plan):
        wanted = max(len(job.tokens) - job.computed, 1)
        return min(wanted, self.step_tokens - sum(plan.values()))

    def _schedule(self, job, count, plan):
        if count:
            self._resize(job, max(job.blocks, job.computed + count))
            plan[job] = count

    def _end_step(self, plan):
        self._is_computing = False
        for job, count in plan.items():
            job.computed += count
            if job.spec:
                self._extend(job, job.computed, is_computed=True)
            if job.computed == job.length:
                self._finish(job)
        self.wake(0)

    def _finish(self, job):
        self.running.remove(job)
        self._demand.remove(job.name)
        self.pinned.append(job)
        self._unpin_if_read(job)
        job.on_end(job)

    def _preempt(self, job):
        self.running.remove(job)
        for node, (request, blocks) in job.parts.items():
            if job.spec.flow == "held":
                node.handle(node.machine.requests.fail, request, Preempted())
            else:
                node.handle(node.machine.promises.preempt, request)
            node.mover.fence()
            node.packs.then(blocks.give_back)
        self.seen["preempted prefills"] += bool(job.parts)
        job.parts = {}
        self._shares.give_back(job)
        self._requeue(job)

    def _requeue(self, job):
        job.computed = 0
        self._resize(job, 0)
        # Requests that hold blocks go first, as in vLLM.
        self.waiting.insert(sum(bool(each.blocks) for each in self.waiting), job)

    def _resize(self, job, blocks):
        self.free += job.blocks - blocks
        job.blocks = blocks
        assert self.free >= 0

    # ---- the prefiller's side

    def _outbound(self, job, node):
        return Outbound(
            spec=job.spec,
            prompt=KeySpace(node.layout).prompt(),
            addresses=list(job.spec.addresses),
            proxy=job.proxy,
            reports_failures=True,
            total_tokens=len(job.tokens),
        )

    def _extend(self, job, end, *, is_computed):
        """Each step asks for pages as it is launched, and passes its KV at its end."""
        is_whole = end == len(job.tokens)
        for node in self.senders:
            if node not in job.parts:
                job.parts[node] = self._outbound(job, node), Blocks()
            request, blocks = job.parts[node]
            is_last = is_whole and is_computed
            if is_computed:
                blocks.compute(node.layout, node.weights, job.tokens, end, node.layout.layer_ids)
            job.unread_ranks += is_last
            blocks_free = Future(node, functools.partial(self._has_read, job, blocks, is_last))
            step = Step(
                end_token=end,
                chunks=node.layout.chunks(end) if is_whole else end // CHUNK,
                layer_groups=int(is_computed),
                ends_prompt=is_whole,
                is_last=is_last,
                event=None,
                future=Future(node, functools.partial(self._note, job), blocks_free),
            )
            fresh = job.tokens[len(request.prompt) : end]
            node.handle(node.machine.extend, request, step, fresh, [blocks])

    def _has_read(self, job, blocks, is_last, _):
        if is_last:
            blocks.give_back()
            job.unread_ranks -= 1
            self._unpin_if_read(job)

    def _unpin_if_read(self, job):
        if job in self.pinned and not job.unread_ranks:
            self.pinned.remove(job)
            self._shares.give_back(job)
            self._resize(job, 0)
            self.wake()

    def _note(self, job, outcome):
        if isinstance(outcome, PDError) and not isinstance(outcome, Preempted):
            job.errors.append(outcome)

    # ---- the decoder's side

    def _give_orders(self):
        orders = self._orders
        self._orders = Orders()
        for node in self.receivers:
            for name, order in orders.claims.items():
                self._claim(node, name, order)
            for name in orders.dropped_claims:
                node.handle(node.machine.drop_claim, self._claims_at_ranks.pop((node, name)))
        for job in orders.loads.values():
            for node in self.receivers:
                self._load_at(node, job)

    def _claim(self, node, name, order):
        def has_begun(outcome):
            self._claims.hear({name: [None if isinstance(outcome, PDError) else outcome]})
            self.wake()

        tokens = ()
        if isinstance(order, AwaitedTransfer):
            begun = None if order.sources else Future(node, has_begun)
            claim = Claim(req_id=order.req_id, sources=order.sources, begun=begun)
        else:
            claim = Claim(req_id=None, prompt=KeySpace(node.layout).prompt())
            tokens = order.tokens
        self._claims_at_ranks[node, name] = claim
        node.handle(node.machine.claim, claim, tokens)

    def _load(self, job):
        self._resize(job, self._blocks_to_begin(job, 0))
        self.loading.append(job)
        self._orders.loads[job.name] = job
        job.outcomes = []

    def _load_at(self, node, job):
        blocks = Blocks()

        def loaded(outcome):
            blocks.give_back()
            self._note(job, outcome)
            if not isinstance(outcome, PDError):
                assert blocks.is_right(node.layout, node.weights, job.tokens, 0, outcome)
            job.outcomes.append(outcome)
            if len(job.outcomes) == len(self.receivers):
                self._has_loaded(job)

        load = Load(
            prompt=KeySpace(node.layout).prompt(),
            start=0,
            req_id=job.awaited.req_id if job.awaited else None,
            tables=[blocks],
            after=[],
            future=Future(node, loaded),
        )
        sources = list(job.awaited.sources) if job.awaited else []
        node.handle(node.machine.load, load, job.tokens, sources)

    def _has_loaded(self, job):
        self.loading.remove(job)
        self.wake()
        if all(isinstance(outcome, Preempted) for outcome in job.outcomes):
            self.seen["blocks given back"] += 1
            self._claims.make(job.name, job.awaited, self._orders)
            self._requeue(job)
            return
        self._end_load(job)
        job.is_loaded = set(job.outcomes) == {len(job.tokens)}
        if job.is_loaded:
            job.computed = len(job.tokens)
            self.waiting.insert(0, job)
        else:
            self._requeue(job)

    def _end_load(self, job):
        job.wants_load = False
        self._claims.drop(job.name, self._orders)
