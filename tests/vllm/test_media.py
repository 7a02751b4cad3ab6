"""vLLM's own renderer names a request's images, and only hashes of their content become keys."""

import os
import runpy
import uuid
from unittest import mock

import pytest
from PIL import Image
from vllm import SamplingParams
from vllm.renderers import renderer_from_config
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

from pdtransfer.integrations.vllm.scheduler.prompts import extras_of, identify
from tests.vllm.rig import vllm_config
from tests.vllm.vision import make_llava


@pytest.fixture(scope="module", params=[True, False], ids=["vLLM's caches on", "off"])
def key_of(request, llava):
    """Gives what a prompt with that image is keyed by, or None if it is not identified."""
    caches = {"enable_prefix_caching": request.param, "mm_processor_cache_gb": int(request.param)}
    vllm = vllm_config(llava, skip_tokenizer_init=False, **caches)
    renderer = renderer_from_config(vllm)
    processor = InputProcessor(vllm, renderer)

    def key_of(image, tamper=lambda prompt: prompt, headers=None, **fields):
        asked = {"prompt": "<image>Which colour?", "multi_modal_data": {"image": image}} | fields
        prompt = tamper(renderer.render_cmpl([asked])[0])
        sent = processor.process_inputs(
            "r", prompt, SamplingParams(), ("generate",), trace_headers=headers
        )
        received = Request.from_engine_core_request(sent, None)
        return None if identify(received) else extras_of(received)

    yield key_of
    renderer.shutdown()


@pytest.fixture(scope="module")
def llava(smol_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    path = make_llava(folder / "llava", smol_model)["PYTHONPATH"]
    runpy.run_path(folder / "sitecustomize.py")
    paths = filter(None, [path, os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        yield folder / "llava"


def picture(colour):
    return Image.new("RGB", (64, 64), colour)


def test_an_image_is_keyed_by_its_content(key_of):
    red, blue, red_again = (key_of(picture(x)) for x in ("red", "blue", "red"))
    assert red and blue and red == red_again != blue


@pytest.mark.parametrize("settings", [{}, {"mm_processor_kwargs": {"do_normalize": False}}])
def test_a_uuid_identifies_nothing_even_where_vllm_hashes_it(key_of, settings):
    assert key_of(picture("red"), multi_modal_uuids={"image": ["photo"]}, **settings) is None


def test_nor_does_an_id_in_the_image(key_of):
    image = picture("red")
    image.getexif()[Image.ExifTags.Base.ImageID] = uuid.uuid4()
    assert key_of(image) is None


def test_a_client_that_brings_its_own_hashes_cannot_vouch_for_them(key_of):
    def as_a_client_sends_it(prompt):
        return {name: value for name, value in prompt.items() if "pdtransfer" not in name}

    assert key_of(picture("red"), as_a_client_sends_it, {"pdtransfer-media": "p"}) is None
