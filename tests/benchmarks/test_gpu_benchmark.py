"""The GPU benchmark's comparison with diffusers, on a tiny model."""

import sys
from pathlib import Path

from ioi_lightning.config.settings import ModelSettings

TRANSFORMER_CONFIG = {
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "in_channels": 16,
    "text_dim": 8,
    "ffn_dim": 16,
    "num_layers": 2,
}


def test_both_implementations_attend_to_the_prompt_and_match(monkeypatch):
    # The benchmarks are not in the wheel. At the end of sys.path, the checkout cannot shadow installed packages.
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2])])
    from benchmarks import gpu
    from benchmarks.vace_comparison import VaceComparison

    settings = ModelSettings(sample_steps=1)
    comparison = VaceComparison(
        TRANSFORMER_CONFIG, (2, 4, 4), 1, settings, False, token_count=min(gpu.PROMPT_TOKEN_COUNTS), padded_length=512
    )
    query_calls = []
    comparison.backbone.blocks[0].wan.attn2.to_q.register_forward_hook(lambda *_: query_calls.append(1))
    results = list(gpu.compare_with_diffusers(comparison, gradient_checkpointing=True))  # Raises if outputs differ.
    assert query_calls
    assert comparison.padded_text.shape[1] == 512
    assert [result.key for result in results] == ["gpu_train_step_vs_diffusers", "gpu_sample_vs_diffusers"]
