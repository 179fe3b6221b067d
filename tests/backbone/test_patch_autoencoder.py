"""The PCA stage of the patch autoencoder."""

import torch

from ioi_lightning.backbone.tiny.autoencoder import PatchAutoencoder


def make_random_clips(clip_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (clip_count, 5, 8, 12, 3), dtype=torch.uint8, generator=generator)


def test_full_rank_autoencoder_is_lossless_after_save_and_load(tmp_path):
    PatchAutoencoder.fit(make_random_clips(8), temporal_stride=2, spatial_stride=2, channels=24).save(tmp_path)
    autoencoder = PatchAutoencoder.load(tmp_path)
    video = make_random_clips(2, seed=1)
    latents = autoencoder.encode(video)
    assert latents.shape == (2, 24, 3, 4, 6)
    assert autoencoder.decode(latents).equal(video)


def test_latents_are_standardized_and_causal():
    video = make_random_clips(8)
    autoencoder = PatchAutoencoder.fit(video, temporal_stride=4, spatial_stride=4, channels=10)
    latents = autoencoder.encode(video)
    assert abs(latents.mean()) < 1e-3
    assert abs(latents.std() - 1) < 0.01
    torch.testing.assert_close(autoencoder.encode(video[:, :1]), latents[:, :, :1])
