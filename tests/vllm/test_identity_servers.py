"""Real servers that must not share KV give the answers of a server with no connector."""

import contextlib
import itertools
import json

import pytest
from safetensors.torch import load_file, save_file

from tests.kit import until
from tests.vllm.flows import held
from tests.vllm.servers import (
    CHUNK,
    Server,
    assert_same,
    cache_server,
    fresh_id,
    reconnected,
    token_ids,
)
from tests.vllm.vision import make_llava, show

pytestmark = [pytest.mark.timeout(1200), pytest.mark.servers, pytest.mark.long]

LENGTH = 3 * CHUNK + 9
TRAINER = "--worker-extension-cls", "tests.vllm.trainer.Trainer"


def tokens():
    return token_ids(fresh_id(), LENGTH)


@pytest.fixture
def start(tmp_path):
    """Starts servers, which share one cache unless they have no connector."""
    logs = (tmp_path / f"{number}.log" for number in itertools.count())
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(cache_server(tmp_path / "store", next(logs))).ready()

        def server(model, *flags, **options):
            options["pd_cache_address"] = cache.address
            return stack.enter_context(Server(model, next(logs), *flags, **options))

        server.cache = cache
        yield server


def hits(server):
    until(server.is_clean)
    return server.metric("pdtransfer_cache_loaded_tokens_total")


def test_three_edited_rows_of_a_large_checkpoint(start, smol_model, tmp_path):
    weights = {x: y.float() for x, y in load_file(smol_model / "model.safetensors").items()}
    base, tuned, rows = tmp_path / "base", tmp_path / "tuned", [49_140, 49_141, 49_142]
    for folder in (base, tuned):
        folder.mkdir()
        for file in {*smol_model.iterdir()} - {smol_model / "model.safetensors"}:
            (folder / file.name).symlink_to(file)
        save_file(weights, folder / "model.safetensors")
        weights["model.embed_tokens.weight"][rows] *= -3
    servers = start(base), start(tuned), start(tuned, role=None)
    prefiller, decoder, plain = (each.ready() for each in servers)
    ids = rows * 40 + [2000]
    with pytest.raises(AssertionError):
        assert_same(prefiller.complete(ids), plain.complete(ids))
    assert_same(held(prefiller, decoder, ids), plain.complete(ids))
    assert (decoder.loaded(), hits(decoder)) == (0, 0)


def test_a_config_key_that_is_false(start, tiny_model):
    changed = "--hf-overrides", json.dumps({"linear_rope": False})
    servers = start(tiny_model), start(tiny_model, *changed), start(tiny_model, *changed, role=None)
    prefiller, decoder, plain = (each.ready() for each in servers)
    ids = tokens()
    assert_same(held(prefiller, decoder, ids), plain.complete(ids))
    assert (decoder.loaded(), hits(decoder)) == (0, 0)
    prefiller.says("config.linear_rope is unset at the sender and false at the receiver")


def test_weights_that_change_while_they_serve(start, tiny_model):
    servers = [start(tiny_model, *TRAINER, role=role) for role in ("kv_both", "kv_both", None)]
    prefiller, decoder, plain = (each.ready() for each in servers)

    def check(is_loaded):
        """The prefiller has computed the prompt, and saved it, before the decoder is asked."""
        ids = tokens()
        with decoder.loading(LENGTH if is_loaded else 0):
            assert_same(held(prefiller, decoder, ids), plain.alone(ids))
        return ids

    def update(*arguments, to):
        for server in to:
            server.rpc(*map(str, arguments))

    before = check(is_loaded=True)
    update("shift_norm", 2, to=[decoder, plain])
    assert_same(decoder.complete(before), plain.alone(before))
    check(is_loaded=False)
    update("shift_norm", 2, to=[prefiller])
    check(is_loaded=True)

    update("push", tiny_model, 2, to=[decoder, plain])
    update("push", tiny_model, 3, to=[prefiller])
    check(is_loaded=False)
    update("push", tiny_model, 2, to=[prefiller])
    check(is_loaded=True)
    assert hits(decoder) == 0

    update("push", tiny_model, 1, to=servers)
    assert_same(decoder.complete(before), plain.alone(before))
    assert hits(decoder) == 3 * CHUNK


def test_a_weight_version_pairs_unequal_splits(start, tiny_model):
    servers = start(tiny_model, *TRAINER), start(tiny_model, *TRAINER, "-tp", 2, ranks=2)
    prefiller, decoder = (each.ready() for each in servers)
    for server in servers:
        server.rpc("push", str(tiny_model), "2")
    for loaded in (0, LENGTH):
        ids = tokens()
        with decoder.loading(loaded):
            assert_same(held(prefiller, decoder, ids), decoder.alone(ids))
        for server in servers:
            server.call("update_weight_version", new_version="7")
        until(lambda: all("version 7 of" in server.log.read_text() for server in servers))
        decoder.alone([1])


def test_a_pause_leaves_the_fleets_cache_and_an_explicit_reset_clears_it(start, tiny_model):
    one, ids = start(tiny_model).ready(), tokens()
    reconnected(one)
    expected, before = one.complete(ids), hits(one)
    for routes, hit in [(["pause", "resume"], 3), (["reset_prefix_cache?reset_external=true"], 0)]:
        for route in routes:
            one.call(route)
        assert bool(start.cache.metric("pdtransfer_cache_chunks")) == bool(hit)
        assert_same(one.complete(ids), expected)
        assert hits(one) == before + 3 * CHUNK


def test_images(start, smol_model, tmp_path):
    model = tmp_path / "llava"
    options = {"environment": make_llava(model, smol_model)}
    uncached = "--no-enable-prefix-caching", "--mm-processor-cache-gb", 0
    servers = [start(model, *x, **options) for x in (uncached, uncached, ())]
    servers.append(start(model, *uncached, role=None, **options))
    first, second, default, plain = (each.ready() for each in servers)

    def check(server, colour, *arguments, **named):
        assert show(server, colour, *arguments, **named)[0] == pytest.approx(
            show(plain, colour)[0], abs=1e-4
        )

    def held_for(colour, **named):
        return show(default, colour, {"do_remote_decode": True}, **named)[1]

    assert show(plain, "red")[0] != pytest.approx(show(plain, "blue")[0], abs=1e-3)
    check(first, "red")
    assert hits(first) == 0
    check(second, "blue")  # vLLM would have given it the same number as the red one.
    assert hits(second) == 0
    check(default, "red")
    assert hits(default) == 4 * CHUNK
    check(second, "green", held_for("green"))
    until(second.loaded)

    before = second.loaded(), hits(second), start.cache.metric("pdtransfer_cache_chunks")
    check(first, "white", uuid="photo")
    check(second, "black", uuid="photo")
    check(second, "black", held_for("white", uuid="photo"), uuid="photo")
    assert (second.loaded(), hits(second), start.cache.metric("pdtransfer_cache_chunks")) == before

    for server in servers:
        server.kill()
    file = model / "processor_config.json"
    settings = json.loads(file.read_text())
    settings["image_processor"]["image_mean"] = [0.9, 0.1, 0.1]
    file.write_text(json.dumps(settings))
    later, plain = start(model, **options), start(model, role=None, **options)
    plain.ready()
    check(later.ready(), "red")
    assert hits(later) == 0


def test_refusals_name_their_cause(start, tiny_model, tmp_path):
    pooling = "--runner", "pooling", "--pooler-config", json.dumps({"seq_pooling_type": "MEAN"})
    by_path = {"kv_connector": "PDTransferConnector", "kv_role": "kv_both"}
    by_path["kv_connector_module_path"] = "pdtransfer.integrations.vllm.connector"
    without_plugin = {"role": None, "environment": {"VLLM_PLUGINS": ""}}
    causes = {
        "hidden state of every token": start(tiny_model, *pooling),
        "list it in VLLM_PLUGINS": start(
            tiny_model, "--kv-transfer-config", json.dumps(by_path), **without_plugin
        ),
    }
    for cause, server in causes.items():
        assert cause in server.refusal()
