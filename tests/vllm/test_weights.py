"""A checkpoint's digest and the checksum of loaded weights each cover every byte."""

import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdtransfer.engine.identity import digests
from pdtransfer.engine.identity.models import LoadedModel
from pdtransfer.engine.identity.parameters import (
    Checksum,
    note_before_packing,
)
from pdtransfer.integrations.vllm.identity.loader import VllmLoader
from pdtransfer.integrations.vllm.identity.weights import checkpoint_digest
from tests.kit import HOST
from tests.vllm.files import edit
from tests.vllm.rig import vllm_config
from tests.vllm.servers import SMOL


def configs(folder, load_format="auto", **more):
    model = SimpleNamespace(**{"model": str(folder), "model_weights": "", "revision": None} | more)
    return model, SimpleNamespace(load_format=load_format, download_dir=None)


def digest(folder, load_format="auto", **more):
    return checkpoint_digest(*configs(folder, load_format, **more))


def poke(file, offset):
    with file.open("r+b") as data:
        data.seek(offset)
        byte = data.read(1)[0]
        data.seek(offset)
        data.write(bytes([byte ^ 1]))


@pytest.fixture
def reads(monkeypatch):
    """Lists the files that are read, on a file system that keeps times, however new they are."""
    files, read = [], digests.read_digests
    monkeypatch.setattr(digests, "read_digests", lambda x: (files.append(x.name), read(x))[1])
    monkeypatch.setattr(digests, "SETTLING_S", 0)
    monkeypatch.setattr(digests, "_file_system", lambda _: "ext4")
    return files


def test_one_bit_of_a_large_checkpoint_changes_its_digest(tmp_path):
    size, file = 600 << 20, tmp_path / "model.safetensors"
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"model.embed_tokens.weight": entry}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(file, 8 + len(header) + size)
    before = digest(tmp_path)
    poke(file, 8 + len(header) + size - 1)
    assert before and digest(tmp_path) not in (None, before)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_every_byte_counts_wherever_the_segments_end(tmp_path, monkeypatch, name):
    monkeypatch.setattr(digests, "_SEGMENT_BYTES", 100)
    monkeypatch.setattr(digests, "_READ_BYTES", 30)
    sizes, file = [0, 1, 99, 100, 101, 200], tmp_path / name
    save_file({f"t{n}": torch.zeros(n, dtype=torch.uint8) for n in sizes}, file)
    seen = {digest(tmp_path)}
    for back in range(1, sum(sizes) + 1):
        poke(file, file.stat().st_size - back)
        seen.add(digest(tmp_path))
    assert len(seen - {None}) == sum(sizes) + 1


def test_the_digest_follows_the_tensors_and_not_their_files(tiny_model, copy):
    original = digest(tiny_model)
    assert digest(edit(copy)) != original
    tensors = load_file(tiny_model / "model.safetensors")
    files = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        own = {name: tensors[name] for name in files if files[name] == file}
        save_file(own, copy / file, metadata={"saved": "again"})
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (copy / "training_args.bin").write_bytes(b"not loaded")
    assert digest(copy) == original


def test_a_hub_name_a_commit_and_a_snapshot_have_one_digest(smol_model):
    assert len(digest(smol_model)) == 32
    assert digest(SMOL) == digest(SMOL, revision=smol_model.name) == digest(smol_model)


def test_a_checkpoint_that_is_cut_short_has_no_digest(copy):
    os.truncate(copy / "model.safetensors", 1 << 20)
    assert digest(copy) is None


def test_ranks_that_start_together_or_later_read_a_file_once(copy, reads):
    with ThreadPoolExecutor(4) as pool:
        assert len({*pool.map(digest, [copy] * 4), digest(copy)}) == 1
    assert reads == ["model.safetensors"]


def test_a_note_does_not_outlive_an_edit_that_restores_the_files_time(copy, reads):
    file = copy / "model.safetensors"
    before, status = digest(copy), file.stat()
    poke(file, status.st_size - 1)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest(copy) != before


@pytest.mark.parametrize(
    ("name", "value"), [("SETTLING_S", 3600), ("_file_system", lambda _: "tmpfs")]
)
def test_no_note_is_made_where_a_change_could_go_unseen(copy, reads, monkeypatch, name, value):
    monkeypatch.setattr(digests, name, value)
    assert digest(copy) == digest(copy) and len(reads) == 2


def test_notes_that_are_torn_or_cannot_be_written_cost_only_time(copy, reads, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(copy / "notes"))
    expected = digest(copy)
    for note in (copy / "notes").glob("*/*/*"):
        note.write_bytes(note.read_bytes()[:-9])
    assert digest(copy) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(copy / "config.json"))
    assert digest(copy) == expected and len(reads) == 3


def origin(folder, module=None, meanwhile=lambda: None):
    model_config, load_config = configs(folder)
    vllm = SimpleNamespace(model_config=model_config, load_config=load_config)
    loader = VllmLoader(SimpleNamespace(vllm_config=vllm, get_model=lambda: module))
    model = LoadedModel(loader, None, prefers_files=False)
    model.will_load()
    meanwhile()
    model.has_loaded()
    model.has_started(Checksum(value="c", gap=None))
    return model.weights.origin


def test_files_name_weights_only_if_they_are_all_that_was_loaded(copy):
    assert origin(copy) == digest(copy)
    assert origin(copy, meanwhile=lambda: edit(copy)) is None
    assert origin(copy, SimpleNamespace(secondary_weights=["another/model"])) is None


def test_weights_in_s3_are_known_by_the_stores_checksums(monkeypatch):
    objects = {"m/a.safetensors": "1" * 32, "m/config.json": "2" * 32}

    class Store(BaseHTTPRequestHandler):
        def do_GET(self):
            rows = "".join(
                f"<Contents><Key>{key}</Key><ETag>{tag}</ETag><Size>9</Size>"
                "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                for key, tag in objects.items()
            )
            self.send_response(200 if self.path.startswith("/bucket?") else 403)
            self.end_headers()
            self.wfile.write(f"<ListBucketResult>{rows}</ListBucketResult>".encode())

    def listed(bucket="bucket"):
        return digest("/pulled", "runai_streamer", model_weights=f"s3://{bucket}/m")

    with HTTPServer((HOST, 0), Store) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{store.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        first = listed()
        objects["m/config.json"] = "3" * 32
        assert first and listed() == first
        objects["m/a.safetensors"] = "4" * 32
        assert listed() not in (None, first)
        assert listed("forbidden") is None
        store.shutdown()


@pytest.fixture(scope="module")
def vllm(tiny_model):
    return vllm_config(tiny_model)


def checksum(vllm, model):
    return VllmLoader(SimpleNamespace(vllm_config=vllm, get_model=lambda: model)).checksum()


def model_with_odd_tensors():
    model = torch.nn.Module()
    model.layer = torch.nn.Linear(37, 5, dtype=torch.bfloat16).requires_grad_(False)
    model.transposed = torch.nn.Parameter(torch.zeros(9, 7).t(), requires_grad=False)
    model.strided = torch.nn.Parameter(torch.zeros(9, 7)[:, ::2], requires_grad=False)
    model.empty = torch.nn.Parameter(torch.zeros(0), requires_grad=False)
    model.register_buffer("_k_scale", torch.ones(()))
    model.register_buffer("cos_sin_cache", torch.ones(4), persistent=False)
    return model


def test_the_checksum_sees_any_number_of_any_weight_and_nothing_else(vllm):
    model, choose = model_with_odd_tensors(), random.Random(0).randrange
    seen = [checksum(vllm, model)]
    for tensor in [x for x in model.state_dict().values() if x.numel()] * 8:
        tensor[tuple(map(choose, tensor.shape))] += 1
        seen.append(checksum(vllm, model))
    assert len(set(seen)) == len(seen) and not seen[-1].gap
    model.cos_sin_cache += 1
    assert checksum(vllm, model) == seen[-1]


def test_weights_that_a_kernel_has_taken_away_are_noted_or_known_to_be_missed(vllm):
    def packed(value, is_noted):
        model = model_with_odd_tensors()
        model.layer.weight.fill_(value)
        model.layer.bias.zero_()
        model.layer.quant_method = object()
        if is_noted:
            note_before_packing(model.layer)
        model.layer.weight = torch.nn.Parameter(torch.empty(0))
        return checksum(vllm, model)

    assert "layer keeps its weights outside" in packed(1, is_noted=False).gap
    assert packed(1, is_noted=True) == packed(1, is_noted=True) != packed(2, is_noted=True)
    assert packed(1, is_noted=True).gap is None
