"""A small random Cosmos-Predict2.5, saved in the layout of the released checkpoint."""

import shutil

import torch
from diffusers import CosmosTransformer3DModel, UniPCMultistepScheduler
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from ioi_lightning.backbone.cosmos.family import COSMOS
from tests.tiny_wan import VOCABULARY, _create_tokenizer

CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content[0].text }} </s> {% endfor %}"


def create_tiny_transformer(channels=4):
    """Return a seeded transformer with two blocks, whose norms have random weights too."""
    torch.manual_seed(0)
    transformer = CosmosTransformer3DModel(**COSMOS.build_test_config(channels) | {"num_layers": 2})
    for name, parameter in transformer.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return transformer


def save_tiny_cosmos(directory, wan21_directory, text_encoder=True):
    """Save a backbone with the VAE of the tiny Wan 2.1 in ``wan21_directory``, and return ``directory``."""
    create_tiny_transformer().save_pretrained(directory / "transformer")
    shutil.copytree(wan21_directory / "vae", directory / "vae")
    UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, use_karras_sigmas=True, sigma_min=0.01, sigma_max=200.0
    ).save_pretrained(directory / "scheduler")
    if text_encoder:
        text_config = {
            "vocab_size": len(VOCABULARY),
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6},
        }
        vision_config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
        config = Qwen2_5_VLConfig(text_config=text_config, vision_config=vision_config)
        Qwen2_5_VLForConditionalGeneration(config).save_pretrained(directory / "text_encoder")
        tokenizer = _create_tokenizer()
        tokenizer.chat_template = CHAT_TEMPLATE
        tokenizer.save_pretrained(directory / "tokenizer")
    return directory
