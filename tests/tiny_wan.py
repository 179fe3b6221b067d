"""Small random Wan models, saved in the layout of the released checkpoints."""

import json
import shutil

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

VOCABULARY = ["<pad>", "</s>", "<unk>", "push", "lift", "the", "cube", "red"]


def _create_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def save_tiny_wan(directory, version, text_encoder, seed=0):
    """Save a pipeline with the architecture of Wan ``version``, "2.1" or "2.2", and return ``directory``."""
    torch.manual_seed(seed)
    channels = {"2.1": 4, "2.2": 6}[version]
    statistics = {
        "latents_mean": (0.1 * torch.randn(channels)).tolist(),
        "latents_std": (0.1 + torch.rand(channels)).tolist(),
    }
    wan22_vae_config = {
        "is_residual": True,
        "patch_size": 2,
        "in_channels": 12,
        "out_channels": 12,
        "scale_factor_spatial": 16,
    }
    vae = AutoencoderKLWan(
        base_dim=4,
        z_dim=channels,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        **statistics,
        **(wan22_vae_config if version == "2.2" else {}),
    )
    encoder = UMT5EncoderModel(
        UMT5Config(vocab_size=len(VOCABULARY), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )
    WanPipeline(
        tokenizer=_create_tokenizer() if text_encoder else None,
        text_encoder=encoder if text_encoder else None,
        vae=vae,
        scheduler=UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0 if version == "2.1" else 5.0
        ),
        transformer=WanTransformer3DModel((1, 2, 2), 2, 12, channels, channels, 16, 32, 32, 2),
        expand_timesteps=version == "2.2",
    ).save_pretrained(directory)
    return directory


def copy_with_hub_text_encoder(source_directory, directory):
    """Copy a pipeline, storing its text encoder as on the hub: one embedding table, but "untied" in the config."""
    shutil.copytree(source_directory, directory)
    config_path = directory / "text_encoder/config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"tie_word_embeddings": False}))
    weights_path = directory / "text_encoder/model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(weights_path).items() if "embed_tokens" not in name}
    save_file(weights, weights_path, {"format": "pt"})
    return directory
