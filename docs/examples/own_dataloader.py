"""Trains and validates a model on batches from your own DataLoader."""

from functools import partial

import lightning
import numpy as np
from torch.utils.data import DataLoader

import experiments
from ioi_lightning.predictor import Episode, make_batch

model, data = experiments.build("smoke", {"scheme": "adaln"})


def load_clips(episode_index: int) -> list[tuple[Episode, int]]:
    """Return (episode, first frame) pairs. Replace the simulated episode with your own arrays."""
    simulated = data.clip_index.source.read_episode(episode_index)
    episode = Episode(np.stack(list(simulated.frames)), simulated.joints)  # (T, H, W, 3) uint8 and (T, J)
    return [(episode, first) for first in range(0, len(episode.frames) - model.data.clip_length + 1, 4)]


train_loader = DataLoader(load_clips(0), batch_size=4, shuffle=True, collate_fn=partial(make_batch, model))
val_loader = DataLoader(load_clips(1), batch_size=4, collate_fn=partial(make_batch, model, for_evaluation=True))
trainer = lightning.Trainer(max_epochs=2, logger=False)
trainer.fit(model, train_loader, val_loader)
print(trainer.validate(model, val_loader))  # [{"validation/psnr": ..., "validation/loss": ..., ...}]
