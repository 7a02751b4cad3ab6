"""Runs requests on a PagedModel as a prefiller, a decoder or an undivided engine.

This is the file to read for how an engine calls Sender and Receiver.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pdtransfer import PDConfig, Receiver, Sender, TransferSpec
from pdtransfer.demo.model import BLOCK_TOKENS, PagedModel
from pdtransfer.errors import PDError, PoolFull

logger = logging.getLogger(__name__)

T = TypeVar("T")
_STEP_TOKENS = 512  # Each step's chunks travel while the next step computes.
_BLOCK_WAIT_S = 60.0


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    spec: TransferSpec | None = None  # Send the prompt's KV there.
    load_id: str | None = None  # Wait for the prompt's KV under this id.
    logprobs: int = 0  # Note so many of the likeliest tokens for each one of the answer.
    top_logprobs: list[dict[str, float]] = field(default_factory=list)
    abandoned: bool = False
    # Times are of the monotonic clock, which the processes of one host share.
    record: dict[str, float] = field(default_factory=dict)


class Engine:
    def __init__(self, model: PagedModel, name: str, role: str) -> None:
        self.model = model
        config = PDConfig.from_dict({"pd_role": role, "pd_buffer_size": _pool_bytes(model)})
        self.sender = Sender(config, model.kv, model=name) if role == "sender" else None
        self.receiver = Receiver(config, model.kv, model=name) if role == "receiver" else None
        self.last_record: dict[str, float] = {}
        self._thread = ThreadPoolExecutor(1, "model")
        self._freed = asyncio.Condition()
        self._tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for side in (self.sender, self.receiver):
            if side is not None:
                side.close()
        self._thread.shutdown(cancel_futures=True)

    def run(self, work: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Run `work` on the model's one thread, where requests take turns a step at a time."""
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *args)

    async def generate(self, request: Request) -> AsyncGenerator[int, None]:
        # The work is a task of its own, because blocks must outlive a client that leaves.
        output: asyncio.Queue[int | Exception | None] = asyncio.Queue()
        task = asyncio.create_task(self._serve(request, output.put_nowait))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            while (item := await output.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        except BaseException:
            request.abandoned = True
            if self.sender and request.spec:
                self.sender.cancel(request.spec.req_id)
            if self.receiver and request.load_id:
                self.receiver.release(request.load_id)
            raise

    async def _serve(self, request: Request, emit: Callable[[Any], None]) -> None:
        blocks: list[int] = []
        readers: list[Future[Any]] = []
        try:
            blocks = await self._allocate(len(request.prompt) + request.max_tokens)
            await self.run(self.model.poison, blocks)
            await self._compute(request, blocks, readers, emit)
            self.last_record = request.record
            emit(None)
        except Exception as error:
            emit(error)
        await asyncio.gather(*map(asyncio.wrap_future, readers), return_exceptions=True)
        async with self._freed:
            self.model.free_blocks += blocks
            self._freed.notify_all()

    async def _allocate(self, tokens: int) -> list[int]:
        free = self.model.free_blocks
        count = -(-tokens // BLOCK_TOKENS)

        async def take() -> list[int]:
            async with self._freed:
                await self._freed.wait_for(lambda: len(free) >= count)
                return [free.pop() for _ in range(count)]

        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(take(), _BLOCK_WAIT_S)
        raise PoolFull("the demo engine's KV blocks are all in use; retry")

    async def _compute(
        self,
        request: Request,
        blocks: list[int],
        readers: list[Future[Any]],
        emit: Callable[[int], None],
    ) -> None:
        tokens = list(request.prompt)
        record = request.record
        # Even with all of the KV, the last token must run again to give its logits.
        done = min(await self._load(request, blocks), len(tokens) - 1)
        record.update(started_at=time.monotonic(), computed_tokens=len(tokens) - done)
        while done < len(tokens) and not request.abandoned:
            end = min(done + _STEP_TOKENS, len(tokens))
            logits = await self.run(self.model.step, tokens[:end], done, blocks)
            done = end
            if done == len(request.prompt):
                record["first_token_at"] = time.monotonic()
            if self.sender and request.spec and done <= len(request.prompt):
                if request.abandoned:
                    return
                last = done == len(request.prompt)
                sent = self.sender.send(request.spec, tokens[:done], blocks, is_last_prefill=last)
                readers.append(sent.blocks_free)
            if done == len(tokens):
                token = int(logits.argmax())
                if request.logprobs:
                    request.top_logprobs.append(self.model.likeliest(logits, request.logprobs))
                emit(token)
                generated = len(tokens) - len(request.prompt) + 1
                if generated < request.max_tokens and token not in self.model.end_tokens:
                    tokens.append(token)
        record["finished_at"] = time.monotonic()

    async def _load(self, request: Request, blocks: list[int]) -> int:
        loaded = 0
        if self.receiver and request.load_id and not request.abandoned:
            try:
                loading = self.receiver.load(request.prompt, blocks, req_id=request.load_id)
                loaded = await asyncio.wrap_future(loading)
            except PDError as error:
                if not request.abandoned:
                    logger.warning("request %s: computing the prompt: %s", request.load_id, error)
        request.record["loaded_tokens"] = loaded
        return loaded


def _pool_bytes(model: PagedModel) -> int:
    """Return room for eight chunks. The streamed flow moves any prompt through them."""
    kv = model.kv
    return 8 * PDConfig.chunk_size * len(kv.layers) * kv.heads * kv.cell_bytes
