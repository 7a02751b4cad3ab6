"""What each step saves to each store, and how long the blocks stay for that."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pdtransfer.core.spec import TransferSpec
from pdtransfer.engine.orders import Blocks, Orders, RequestPrompt, SaveOrder
from pdtransfer.engine.scheduler.shares import Shares
from pdtransfer.integrations.vllm.compat import RequestStatus
from pdtransfer.integrations.vllm.groups import NULL_BLOCK, Group, for_workers
from pdtransfer.integrations.vllm.scheduler.pins import Pins
from pdtransfer.integrations.vllm.scheduler.prompts import prompt_of
from pdtransfer.integrations.vllm.scheduler.store import NextSave, Store

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


@dataclass(eq=False, slots=True)
class _Save:
    """One request's way to one store. Each worker has a handle for it, under this number."""

    number: int
    request: Request
    store: Store
    # A save to another engine is a transfer, and has this spec.
    spec: TransferSpec | None
    # A stopped save's KV is from before a reset.
    is_stopped: bool = False
    # So many tokens have been ordered. Before the first step this is -1.
    tokens: int = -1
    # The save's last step has been ordered, or it has been cancelled.
    is_whole: bool = False
    is_cancelled: bool = False
    # A finished request's transfer stays open until its blocks are read, so a pause can cancel it.
    owes_close: bool = False
    # Each rank owes one answer for each step.
    answers_due: int = 0
    # The request had so many tokens from a hit or a load, before its first step.
    began_at: int = -1

    @property
    def is_held(self) -> bool:
        return self.spec is not None and self.spec.flow == "held"

    @property
    def queued_spec(self) -> TransferSpec | None:
        """The spec of a transfer that names its decoder, and has not begun."""
        return None if self.is_held or self.tokens >= 0 else self.spec


class Saves:
    def __init__(self, groups: list[Group], pins: Pins, *, blocks: int, speculates: bool) -> None:
        self._groups = groups
        self._speculates = speculates
        self._states = [number for number, group in enumerate(groups) if group.is_state]
        self._pins = pins
        self._shares = Shares(blocks)
        self._numbers = itertools.count()
        self.ranks = 0
        self._by_name: dict[str, list[_Save]] = {}
        self._unanswered: dict[int, _Save] = {}
        self._unanswered_by_store: Counter[Store] = Counter()
        self._postponed: list[SaveOrder] = []
        # These saves have come since the last step.
        self._new: list[_Save] = []

    def add(self, request: Request, store: Store, is_stopped: bool = False) -> None:
        save = _Save(
            number=next(self._numbers),
            request=request,
            store=store,
            spec=store.decoder_of(request),
            is_stopped=is_stopped,
        )
        self._by_name.setdefault(request.request_id, []).append(save)
        self._new.append(save)

    def is_busy(self, store: Store) -> bool:
        return self._unanswered_by_store[store] > 0

    def may_begin(self, request: Request) -> bool:
        """Tell whether a request's decoder has room for it in its share of our blocks."""
        return all(
            self._shares.may_take(save.spec.addresses, self._count_blocks(request))
            for save in self._by_name.get(request.request_id, ())
            if save.spec and not save.is_whole
        )

    def allocated(self, request: Request) -> None:
        for save in self._by_name.get(request.request_id, ()):
            if save.spec and not save.is_whole:
                self._shares.take(save, save.spec.addresses, self._count_blocks(request))

    def step(self, output: SchedulerOutput, unverified: Container[str], orders: Orders) -> None:
        for name in output.preempted_req_ids or ():
            self._start_again(name, orders, stays_stopped=False)
        waiting = self._waiting_for_first_token(output)
        orders.saves += [order for order in self._postponed if order.number not in waiting]
        self._postponed = [order for order in self._postponed if order.number in waiting]
        self._shares.end_step()
        self._order_steps(output, unverified, waiting, orders)
        # A request that begins at once needs no promise, so an idle engine makes none.
        for save in self._new:
            if save.queued_spec and not save.is_cancelled:
                orders.promises.append(save.queued_spec)
        self._new = []

    def answered(self, numbers: Iterable[int], orders: Orders) -> None:
        for number in numbers:
            save = self._unanswered[number]
            save.answers_due -= 1
            if not save.answers_due:
                del self._unanswered[number]
                self._unanswered_by_store[save.store] -= 1
                if save.is_whole or save.store.saves_each_step_alone:
                    self._release(save)
                if save.owes_close and not save.is_cancelled:
                    orders.closes.append(save.number)

    def load_failed(self, name: str, orders: Orders) -> None:
        self._start_again(name, orders, stays_stopped=True)

    def finished(self, name: str, served: bool, blocks: Blocks, orders: Orders) -> None:
        for save in self._by_name.pop(name, ()):
            if served and self._states and save.store.saves_each_step_alone:
                orders.saves += self._last_state(save, blocks)
            if not (save.store.saves_each_step_alone or (served and save.is_whole)):
                self._cancel(save, orders)
                if save.queued_spec:
                    orders.withdrawals.append(save.queued_spec)
            elif save.tokens >= 0:
                self._pins.outlives(save)
                save.owes_close = bool(save.spec and save.answers_due)
                if not save.owes_close:
                    orders.closes.append(save.number)

    def call_off_transfers(self, orders: Orders) -> None:
        """Stop each transfer that has blocks still to read. An unfinished one starts again."""
        for save in list(self._unanswered.values()):
            if save.spec is None or save.is_cancelled:
                continue
            if save.is_whole:
                self._cancel(save, orders)
            else:
                self._by_name[save.request.request_id].remove(save)
                self._replace(save, orders, stays_stopped=False)

    def will_reset(self, orders: Orders, *, is_paused: bool) -> None:
        """A reset needs all blocks, so no transfer may outlive its preemption. Nor may one outlive
        its request in a paused engine, which would never see it end."""
        for save in list(self._unanswered.values()):
            if save.spec is None or not save.is_whole:
                continue
            is_preempted = save.request.status == RequestStatus.PREEMPTED
            if (is_preempted and not save.is_held) or (is_paused and save.request.is_finished()):
                self._cancel(save, orders)

    def stop_begun(self, store: Store) -> None:
        """Save no more there of the requests that have KV already. A transfer is left to the
        workers, which fail it, so that its decoder hears."""
        for save in itertools.chain(*self._by_name.values()):
            if save.store is store and store.saves_each_step_alone:
                save.is_stopped = save.request.num_computed_tokens > 0

    def _waiting_for_first_token(self, output: SchedulerOutput) -> list[int]:
        """List the saves that wait, by number. Their kernels would slow a prefill, and their
        threads the engine's. Beside other requests they would only delay another's token."""
        if len(output.num_scheduled_tokens) != 1:
            return []
        (name,) = output.num_scheduled_tokens
        return [
            save.number
            for save in self._by_name.get(name, ())
            if save.store.saves_may_wait and not save.request.num_output_tokens
        ]

    def _order_steps(
        self,
        output: SchedulerOutput,
        unverified: Container[str],
        waiting: Container[int],
        orders: Orders,
    ) -> None:
        if not self._by_name:
            return
        for name, scheduled in output.num_scheduled_tokens.items():
            for save in self._by_name.get(name, ()):
                if self._states and save.is_whole and save.tokens and save.answers_due:
                    self._cancel(save, orders)  # This step would change the state under its pack.
                # If one rank's load fails, every rank computes from its bytes. So a step that runs
                # while it loads is saved once all ranks have verified theirs.
                waits = name in unverified or save.number in waiting
                for order in self._next_orders(save, scheduled, output, waits):
                    if waits:
                        self._postponed.append(order)
                    else:
                        orders.saves.append(order)

    def _next_orders(
        self, save: _Save, scheduled: int, output: SchedulerOutput, is_postponed: bool
    ) -> Iterator[SaveOrder]:
        request = save.request
        name = save.request.request_id
        if save.is_whole or save.is_stopped:
            return
        if save.began_at < 0:
            save.began_at = request.num_computed_tokens
        # Drafts and tokens still being sampled are scheduled too, but are not in num_tokens.
        computed = min(request.num_computed_tokens + scheduled, request.num_tokens)
        if (step := save.store.next_save(request, computed)) is None:
            return
        tables = output.kv_connector_block_state
        states = {}
        if self._states and save.store.saves_each_step_alone:
            offers = list(tables.boundary_state_offloads.get(name, ()))
            if step.loaded_state_at and step.loaded_state_at == request.num_computed_tokens:
                loaded = for_workers(self._groups, tables.get_block_ids(name), step.loaded_state_at)
                offers += [(x, loaded[x][0], step.loaded_state_at) for x in self._states]
            states = self._offered_states(offers, step.end)
        if step.end <= save.tokens and not states:
            return
        blocks = for_workers(self._groups, tables.get_block_ids(name), step.end)
        if not states:
            yield self._order(save, step, blocks, is_computed=is_postponed, state_at=0)
        for state_at, state in states.items():
            with_state = list(blocks)
            for group, block in state.items():
                with_state[group] = [block]
            yield self._order(
                save, step, tuple(with_state), is_computed=is_postponed, state_at=state_at
            )

    def _offered_states(
        self, offers: Iterable[tuple[int, int, int]], end: int
    ) -> dict[int, dict[int, int]]:
        """Return the states that vLLM keeps at blocks' ends: by tokens, each group's block."""
        states: dict[int, dict[int, int]] = {}
        for group, block, tokens in offers:
            if tokens <= end and not tokens % self._groups[group].block_tokens:
                states.setdefault(tokens, {})[group] = block
        return {at: x for at, x in sorted(states.items()) if len(x) == len(self._states)}

    def _last_state(self, save: _Save, blocks: Blocks) -> list[SaveOrder]:
        """Save the state at an answer's last block's end, for the conversation's next turn. vLLM
        does not offer it, but may still hold it. Only plain decoding is sure to stop there."""
        request = save.request
        if save.is_stopped or self._speculates or request.num_preemptions:
            return []
        # The last token was only sampled, though a step that is under way may count it.
        step = save.store.next_save(
            request, min(request.num_computed_tokens, request.num_tokens - 1)
        )
        if step is None or step.end <= request.num_prompt_tokens:
            return []
        blocks = for_workers(self._groups, blocks, step.end)
        if any(blocks[group] == [NULL_BLOCK] for group in self._states):
            return []
        return [self._order(save, step, blocks, is_computed=True, state_at=step.end)]

    def _order(
        self, save: _Save, step: NextSave, blocks: Blocks, *, is_computed: bool, state_at: int
    ) -> SaveOrder:
        """Make a step's order, and pin the blocks that it will read."""
        request = save.request
        store = save.store
        end = step.end
        total = step.total
        if save.tokens < 0:
            fresh = prompt_of(request, end)
        else:
            fresh = RequestPrompt(tokens=request.all_token_ids[save.tokens : end], extras=None)
        firsts = []
        read = []
        for group, ids in zip(self._groups, blocks, strict=True):
            if total is None:
                first = _first_kept(group, ids, save.began_at)
            elif group.window:
                # Only a sliding window's last place is sent. A decoder may do without one token.
                first = max(save.tokens, total - 1 - group.window, 0)
            else:
                first = max(save.tokens, 0)
            firsts.append(first)
            if not group.is_state:
                read += group.blocks_of(ids, first, end)
            elif state_at or (end and end == total):
                read += ids
        self._pins.pin(save, request, read, ends_soon=store.saves_each_step_alone)
        save.tokens = max(end, save.tokens)
        save.is_whole = end == total
        save.answers_due += self.ranks
        if save.number not in self._unanswered:
            self._unanswered[save.number] = save
            self._unanswered_by_store[store] += 1
        return SaveOrder(
            number=save.number,
            store=store.name,
            target=step.target,
            request_id=request.request_id,
            fresh=fresh,
            blocks=blocks,
            is_computed=is_computed,
            kept_from=firsts,
            state_at=state_at,
        )

    def _start_again(self, name: str, orders: Orders, *, stays_stopped: bool) -> None:
        """A request's KV is gone or wrong, and vLLM will compute it again."""
        for order in [each for each in self._postponed if each.request_id == name]:
            self._postponed.remove(order)
            self.answered([order.number] * self.ranks, orders)
        for save in self._by_name.pop(name, ()):
            # A whole transfer's KV is in its pinned blocks, or has left them. Only a held one can
            # wait for the recompute in its place, since nobody has its id yet.
            if save.is_whole and not (save.is_held and save.answers_due):
                self._by_name.setdefault(name, []).append(save)
                self._pins.outlives(save)
            else:
                self._replace(save, orders, stays_stopped=stays_stopped)

    def _replace(self, save: _Save, orders: Orders, *, stays_stopped: bool) -> None:
        if save.spec and not save.is_held and save.tokens >= 0:
            orders.preemptions.add(save.number)
        self._cancel(save, orders)
        self.add(save.request, save.store, save.is_stopped and stays_stopped)

    def _cancel(self, save: _Save, orders: Orders) -> None:
        if save.is_cancelled:
            return
        save.is_cancelled = True
        save.is_whole = True
        if save.tokens >= 0:
            orders.cancels.append(save.number)
        if save.answers_due:
            self._pins.cancelled(save)
        else:
            self._release(save)

    def _release(self, save: _Save) -> None:
        self._pins.release(save)
        self._shares.give_back(save)

    def _count_blocks(self, request: Request) -> int:
        return sum(group.count_blocks(request.num_prompt_tokens) for group in self._groups)


def _first_kept(group: Group, ids: list[int], began_at: int) -> int:
    """Return the first token from which a group's blocks hold KV. A load brings only the blocks
    of one window."""
    if not group.window:
        return 0
    freed = next((at + 1 for at in reversed(range(len(ids))) if ids[at] == NULL_BLOCK), 0)
    return max(freed, (began_at - group.window) // group.block_tokens) * group.block_tokens
