"""The revision of each processing stage: the numbers that it computes from one small, fixed input.

A revision is part of the cache key of everything that its stage produces. ``tests/storage/test_revisions.py``
recomputes the numbers, so a change of results fails there until they are updated here. That update invalidates the
stage's cache entries and every run that depends on them.

A revision that was added after its stage was released is listed in ``_INITIAL_VALUES``, and enters cache keys through
``get_changed_revisions``. Adding it therefore invalidates nothing.
"""

from ioi_lightning.storage import cache

RECORDINGS = (-0.1165, -0.8611, 0.8949)
"""Reading, cropping and resizing frames, and converting signals to joint values."""

SIMULATOR = (1.1368, -2.4283, 0.4328)
"""Scenes, physics and their frames."""

APPEARANCE = (0.9705,)
"""The textures, colors, lighting and shadows of textured episodes."""

RENDERING = (0.672, 0.1526, -0.0579, 0.0123)
"""Meshes, forward kinematics, the workspace and the rasterizer."""

VIEWPOINT = (0.3358, 0.4283)
"""Estimating the nominal camera, and refining it for one clip."""

ENCODING = (-0.1997, 0.3662, 2.6966)
"""Cutting episodes into clips, the autoencoders and the text context."""

PAUSES = (-0.6852,)
"""Which of a recording's clips count as moving."""

TRAINING = (6.7955, 5.813)
"""Pre-training and training: the order of clips, the noise, the backbone, the loss and the optimisers."""

AUTOENCODER = (1.081, -0.0705)
"""The tiny autoencoder's networks, and their training."""

REFINER = (-0.5349, 0.0288)
"""The tiny autoencoder's refiner, and its training."""

CONTACTS = (0.6788,)
"""Which training clips are repeated."""

MODEL_REFINER = (-0.5337, 0.0194)
"""Fine-tuning a model's own refiner."""

SCORING = (22.0178, 28.3984)
"""Sampling, and aggregating the metrics' values into a run's results."""

POLICIES = (-0.5213, 2.5303, -0.2893)
"""The bundled policies and judge."""

WAN_ENCODER = (-2.5985, -4.8548)
"""Encoding with Wan's VAE, including the normalization of its latents."""

WAN_DECODER = (-0.4789, -0.7284)
"""Decoding with Wan's VAE."""

WAN_TRANSFORMER = (3.1716,)
"""The forward pass that the small backbone does not cover: 2 x 2 patches and cross-attention to a prompt."""

TEXT_ENCODER = (-0.6844, -77.659)
"""Tokenizing, encoding and padding prompts."""

COSMOS = (0.7634, -2.5096, -1.7759)
"""Cosmos's text encoder, forward pass and Karras sigmas."""

ADAMW = (-0.4588, -0.5426)
"""The optimizer for ``model.optimizer=adamw`` and for the backbone's adaptation."""

LORA = (1.0743, 3.0297, 0.3445, 3.0056, 3.2977, -0.2288, 3.2977)
"""LoRA's target layers, initialization, forward pass and gradients, and merging an adaptation."""

SIDE_BLOCKS = (0.5308, -0.0204)
"""The trainable blocks that ``Spec.copy_block`` returns."""

UNIPC = (4.8126,)
"""Sampling with ``model.solver=unipc``."""

PIXEL_HEAD = (-0.022, 5.8163)
"""The default pixel head and its loss."""

# Never edit an entry: stored ids omit a revision while it equals its initial value.
_INITIAL_VALUES: dict[str, tuple[float, ...]] = {
    "WAN_ENCODER": (-2.5985, -4.8548),
    "WAN_DECODER": (-0.4789, -0.7284),
    "WAN_TRANSFORMER": (3.1716,),
    "TEXT_ENCODER": (-0.6844, -77.659),
    "COSMOS": (0.7634, -2.5096, -1.7759),
    "ADAMW": (-0.4588, -0.5426),
    "LORA": (1.0743, 3.0297, 0.3445, 3.0056, 3.2977, -0.2288, 3.2977),
    "SIDE_BLOCKS": (0.5308, -0.0204),
    "UNIPC": (4.8126,),
    "PIXEL_HEAD": (-0.022, 5.8163),
}


def get_changed_revisions(*names: str) -> list[tuple[str, tuple[float, ...]]]:
    """Return the name and the value of each revision in ``names`` that differs from its initial value."""
    current_values = {name: globals()[name] for name in names}
    return [(name, value) for name, value in current_values.items() if value != _INITIAL_VALUES[name]]


def get_all_changed_revisions() -> list[tuple[str, tuple[float, ...]]]:
    """Return every revision that differs from its initial value."""
    return get_changed_revisions(*_INITIAL_VALUES)


def apply_revisions(key: str, *names: str) -> str:
    """Return a new cache key if any revision in ``names`` has changed, and otherwise ``key`` itself."""
    changed_revisions = get_changed_revisions(*names)
    return cache.compute_digest(key, changed_revisions) if changed_revisions else key
