import torch
from safetensors.torch import save_file

from ioi_lightning.storage.weights import quantize_to_int8, read_weights


def test_int8_weights_are_within_half_a_quantization_step(tmp_path):
    torch.manual_seed(0)
    magnitudes = torch.tensor([0, 1e-4, 1, 300])
    weights = {
        "matrix": torch.randn(4, 50) * magnitudes.view(4, 1),
        "kernel": torch.randn(4, 5, 3, 3) * magnitudes.view(4, 1, 1, 1),
        "bias": torch.randn(4),
    }
    save_file(quantize_to_int8(weights), tmp_path / "small")
    actual = read_weights(tmp_path / "small")
    assert actual.keys() == weights.keys()
    assert actual["bias"].equal(weights["bias"])
    for name in ("matrix", "kernel"):
        errors = (actual[name] - weights[name]).abs().flatten(1).amax(1)
        assert (errors <= weights[name].abs().flatten(1).amax(1) / 253).all()
