"""Real servers that differ: in their weights, their folders or their ranks."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.kit import until
from tests.vllm import servers
from tests.vllm.flows import FLOWS, held, sent
from tests.vllm.servers import CHUNK, Server, assert_same, fresh_id, token_ids

pytestmark = [pytest.mark.timeout(900), pytest.mark.servers, pytest.mark.long]

LENGTH = 4 * CHUNK + 9


def tokens():
    return token_ids(fresh_id(), LENGTH)


def check_transfer(flow, prefiller, decoder, ids):
    with decoder.loading(sent(flow, LENGTH)):
        answer = flow(prefiller, decoder, ids)
    assert_same(answer, decoder.alone(ids))


def test_weights_decide_who_pairs_and_paths_do_not(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with (
        Server(tiny_model, tmp_path / "1.log") as original,
        Server(folder, tmp_path / "2.log") as copy,
    ):
        original.ready(), copy.ready()
        for flow in FLOWS:
            check_transfer(flow, original, copy, tokens())
            check_transfer(flow, copy, original, tokens())
        original.kill()

        # The checkpoint is replaced under the copy's path, and a new server starts from it.
        weights = load_file(folder / "model.safetensors")
        weights["model.layers.1.self_attn.v_proj.weight"].neg_()
        save_file(weights, tmp_path / "new")
        (tmp_path / "new").replace(folder / "model.safetensors")
        with (
            Server(folder, tmp_path / "3.log") as new,
            servers.proxy(copy, new.ready(), tmp_path / "proxy.log") as proxy,
        ):
            first, second = tokens(), tokens()
            with pytest.raises(AssertionError):
                assert_same(copy.alone(first), new.alone(first))
            assert_same(held(copy, new, first), new.alone(first))
            proxy.ready().says("the engines compute different KV: weights is")
            assert_same(proxy.complete(second), new.alone(second))
            assert new.loaded() == 0
            status, said = servers.doctor(copy, new)
            assert status == 1 and "weights is" in said
            assert "the engines compute different KV: weights is" in copy.log.read_text()

            copy.rpc("reload_weights")
            until(copy.reset, "a reset of the prefix cache")
            servers.routing(proxy, new)
            check_transfer(held, copy, new, tokens())


def test_data_parallel_ranks_behind_one_url_use_the_streamed_flow(tiny_model, tmp_path):
    flags = "--data-parallel-size", 2, "--api-server-count", 1
    with (
        Server(tiny_model, tmp_path / "p.log", role="kv_producer") as prefiller,
        Server(tiny_model, tmp_path / "d.log", *flags, role="kv_consumer") as decoder,
    ):
        pair = prefiller.ready(), decoder.ready()
        with servers.proxy(*pair, tmp_path / "log", "--routing", "round-robin") as proxy:
            proxy.ready()
            until(lambda: proxy.metric("pdtransfer_proxy_canaries_total", result="passed") == 2)

            def loaded():
                return [decoder.metric("pdtransfer_loaded_tokens_total", engine=x) for x in "01"]

            until(lambda: all(loaded()) and decoder.is_clean())
            before = loaded()
            for _ in range(4):
                ids = tokens()
                assert_same(proxy.complete(ids), prefiller.alone(ids))
            until(lambda: loaded() == [x + 2 * LENGTH for x in before], "loads at each rank")
