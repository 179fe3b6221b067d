"""Results on a GPU match those on the CPU."""

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device

from experiments.runs.run import Run
from ioi_lightning import WorldModelEnv
from ioi_lightning.plugins.registry import SCHEMES
from tests.helpers import RaiseAtStep, flatten_weights, get_training_batch, make_smoke_plan, train_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
ON_GPU = {"trainer.accelerator": "cuda"}


@pytest.mark.parametrize("scheme", SCHEMES.list_names())
def test_loss_and_gradients_match_the_cpu(tmp_path, scheme):
    changes = {"model.lora_rank": 2, "data.memory": 1, "model.history_noise": 0.3, "model.gradient_checkpointing": True}
    run = Run(make_smoke_plan(scheme, changes), tmp_path)
    parameters = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.data += 0.05 * torch.randn_like(parameter)
    losses, gradients = {}, {}
    for device in ("cpu", "cuda"):
        batch = move_data_to_device(get_training_batch(run.data), device)
        loss = run.model.to(device).compute_loss(batch).mean()
        losses[device] = loss.item()
        gradients[device] = torch.cat([gradient.flatten().cpu() for gradient in torch.autograd.grad(loss, parameters)])
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=1e-4)
    assert (gradients["cuda"] - gradients["cpu"]).norm() < 1e-3 * gradients["cpu"].norm()


@pytest.mark.parametrize("backbone", [None, "wan21", "wan22"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_resumed_run_matches_the_cpu_metrics(tmp_path, request, backbone, precision):
    changes = {"model.optimizer": "adamw", "model.lr": 1e-3, "model.ema_decay": 0.5, "model.lora_rank": 2}
    changes |= {"model.solver": "unipc", "metrics.test": ["psnr", "ssim", "action_gain", "object_iou"]}
    changes |= {"backbone.pretrained": str(request.getfixturevalue(backbone)) if backbone else None}
    expected = train_run(tmp_path / "cpu", changes=changes).score("test")
    changes |= ON_GPU | {"trainer.precision": precision}
    with pytest.raises(OSError):
        train_run(tmp_path / "gpu", changes=changes, callbacks=[RaiseAtStep(6)])
    run = train_run(tmp_path / "gpu", changes=changes, callbacks=[RaiseAtStep(1)])
    assert run.trainer.strategy.root_device.type == "cuda"
    assert flatten_weights(run.model).isfinite().all()
    actual = run.score("test")
    for name, tolerance in {"psnr": 0.1, "ssim": 0.01, "action_gain": 0.1}.items():
        assert actual[name] == pytest.approx(expected[name], abs=tolerance)


@pytest.mark.slow
def test_rollout_matches_the_cpu(toy_run):
    videos = []
    for device in ("cpu", "cuda"):
        env = WorldModelEnv.from_run(toy_run, device=device).batched(2)
        observation, _ = env.reset(seed=0)
        actions = observation["agent_pos"][:, None] * np.linspace(1, 0.8, 12)[:, None]
        *_, info = env.step(actions)
        videos.append(info["frames"].astype(int))
    assert np.abs(videos[0] - videos[1]).max() <= 2
