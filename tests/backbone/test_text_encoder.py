"""Loading Wan's text encoder."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ioi_lightning.backbone.wan.text_encoder import TextEncoder
from tests.tiny_wan import copy_with_hub_text_encoder


def test_text_encoder_uses_the_stored_embedding_table(wan21, tmp_path):
    directory = copy_with_hub_text_encoder(wan21, tmp_path / "wan")
    expected = load_file(directory / "text_encoder/model.safetensors")["shared.weight"]
    model = TextEncoder(directory, "cpu", 512).encoder
    assert model.encoder.embed_tokens(torch.arange(len(expected))).equal(expected)


def test_prompts_are_cleaned_without_ftfy(wan21, monkeypatch):
    encode = TextEncoder(wan21, "cpu", 16)
    expected = encode("lift the cube")
    monkeypatch.setattr("diffusers.pipelines.wan.pipeline_wan.is_ftfy_available", lambda: pytest.fail("Used ftfy."))
    assert np.array_equal(encode(" lift\n t&amp;#104;e  cube "), expected)
