"""vLLM's own scheduler and KV tensors around the connector, in one process and with no model.

In the model's place, each step checks every byte that its tokens would attend to, and writes
predictable KV. Free blocks are poisoned at each step, before the connector may act, as the V2
runner zeroes them. A test takes the steps, so it decides what happens between them.
"""

import contextlib
import copy
import queue
import threading
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from pdtransfer.engine.orders import CACHE
from pdtransfer.integrations.vllm import connector, hooks
from pdtransfer.integrations.vllm.identity.loaded import Loaded
from pdtransfer.integrations.vllm.settings import read_config
from tests.kit import WAIT_S, prompt, true_kv, until
from tests.vllm import versions
from tests.vllm.servers import fresh_id

CHUNK = 32
WINDOW = 48
NAMES = [f"model.layers.{i}.self_attn.attn" for i in range(4)]
POISON = 255
TOKENS = prompt(0, 200)
TAIL = 8  # what the cache's whole chunks leave of them


def full(block=16, **fields):
    return versions.attention("FullAttention", block, **fields)


def hybrid(heads=2):
    sliding = versions.attention("SlidingWindow", 16, {"sliding_window": WINDOW}, heads)
    return dict(zip(NAMES, [sliding, full(heads=heads)] * 2, strict=True))


def alike(spec):
    return dict.fromkeys(NAMES, spec)


def vllm_config(model, role="kv_both", settings=None, policy="recompute", **arguments):
    transfer = KVTransferConfig(
        kv_connector="PDTransferConnector",
        kv_role=role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config={
            "chunk_size": CHUNK,
            "pd_buffer_size": "1MiB",
            **(settings or {}),
        },
    )
    defaults = {"max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 512}
    defaults |= {"enable_prefix_caching": False, "skip_tokenizer_init": True, "block_size": 32}
    arguments = defaults | {"enforce_eager": True, "kv_transfer_config": transfer} | arguments
    return versions.engine_config(EngineArgs(str(model), **arguments))


class Worker:
    """As much of vLLM's worker as the connector watches.

    Of its model's two weights, the first is `version`, which decides the KV's bytes.
    """

    device = torch.device("cpu")

    def __init__(self, vllm):
        self.vllm_config, self._adapters = vllm, set()
        self._model = torch.nn.Module()
        self._model.weight = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
        manager = SimpleNamespace(list_adapters=lambda: self._adapters)
        manager._load_adapter = lambda lora: self._adapters.add(lora.lora_int_id)
        self.model_runner = SimpleNamespace(lora_manager=manager)

    @property
    def version(self):
        return int(self._model.weight[0])

    def get_model(self):
        return self._model

    def get_draft_model(self):
        return None

    def add_lora(self, lora):
        self.model_runner.lora_manager._load_adapter(lora)

    def change(self, by=1, which=0):
        """A worker extension's method would do so, unknown to vLLM."""
        self._model.weight[which] += by

    def reload_weights(self, weights_iterator=None, weights_path=None):
        self.vllm_config.model_config.model = weights_path or self.vllm_config.model_config.model
        self.change()

    def _nothing(self, *arguments, **options):
        pass

    load_model = compile_or_warm_up_model = sleep = wake_up = _nothing
    start_weight_update = start_draft_weight_update = finish_weight_update = _nothing


class Engine:
    """`specs` has each layer's KV as one rank holds it. The model has two KV heads.

    `recurrent` describes the layers that have a state. `context` is the number of ranks and the
    interleave of decode context parallelism. `configure` sets what vLLM would refuse on a CPU.
    Only an engine that `has_loop` takes its steps as a server does, and hands first tokens over.
    """

    def __init__(
        self,
        model,
        specs=None,
        *,
        tp=1,
        pp=1,
        layout="LBNHC",
        kernel_block=None,
        blocks=128,
        total_heads=2,
        draft=None,
        kv_dtype="auto",
        recurrent=None,
        configure=lambda vllm: None,
        version=0,
        has_plugin=True,
        context=(1, 1),
        has_loop=False,
        **arguments,
    ):
        specs = specs or alike(full())
        vllm = vllm_config(model, num_gpu_blocks_override=blocks, **arguments)
        vllm.cache_config.kv_cache_layout, vllm.cache_config.cache_dtype = layout, kv_dtype
        vllm.cache_config.num_gpu_blocks = blocks
        vllm.cache_config.block_size = min(versions.spec_of(x).block_size for x in specs.values())
        self._specs, self._names, self._recurrent = specs, list(specs), recurrent
        self._context, parallel = context, vllm.parallel_config
        parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size = context
        if recurrent and vllm.cache_config.enable_prefix_caching:
            vllm.cache_config.mamba_cache_mode = "align"
        configure(vllm)
        share = len(specs) // pp
        stages = [dict(list(specs.items())[i * share : (i + 1) * share]) for i in range(pp)]
        planned, caches = versions.plan_caches(vllm, stages)
        self.ranks = []
        for stage, cache in enumerate(caches):
            for tp_rank in range(tp):
                sizes = kernel_block and [kernel_block] * len(cache.kv_cache_groups)
                tensors = allocate_kv_cache(
                    cache, torch.device("cpu"), KVCacheLayout[layout], sizes
                )
                own = copy.copy(vllm)
                layers = {x: self._module(x) for x in stages[stage]}
                own.compilation_config = SimpleNamespace(static_forward_context=layers)
                if draft:
                    own.speculative_config = SimpleNamespace(
                        draft_model_config=vllm_config(draft).model_config,
                        **dict.fromkeys(["draft_load_config", "method", "kv_cache_dtype"]),
                    )
                watched = Worker(own)
                loaded = Loaded(watched, [read_config(vllm.kv_transfer_config)])
                hooks.watch_worker(watched, loaded)
                watched.load_model()
                watched.change(version)
                worker = connector.PDTransferConnector(own, KVConnectorRole.WORKER, cache)
                with (
                    mock.patch.object(hooks, "loaded", loaded if has_plugin else None),
                    mock.patch.multiple(
                        connector,
                        get_tp_group=_group(tp_rank, tp),
                        get_pp_group=_group(stage, pp),
                        current_platform=SimpleNamespace(is_cuda=lambda: True),
                    ),
                ):
                    worker.register_kv_caches(tensors)
                self.ranks.append(
                    SimpleNamespace(
                        connector=worker,
                        worker=watched,
                        tensors={name: tensors[name].view(torch.uint8) for name in layers},
                        groups=cache.kv_cache_groups,
                        tp_rank=tp_rank,
                        first_head=tp_rank * total_heads // tp,
                    )
                )
        self._call_workers("compile_or_warm_up_model")
        block, hashed = utils.resolve_kv_cache_block_sizes(planned, vllm)
        utils.init_none_hash(sha256)
        self._hasher = utils.get_request_block_hasher(hashed, sha256)
        grammars = StructuredOutputManager(vllm)
        self.scheduler = versions.scheduler(vllm, planned, grammars, block, hashed)
        kind = EngineCoreProc if has_loop else EngineCore
        self.core = kind.__new__(kind)  # Its calls to the workers come here.
        self.core.output_queue, self.core._weight_version = queue.Queue(), None
        self.core.step_fn, self.core.post_step = self._take_step, lambda has_computed: None
        self.core.scheduler = self.scheduler
        self.core.model_executor = SimpleNamespace(collective_rpc=self._call_workers)
        self.core.reset_mm_cache = self.core.reset_encoder_cache = lambda: None
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self._aggregator = KVOutputAggregator(len(self.ranks))
        self.computed, self.replies, self.stats = {}, {}, {}
        # The model always samples this token. Each request's outputs are under its id.
        self.samples, self.outputs, self.first_tokens = 5, defaultdict(list), {}
        self.after_layer, self.cache, self._wrong = lambda name: None, {}, set()
        self.before_cancels = lambda: None
        settle(self)  # as vLLM does before its first request

    def add(self, tokens, params=None, name=None, max_tokens=1, settings=None, **fields):
        extra_args = {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra_args, **settings or {})
        name = name or fresh_id()
        request = Request(name, tokens, sampling, None, block_hasher=self._hasher, **fields)
        self.computed[name] = 0
        self.scheduler.add_request(request)
        return request

    def spec(self, req_id, **fields):
        request = self.add([1], {"pd_describe": True})
        run(request, self)
        return {"req_id": req_id, **self.replies[request.request_id]["pd_engine"], **fields}

    def step(self):
        """Returns how many requests it computed for."""
        if not self.scheduler.has_requests():
            return 0
        self._requests_computed = 0
        if isinstance(self.core, EngineCoreProc):
            self.core._process_engine_step()
        else:
            for addressed in self._take_step()[0].items():
                self.core.output_queue.put(addressed)
        self.read_outputs()
        return self._requests_computed

    def read_outputs(self):
        while not self.core.output_queue.empty():
            _, batch = self.core.output_queue.get()
            for output in batch.outputs:
                self.replies[output.request_id] = output.kv_transfer_params
                self.outputs[output.request_id].append(output)
            if batch.scheduler_stats:
                self.stats |= batch.scheduler_stats.kv_connector_stats or {}
                self.cache = self.stats.pop("cache", self.cache)
                if figures := self.stats.pop("first_tokens", None):
                    self.first_tokens, self.recomputed = figures.values()

    def _take_step(self):
        plan = self.scheduler.schedule()
        names = list(plan.num_scheduled_tokens)
        requests = [self.scheduler.requests[name] for name in names]
        sampled = [[] if request.is_prefill_chunk else [self.samples] for request in requests]
        outputs = [
            versions.runner_output(names, sampled, self._execute(x, plan)) for x in self.ranks
        ]
        output = self._aggregator.aggregate(outputs)
        assert output.kv_connector_output.invalid_block_ids or not self._wrong, "wrong KV was used"
        self._wrong.clear()
        for name, count in plan.num_scheduled_tokens.items():
            self.computed[name] += count
        self._requests_computed = len(names)
        return self.scheduler.update_from_output(plan, output), bool(names)

    def rpc(self, method, *arguments):
        self.core.collective_rpc(method, args=arguments)

    def _call_workers(self, method, timeout=None, args=(), kwargs=None):
        return [getattr(rank.worker, method)(*args) for rank in self.ranks]

    def total(self, counter):
        return sum(stats[counter] for stats in self.stats.values())

    def is_idle(self):
        free = self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1
        return free and not self.scheduler.has_requests()

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()
        self.scheduler.connector.shutdown()

    def _execute(self, rank, plan):
        worker = rank.connector
        caching = self.scheduler.cache_config.enable_prefix_caching
        free = [
            block.block_id
            for block in self.pool.blocks
            if block.is_null or not (block.ref_cnt or (caching and block.block_hash))
        ]
        for tensor in rank.tensors.values():
            tensor.unflatten(0, (self.pool.num_gpu_blocks, -1))[free] = POISON
        for tensor in [x for name, x in rank.tensors.items() if not self._module(name)]:
            tensor.unflatten(0, (self.pool.num_gpu_blocks, -1))[
                plan.new_block_ids_to_zero or []
            ] = 0
        self.before_cancels()
        worker.handle_preemptions(plan.kv_connector_metadata)
        worker.bind_connector_metadata(plan.kv_connector_metadata)
        for layer, tensor in rank.tensors.items():
            if self._module(layer):  # such a layer calls no hook
                for name, count in plan.num_scheduled_tokens.items():
                    self._recur(rank, layer, self.scheduler.requests[name], count)
                continue
            worker.wait_for_layer_load(layer)
            for name, count in plan.num_scheduled_tokens.items():
                self._attend(rank, layer, self.scheduler.requests[name], count)
            worker.save_kv_layer(layer, tensor, None)
            self.after_layer(layer)
        worker.wait_for_save()
        results = worker.get_transfer_results(plan.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_stats=worker.get_kv_connector_stats(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        return output

    def _module(self, layer):
        is_state = isinstance(versions.spec_of(self._specs[layer]), MambaSpec)
        return self._recurrent.module() if is_state else None

    def _table(self, rank, layer, request):
        index = next(i for i, group in enumerate(rank.groups) if layer in group.layer_names)
        return self.scheduler.kv_cache_manager.get_block_ids(request.request_id)[index]

    def _recur(self, rank, layer, request, count):
        """The state moves to the block of the step's last token, as under prefix caching."""
        tensor, end = rank.tensors[layer], request.num_computed_tokens
        table, size = (
            self._table(rank, layer, request),
            versions.spec_of(self._specs[layer]).block_size,
        )
        seed = (self._names.index(layer), rank.worker.version), rank.tp_rank

        def at(tokens):
            return tensor[table[(tokens - 1) // size]], request.all_token_ids[:tokens], *seed

        if end > count and not self._recurrent.holds(*at(end - count)):
            self._wrong.add(request.request_id)
        self._recurrent.write(*at(end))

    def _attend(self, rank, layer, request, count):
        tensor, end = rank.tensors[layer], request.num_computed_tokens
        spec, window = (
            versions.spec_of(self._specs[layer]),
            versions.sliding_window_of(self._specs[layer]),
        )
        # An entry is written by the last of its tokens, on the rank whose turn that is.
        (ranks, run), ratio, position = self._context, spec.tokens_per_state, torch.arange(end)
        position = position[
            (position % ratio == ratio - 1) & (position // run % ranks == rank.tp_rank % ranks)
        ]
        entry, size = (
            (position // (run * ranks) * run + position % run) // ratio,
            spec.block_size // ratio,
        )
        slots = torch.tensor(self._table(rank, layer, request))[entry // size] * size + entry % size
        block, token = slots // tensor.shape[2], slots % tensor.shape[2]
        heads = range(rank.first_head, rank.first_head + tensor.shape[1])
        truth = true_kv(
            request.all_token_ids[:end], [self._names.index(layer)], heads, tensor.shape[3]
        )
        truth = ((truth[0, position] + rank.worker.version) % 251).to(torch.uint8)
        new = position >= end - count
        seen = ~new & (position > end - count - (window or end))
        if not torch.equal(tensor[block[seen], :, token[seen]], truth[seen]):
            self._wrong.add(request.request_id)
        if request.request_id in self._wrong:  # it spreads to later layers and ranks
            truth.fill_(POISON)
        if self.scheduler.needs_kv_cache_zeroing and len(position):
            tail = tensor[block[-1], :, token[-1] + 1 :]
            assert not tail.any(), "a block's unwritten slots hold old bytes"
        tensor[block[new], :, token[new]] = truth[new]


def _group(rank, size):
    return lambda: SimpleNamespace(rank_in_group=rank, world_size=size)


def step_until(condition, *engines):
    def stepped():
        """As vLLM does, it pauses only after a step that computed nothing."""
        while True:
            is_computing = sum(bool(engine.step()) for engine in engines)
            if (value := condition()) or not is_computing:
                return value

    until(stepped)


def run(request, *engines):
    step_until(request.is_finished, *engines)


def settle(*engines):
    step_until(lambda: all(engine.is_idle() for engine in engines), *engines)


def take_blocks(request, decoder):
    """Step a decoder until it has heard that a request's prefill has begun, and starts the load."""
    step_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS, decoder)


def live(engine, role):
    """A rank's counters now, not as of its last step."""
    return engine.ranks[0].connector.worker.peers.stats()[role]


def stream(prefiller, decoder, tokens, req_id="r", proxy=None, **fields):
    spec = decoder.spec(req_id, flow="streamed", **(proxy.fields if proxy else {}))
    return prefiller.add(tokens, {"disagg_spec": spec}, **fields)


def hold(prefiller, tokens, **fields):
    request = prefiller.add(tokens, {"do_remote_decode": True}, **fields)
    run(request, prefiller)
    return prefiller.replies[request.request_id]


def decode(prefiller, decoder, tokens, params, **fields):
    """How many tokens the decoder had to compute."""
    request = decoder.add(tokens, params, **fields)
    run(request, prefiller, decoder)
    settle(prefiller, decoder)
    return decoder.computed[request.request_id]


def transfer(prefiller, decoder, tokens, **fields):
    return decode(prefiller, decoder, tokens, hold(prefiller, tokens, **fields), **fields)


def computed(engine, tokens=TOKENS, **fields):
    return decode(engine, engine, tokens, None, **fields)


def client(engine, rank=0):
    return engine.ranks[rank].connector.worker.accesses[CACHE].client


@contextlib.contextmanager
def stalled(engine):
    """Its client's thread does nothing meanwhile."""
    go, stopped = threading.Event(), threading.Event()
    client(engine).loop.call(lambda now: (stopped.set(), go.wait(WAIT_S)))
    assert stopped.wait(WAIT_S)
    try:
        yield
    finally:
        go.set()
