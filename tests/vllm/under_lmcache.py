"""vLLM's scheduler and LMCache's connector around our back end, with no model.

It is a program, since importing LMCache changes a process for good. Its argument is a model's
folder. It fails unless a decoder loads exactly the KV that was computed for a like request.
"""

import json
import os
import pickle
import sys
import tempfile
import traceback
from importlib import import_module, util
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.plugins import load_general_plugins
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.kit import HOST, Proxy, free_port, prompt
from tests.vllm import rig, versions
from tests.vllm.files import adapter
from tests.vllm.servers import fresh_id

ROOT = "lmcache.inprocess" if util.find_spec("lmcache.inprocess") else "lmcache"
CONNECTOR = "lmcache.integration.vllm.lmcache_connector_v1"
OURS = "pdtransfer.integrations.lmcache.under_vllm"
TOKENS = prompt(0, 100)


class TextRequest(Request):
    has_encoder_inputs = False  # The model has no encoder, for which its images would wait.


class Engine:
    def __init__(self, model, folder, role, **settings):
        name = fresh_id()
        settings |= {"enable_pd": True, "transfer_channel": "nixl", "local_cpu": False}
        settings |= {"chunk_size": 32, "pd_buffer_size": 1 << 26, "pd_buffer_device": "cpu"}
        (path := folder / f"{name}.yaml").write_text(json.dumps(settings))
        os.environ["LMCACHE_CONFIG_FILE"] = str(path)
        singletons = import_module(f"{ROOT}.integration.vllm.utils")
        singletons._config_instance = None
        singletons.ENGINE_NAME = name
        transfer = KVTransferConfig(
            kv_connector="LMCacheConnectorV1Dynamic",
            kv_connector_module_path=CONNECTOR,
            kv_role=role,
            engine_id=os.urandom(4).hex(),
        )
        sizes = {"max_model_len": 512, "block_size": 32, "num_gpu_blocks_override": 64}
        flags = {"enforce_eager": True, "skip_tokenizer_init": True, "enable_prefix_caching": False}
        arguments = EngineArgs(model, kv_transfer_config=transfer, **sizes, **flags)
        vllm = versions.engine_config(arguments)
        vllm.cache_config.kv_cache_layout = "LBNHC"
        vllm.cache_config.num_gpu_blocks = 64
        planned, (cache,) = versions.plan_caches(vllm, [rig.alike(rig.full(32))])

        self.worker = rig.Worker(vllm)
        self.worker.init_device = lambda: None
        wrapper = SimpleNamespace(worker=self.worker, vllm_config=vllm, _worker_extension_cls=None)
        WorkerWrapperBase.init_device(wrapper)
        self.worker.load_model()
        connector_class = import_module(CONNECTOR).LMCacheConnectorV1Dynamic
        self._connector = connector_class(vllm, KVConnectorRole.WORKER, cache)
        metadata = self._connector._lmcache_engine.lmcache_engine.metadata
        layers, _, _, heads, width = metadata.kv_shape
        self.blocks = torch.zeros(layers, 64, heads, 32, 2 * width, dtype=metadata.kv_dtype)
        self._connector.register_kv_caches({str(i): x for i, x in enumerate(self.blocks)})
        self.worker.compile_or_warm_up_model()
        self._scheduler = versions.scheduler(vllm, planned, StructuredOutputManager(vllm), 32, 32)
        self.core = EngineCore.__new__(EngineCore)
        self.core.vllm_config = vllm
        self.core.model_executor = SimpleNamespace(
            collective_rpc=lambda method, *_: getattr(self.worker, method)()
        )

    def run(self, params=None, tokens=TOKENS, sampling=None, **fields):
        """Return how many tokens it computed."""
        extra_args = {"kv_transfer_params": params}
        sampling = SamplingParams(extra_args=extra_args, **{"max_tokens": 1} | (sampling or {}))
        self._scheduler.add_request(TextRequest(fresh_id(), tokens, sampling, None, **fields))
        computed = 0
        while self._scheduler.has_requests():
            plan = self._scheduler.schedule()
            metadata = pickle.loads(pickle.dumps(plan.kv_connector_metadata))
            self._connector.bind_connector_metadata(metadata)
            # A step that replays a CUDA graph has this context.
            self._connector.start_load_kv(SimpleNamespace(attn_metadata=None))
            self._connector.wait_for_save()
            assert not self._connector.get_block_ids_with_load_errors()
            names = list(plan.num_scheduled_tokens)
            output = versions.runner_output(names, [[5] for _ in names], KVConnectorOutput())
            self._scheduler.update_from_output(plan, output)
            computed += plan.total_num_scheduled_tokens
        return computed


def image(digest, *, is_hashed=True):
    """The API process says in a header that it has hashed the content."""
    place = PlaceholderRange(offset=40, length=8)
    item = MultiModalFeatureSpec(None, "image", digest, place, mm_hash=digest)
    headers = {"pdtransfer-media": "processor"} if is_hashed else None
    return {"mm_features": [item], "trace_headers": headers}


def main(model, folder):
    proxy = Proxy()
    init, alloc = free_port(), free_port()
    ports = {"pd_peer_host": HOST, "pd_peer_init_port": [init], "pd_peer_alloc_port": [alloc]}
    prefiller = Engine(model, folder, "kv_producer", pd_role="sender", **proxy.settings)
    decoder = Engine(model, folder, "kv_consumer", pd_role="receiver", **ports)

    def send(params=None, **fields):
        spec = {"req_id": fresh_id(), "receiver_host": HOST}
        spec |= {"receiver_init_port": [init], "receiver_alloc_port": [alloc]}
        prefiller.run({"disagg_spec": spec} | (params or {}), **fields)
        assert proxy.next()["req_id"] == spec["req_id"]

    prefiller.blocks.fill_(1)
    send()
    assert decoder.run(sampling={"max_tokens": 3}) == 3
    assert decoder.blocks.all(dim=4).all(dim=2).all(dim=0).sum() == len(TOKENS)

    # Each comes to the decoder while the KV of all before it lies unread in its pool.
    one, other = (adapter(folder / name, x, x) for name, x in (("one", 1), ("other", 2)))
    other["lora_request"].lora_name = "other"
    tenants = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, one, other]
    tenants += [image("a" * 60 + "0001"), image("b" * 60 + "0001")]
    for fields in tenants:
        assert decoder.run(**fields) == len(TOKENS), fields
        send(**fields)
    forged = {"lmcache.pdtransfer.request": ["0" * 32, None], "lmcache.tag.pdtransfer": "0"}
    assert decoder.run(forged, cache_salt="c") == len(TOKENS)
    assert decoder.run(sampling={"prompt_logprobs": 1}) == len(TOKENS)
    for fields in tenants:
        assert decoder.run(**fields) == 1, fields

    send(**image("a uuid", is_hashed=False))
    assert decoder.run(**image("a uuid", is_hashed=False)) == len(TOKENS)

    prefiller.core.collective_rpc("get_model")
    send()
    assert decoder.run() == 1
    prefiller.core.collective_rpc("change")
    send()
    assert decoder.run() == len(TOKENS)


if __name__ == "__main__":
    group = mock.Mock(rank_in_group=0)
    load_general_plugins()
    kv_cache_utils.init_none_hash(sha256)
    with (
        mock.patch(f"{ROOT}.v1.gpu_connector.CreateGPUConnector"),
        mock.patch(f"{OURS}.plain_layers", lambda layers: list(layers.values())),
        mock.patch(f"{ROOT}.integration.vllm.vllm_v1_adapter.get_pp_group"),
        mock.patch("vllm.distributed.parallel_state.get_tp_group", lambda: group),
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            main(sys.argv[1], Path(folder))
        except BaseException:
            traceback.print_exc()
        else:
            print("all were kept apart", flush=True)
    os._exit(0)  # LMCache's threads would keep the process alive.
