"""What earlier releases stored is left alone, and is found with pd_cache_migrate.

Here today's engine writes the earlier stores, under names that the last test pins. In
test_releases.py the releases themselves write them.
"""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from pdtransfer.engine.scheduler import identifier
from pdtransfer.integrations.vllm.identity import migration
from pdtransfer.integrations.vllm.identity.weights import adapter_files
from tests.kit import prompt, until
from tests.vllm import versions
from tests.vllm.files import adapter
from tests.vllm.recurrent import KINDS
from tests.vllm.rig import CHUNK, NAMES, TAIL, TOKENS, alike, computed, full, settle

MIGRATES = {"pd_cache_migrate": True}
NOTICE = "chunks from a release before 0.3.0"
either_release = pytest.mark.parametrize("release", [0, -1], ids=["42ef89d", "0b8625e"])


def store_as(release, make, site, tokens=TOKENS):
    name = make(settings=site.settings(**MIGRATES)).scheduler.connector.planner.cache
    name = name._migration.names[release]
    with mock.patch.object(identifier, "cache_name", lambda *_, **__: name):
        assert computed(make(settings=site.settings()), tokens) == len(tokens)
    until(lambda: not site.server.stats().unwritten_chunks)
    site.restart()


@either_release
def test_earlier_chunks_are_mentioned_once_and_left_alone(engine, site, release, caplog):
    computed(engine(settings=site.settings()), prompt(1, 40))
    store_as(release, engine, site)
    caplog.clear()
    one = engine(settings=site.settings())
    assert [computed(one), computed(one)] == [200, TAIL]
    until(lambda: NOTICE in caplog.text)
    assert caplog.text.count(f"holds 6 {NOTICE}") == 1
    site.holds(1 + 6 + 6)


def test_nothing_is_said_of_todays_chunks(engine, site, caplog):
    for _ in range(2):
        computed(engine(settings=site.settings()))
    assert NOTICE not in caplog.text


def with_windows(engine, **options):
    sliding = versions.attention("SlidingWindow", 16, {"sliding_window": 2 * CHUNK})
    return engine(dict(zip(NAMES, [sliding, full()] * 2, strict=True)), **options)


def with_states(engine, **options):
    layer, attention = KINDS["mamba2"], full(48)
    state = layer.spec(48, versions.spec_of(attention).page_size_bytes, True)
    specs = alike(state) | {NAMES[2]: attention}
    return engine(specs, recurrent=layer, enable_prefix_caching=True, **options)


@pytest.mark.parametrize(
    ("release", "kind"), [(0, None), (-1, None), (0, with_windows), (0, with_states)]
)
def test_a_hit_is_saved_again_under_the_new_name(engine, site, release, kind):
    make = (lambda **options: kind(engine, **options)) if kind else engine
    store_as(release, make, site)
    assert computed(make(settings=site.settings(**MIGRATES))) == TAIL
    assert computed(make(settings=site.settings())) == TAIL


def test_the_longer_of_two_hits_is_taken(engine, site):
    store_as(0, engine, site, TOKENS[:100])
    store_as(-1, engine, site)
    computed(engine(settings=site.settings()), TOKENS[:40])
    assert computed(engine(settings=site.settings(**MIGRATES))) == TAIL
    site.holds(3 + 6 + 6)


def test_a_new_pd_model_id_finds_what_was_stored_without_one(engine, site):
    store_as(0, engine, site)
    assert computed(engine(settings=site.settings(pd_model_id="v1", **MIGRATES))) == TAIL


def test_the_user_vouches_only_for_the_weights_that_the_engine_starts_with(engine, site):
    store_as(0, engine, site)
    one = engine(settings=site.settings(**MIGRATES))
    one.rpc("change")
    assert computed(one) == 200


def test_a_clear_covers_the_earlier_names(engine, site):
    store_as(0, engine, site)
    one = engine(settings=site.settings(**MIGRATES))
    assert one.scheduler.reset_prefix_cache(reset_connector=True)
    settle(one)
    assert computed(one) == 200


class Defaults(SimpleNamespace):
    def __getattr__(self, name):
        return None


def fixed_engine(folder):
    """Return settings that no version of vLLM or transformers has a say in."""
    folder.mkdir()
    tensors = {"a": torch.arange(1 << 18).bfloat16(), "b": torch.ones(3, 5)}
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "x", "layers": 2, "bias": False, "output_gate": 1, "rope": {"a": 1.5}}
    model = Defaults(
        model=str(folder),
        dtype=torch.bfloat16,
        quantization="fp8",
        hf_config=Defaults(to_json_string=lambda use_diff: json.dumps(config)),
        using_transformers_backend=lambda: False,
    )
    return Defaults(
        model_config=model,
        cache_config=Defaults(cache_dtype="fp8"),
        load_config=Defaults(load_format="auto"),
    )


def test_names_are_the_releases_own(tmp_path, monkeypatch):
    """The releases' code gave these values for the same files."""
    vllm, traits = fixed_engine(tmp_path / "m"), {"page order": [], "attention backend": ["A"]}
    monkeypatch.setattr(migration, "_BUDGET_BYTES", 1 << 17)
    names = migration.Migration(vllm)
    earlier = migration.earlier_fingerprints(vllm, "v1", traits)
    names.connect("new", [Defaults(earlier_fingerprints=earlier, identity=Defaults(name="m"))])
    assert names.names == [
        "fingerprint=f30e267a42ac32049de2ac5036c9f630",
        "fingerprint=6c2c6f88ee37b000780b156a0eedd919",
        "m weights=1ae1caf98579f82541250a60766bf6bb",
    ]
    lora = adapter(tmp_path / "lora", 1.0, target_modules=["v", "q"])["lora_request"]
    assert migration._adapter_digest(adapter_files(lora)) == "087a5244153f016653d6a9b81e654d7f"
