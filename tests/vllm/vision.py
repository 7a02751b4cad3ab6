"""A tiny LLaVA with random weights, and chat requests that show it one colour."""

import base64
import io
import re

import requests
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.vllm.servers import REQUEST_S

_SIDE = 64  # An image of so many pixels a side takes 256 tokens.
_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ part.get('text', '<image>') }}{% endfor %}{% endfor %}"
)
# vLLM's LLaVA imports this for Pixtral's sake, and it needs torchvision, which has no build here.
_WITHOUT_TORCHVISION = """import sys, unittest.mock
sys.modules["transformers.models.pixtral.image_processing_pixtral"] = unittest.mock.MagicMock()
"""


def make_llava(folder, tokenizer_folder):
    """Return the environment that its servers need."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "initializer_range": 0.1}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(
            vocab_size=49216, architectures=["LlamaForCausalLM"], **sizes
        ),
        vision_config=transformers.CLIPVisionConfig(image_size=_SIDE, patch_size=4, **sizes),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    weights = {  # vLLM expects the names that transformers had earlier.
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): x.clone()
        for name, x in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": _SIDE}, crop_size=_SIDE)
    transformers.LlavaProcessor(
        pixels,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    (folder.parent / "sitecustomize.py").write_text(_WITHOUT_TORCHVISION)
    return {"PYTHONPATH": str(folder.parent)}


def png_of(colour):
    png = io.BytesIO()
    Image.new("RGB", (_SIDE, _SIDE), colour).save(png, "PNG")
    return png.getvalue()


def show(server, colour, params=None, uuid=None, url=None):
    """Return the logprobs of the answer, and its kv_transfer_params."""
    url = url or f"data:image/png;base64,{base64.b64encode(png_of(colour)).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}} | ({"uuid": uuid} if uuid else {})
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "Which colour?"}]}]
    body = {"model": "m", "messages": messages, "temperature": 0, "logprobs": True}
    body |= {"max_tokens": 1 if params and params.get("do_remote_decode") else 4}
    body |= {"kv_transfer_params": params}
    reply = requests.post(f"{server.url}/v1/chat/completions", json=body, timeout=REQUEST_S)
    assert reply.ok, reply.text
    tokens = reply.json()["choices"][0]["logprobs"]["content"]
    return [each["logprob"] for each in tokens], reply.json()["kv_transfer_params"]
