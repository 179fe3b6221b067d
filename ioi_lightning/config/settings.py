"""The sections of a run config. This module does not import torch, so that invalid settings fail immediately."""

from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ioi_lightning.config.base import StrictModel

View = Literal["front", "side", "top"]
MAX_SIDE = 2048
MAX_BATCH_SIZE = 4096
MAX_RECORDINGS = 1000


def parse_name_list(value: Any) -> Any:
    """Split a string such as ``a,b`` into a list. Other values are returned unchanged."""
    return [name.strip() for name in str(value).split(",")] if isinstance(value, str | int) else value


Names = Annotated[tuple[str, ...], BeforeValidator(parse_name_list)]


class SimSettings(StrictModel):
    """The episodes of the built-in simulator."""

    episodes: int = Field(default=400, ge=3, le=1_000_000)
    """The number of episodes to simulate."""
    first_episode: int = Field(default=0, ge=0, le=10**9)
    """The number of the first episode, which seeds its scene. The bundled backbone trained on 1,000,000 and up."""
    frames: int = Field(default=45, ge=41, le=10_000)
    """Frames per episode. The longest task takes 39, and the robot arm moves randomly for the rest."""
    tasks: Names = ()
    """The tasks to cycle through. Empty means the eight default tasks."""
    fumble_rate: float = Field(default=0.25, ge=0, le=1)
    """The fraction of episodes in which the scripted expert misses its target."""
    fumble_cm: tuple[float, float] = (6.0, 9.0)
    """The minimum and maximum position error of such a miss, in centimeters."""
    fumble_degrees: float = Field(default=0.0, ge=0, le=90)
    """The maximum orientation error of the end effector in such a miss."""
    wobble_cm: float = Field(default=0.0, ge=0, le=10)
    """The maximum path deviation in such a miss, in centimeters. Above 0, the timing also varies."""
    fixed_colours: bool = False
    """Colors the target object red and the others green and blue, so that a policy can identify it."""
    moving_camera: bool = False
    """Moves the camera in each episode, by up to 20 degrees in azimuth, 9 in elevation and 10 cm in distance."""
    close_up: bool = False
    """Points the camera at the table, and not at the whole robot arm."""
    textured: bool = False
    """Randomizes textures, lighting and robot colors per episode, and casts shadows. Otherwise colors are flat."""

    @property
    def episode_numbers(self) -> range:
        """The number of each episode, which seeds its scene."""
        return range(self.first_episode, self.first_episode + self.episodes)

    @property
    def appearance(self) -> dict[str, bool]:
        """The settings that change how a scene is rendered, and not what happens in it."""
        return self.model_dump(include={"moving_camera", "close_up", "fixed_colours", "textured"})

    @model_validator(mode="after")
    def _check_fumbles(self) -> Self:
        if not 0 <= self.fumble_cm[0] <= self.fumble_cm[1] <= 15:
            raise ValueError("fumble_cm must be the minimum, then the maximum, from 0 to 15.")
        return self


class SplitSettings(StrictModel):
    """How episodes are assigned to the training, validation and test splits."""

    validation: float = Field(default=0.06, gt=0, lt=1)
    """The fraction of episodes for validation, unless the dataset declares its own splits."""
    test: float = Field(default=0.12, gt=0, lt=1)
    """The fraction of episodes for testing, unless the dataset declares its own splits."""
    test_tasks: Names = ()
    """Tests on these tasks only, and excludes them from training and validation."""
    by_time: bool = False
    """Cuts each episode into three segments, one per split. They share a scene, so scores are overestimated."""
    folds: int = Field(default=1, ge=1, le=100)
    """The number of cross-validation folds. Above 1, a study tests on each fold in turn."""
    fold: int = Field(default=0, ge=0)
    """The index of the fold that this run tests on, from 0."""

    @model_validator(mode="after")
    def _check_folds(self) -> Self:
        if self.fold >= self.folds:
            raise ValueError(f"fold must be below folds, which is {self.folds}. Folds count from 0.")
        if self.folds > 1 and (self.by_time or self.test_tasks):
            raise ValueError("folds choose the test episodes, and so do by_time and test_tasks. Keep one.")
        return self


class RenderSettings(StrictModel):
    """How controls render the robot."""

    backend: Literal["native", "pytorch3d"] = "native"
    """The rasterizer. pytorch3d must be installed separately."""
    max_faces: int = Field(default=1500, ge=100)
    """The maximum number of triangles per mesh file. Larger meshes are simplified."""
    views: Annotated[tuple[View, ...], BeforeValidator(parse_name_list)] = Field(
        default=("front", "side", "top"), min_length=1, max_length=3
    )
    """The orthographic views of the control triview."""
    calibration_error: tuple[float, float] = (0.0, 0.0)
    """The camera error of calibrated controls, in degrees and centimeters. Its direction is random per episode."""


class RecordingSettings(StrictModel):
    """One of several recordings. Omitted fields default to those of ``DataSettings``."""

    path: str
    """A dataset directory, file or hub id."""
    mapping: str | None = None
    """The mapping of this recording."""
    cameras: Names = ()
    """The cameras of this recording."""


def _parse_recordings(value: Any) -> Any:
    """Parse a path or a list of recordings. A single path stays a string."""
    entries = value if isinstance(value, list | tuple) else [value]
    entries = [str(entry) if isinstance(entry, PurePath | int) else entry for entry in entries if entry is not None]
    if len(entries) > MAX_RECORDINGS:
        raise ValueError(f"there are more than {MAX_RECORDINGS} recordings. Merge some.")
    if len(entries) == 1 and isinstance(entries[0], str):
        return entries[0]
    mappings = [{"path": entry} if isinstance(entry, str) else entry for entry in entries]
    return [RecordingSettings.parse(mapping, "an entry") for mapping in mappings] or None


RecordingPaths = Annotated[str | tuple[RecordingSettings, ...] | None, BeforeValidator(_parse_recordings)]
Size = Annotated[tuple[int, int], BeforeValidator(lambda size: (size, size) if isinstance(size, int) else size)]


class DataSettings(StrictModel):
    """The episodes, and how they are cut into clips."""

    path: RecordingPaths = None
    """A dataset directory, file or hub id, or a list of them (--data). Without one, episodes are simulated."""
    test_path: RecordingPaths = None
    """Recordings to test on instead of the dataset's own test episodes (--test-data)."""
    reader: str | None = None
    """A Python file that reads a custom dataset format (--reader)."""
    mapping: str | None = None
    """A mapping file, the name of a bundled mapping, or a RoboTwin embodiment directory (--mapping)."""
    cameras: Names = ()
    """The cameras, tiled side by side (--camera). Empty means the mapping's, or else the dataset's only one."""
    include: Names = ()
    """Episode ids or glob patterns, with or without the recording's prefix. Empty selects all episodes."""
    exclude: Names = ()
    """Episode ids or glob patterns to leave out, even if ``include`` matches them."""
    keep_static_video: bool = False
    """Keeps episodes whose video does not change while the joints move, as when the robot is out of view."""
    commanded: bool = False
    """Reads the commanded joint values. Measured values reveal the outcome of each contact to the model."""
    auto: Annotated[tuple[Literal["size", "frame_stride", "clip_stride"], ...], BeforeValidator(parse_name_list)] = ()
    """The settings that are derived from the recordings. Setting one explicitly removes it from this list."""
    size: Size = (64, 64)
    """The height and width of the frames that the model receives, or one number for both."""
    crop: tuple[float, float, float, float] | None = None
    """The left, top, right and bottom of the region to keep, as fractions of the frame. It is resized to size."""
    frame_stride: int = Field(default=1, ge=1)
    """Keeps every n-th frame of a recording."""
    history: int = Field(default=1, ge=1, le=1024)
    """The number of context frames in a clip."""
    future: int = Field(default=8, ge=1, le=1024)
    """The number of predicted frames in a clip."""
    memory: int = Field(default=0, ge=0, le=32)
    """The number of earlier context frames: the episode's first frame, then one from each of the latest chunks."""
    clip_stride: int = Field(default=4, ge=1)
    """The number of frames between the starts of consecutive clips."""
    moving_clips: bool = False
    """Excludes the clips of a recording in which the robot does not move."""
    contact_repeats: int = Field(default=1, ge=1, le=100)
    """Repeats per epoch of each simulated clip in which the robot comes within 8 cm of an unmoved object."""
    batch_size: int = Field(default=8, ge=1, le=MAX_BATCH_SIZE)
    """Clips per optimizer step, summed over all devices and accumulation steps."""
    validation_clips: int = Field(default=16, ge=2)
    """The maximum number of validation clips, spread over tasks and episodes."""
    test_clips: int = Field(default=64, ge=2)
    """The maximum number of test clips, spread over tasks and episodes."""
    sim: SimSettings = SimSettings()
    split: SplitSettings = SplitSettings()
    render: RenderSettings = RenderSettings()

    def resolve_recordings(self, paths: RecordingPaths) -> list[RecordingSettings]:
        """Return the recordings of ``path`` or ``test_path``, each with the mapping and cameras that apply to it."""
        entries = [RecordingSettings(path=paths)] if isinstance(paths, str) else paths or ()
        return [
            entry.replace(mapping=entry.mapping or self.mapping, cameras=entry.cameras or self.cameras)
            for entry in entries
        ]

    @property
    def is_simulated(self) -> bool:
        """Whether the built-in simulator generates the training episodes."""
        return not self.path

    @property
    def name(self) -> str:
        """The name of the training data in messages."""
        return " and ".join(entry.path for entry in self.resolve_recordings(self.path)) or "the simulator"

    @property
    def clip_length(self) -> int:
        """The number of consecutive frames in a clip."""
        return self.history + self.future

    @model_validator(mode="after")
    def _check_size_and_crop(self) -> Self:
        if not 16 <= min(self.size) <= max(self.size) <= MAX_SIDE:
            raise ValueError(f"each side of size must be from 16 to {MAX_SIDE} pixels.")
        if self.crop and not (0 <= self.crop[0] < self.crop[2] <= 1 and 0 <= self.crop[1] < self.crop[3] <= 1):
            raise ValueError("crop must be [left, top, right, bottom], as fractions of the frame from 0 to 1.")
        return self


class TinyBackboneSettings(StrictModel):
    """The architecture and pre-training of the small backbone."""

    layers: int = Field(default=4, ge=1, le=64)
    """The number of transformer blocks."""
    heads: int = Field(default=2, ge=1, le=32)
    """The number of attention heads."""
    head_size: int = Field(default=64, ge=8, le=256, multiple_of=2)
    """The dimension of each attention head."""
    ffn_width: int = Field(default=384, ge=1, le=16384)
    """The hidden dimension of the feed-forward layers."""
    codec_frames: int = Field(default=4, ge=1, le=16)
    """The number of frames in one of the autoencoder's patches."""
    codec_pixels: int = Field(default=8, ge=1, le=16)
    """The side of the autoencoder's patches, in pixels."""
    codec_channels: int = Field(default=64, ge=1)
    """The number of latent channels per patch."""
    codec_chroma: float = Field(default=1.0, gt=0)
    """The weight of chroma relative to luma, in the autoencoder and therefore in the loss."""
    codec_steps: int = Field(default=0, ge=0)
    """Training steps of the networks that correct the autoencoder's PCA. With 0, the autoencoder is linear."""
    codec_width: int = Field(default=320, ge=1, le=4096)
    """The hidden dimension of those networks."""
    steps: int = Field(default=1000, ge=0)
    """Pre-training steps of the transformer, without actions. With 0, the bundled backbone is used unchanged."""
    batch_size: int = Field(default=8, ge=1, le=MAX_BATCH_SIZE)
    """Clips per pre-training step."""
    lr: float = Field(default=8e-3, gt=0)
    """The learning rate of pre-training."""
    shift: float = Field(default=12.0, gt=0)
    """The flow-time shift of pre-training, and of the backbone's scheduler."""
    history: bool = True
    """Pre-trains with clean context frames. If false, all frames are noised alike, as in a text-to-video model."""
    restorer_steps: int = Field(default=0, ge=0)
    """Training steps of the refiner, which sharpens decoded frames. With 0, there is no refiner."""
    restorer_width: int = Field(default=80, ge=1, le=512)
    """The number of channels in the refiner."""
    bundled: bool = False
    """Uses the bundled weights: unchanged if they suit the data, and otherwise as the initialization."""


class AdaptationSettings(StrictModel):
    """Fine-tunes a backbone to continue from clean context frames: once, without actions, for all arms."""

    steps: int = Field(default=0, ge=0)
    """Training steps of the adaptation. It is skipped with 0, or if the backbone already supports context frames."""
    rank: int = Field(default=32, ge=1, le=1024)
    """The rank of the LoRA, which is merged into the frozen weights after training."""
    batch_size: int = Field(default=8, ge=1, le=MAX_BATCH_SIZE)
    """Clips per adaptation step."""
    lr: float = Field(default=2e-4, gt=0)
    """The learning rate of the adaptation."""


class BackboneSettings(StrictModel):
    """The frozen video model that all arms share."""

    pretrained: str | None = None
    """A directory or hub id in diffusers' layout (--backbone). Without one, the small backbone is used."""
    prompt: str = ""
    """The text prompt of every clip."""
    instructions: bool = False
    """Uses each episode's instruction instead of the prompt."""
    adaptation: AdaptationSettings = AdaptationSettings()
    small: TinyBackboneSettings = TinyBackboneSettings()


class ModelSettings(StrictModel):
    """The training and sampling of a conditioner."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """The optimizer. FSDP requires adamw."""
    muon_rows: int = Field(default=0, ge=0)
    """Muon orthogonalizes each matrix in blocks of this many rows, which is cheaper. 0 uses the whole matrix."""
    lr: float = Field(default=2e-3, gt=0)
    """The peak learning rate. In preset cpu, most bundled schemes have their own tuned value."""
    weight_decay: float = Field(default=0.01, ge=0)
    """The decoupled weight decay."""
    warmup_steps: int = Field(default=20, ge=0)
    """Steps of linear warm-up of the learning rate."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up, cosine decays the learning rate to zero. wsd (warmup-stable-decay) holds it until a short
    final decay, so that a finished run can be extended. A study with budgets uses wsd."""
    decay_fraction: float = Field(default=0.1, gt=0, le=1)
    """With schedule=wsd, the learning rate decays during this fraction of the steps."""
    train_shift: float = Field(default=1.0, gt=0)
    """The shift of the flow times in training. 1 samples them uniformly, and more favors high noise."""
    lora_rank: int = Field(default=0, ge=0, le=1024)
    """The rank of a LoRA on the backbone, with alpha equal to the rank. 0 disables it."""
    gradient_checkpointing: bool | Literal["auto"] = False
    """Recomputes each block in the backward pass. auto does so only if a batch would not fit in memory otherwise."""
    ema_decay: float = Field(default=0.0, ge=0, lt=1)
    """The decay of a moving average of the weights, which validation and the final model use. 0 disables it."""
    history_noise: float = Field(default=0.0, ge=0, lt=1)
    """The maximum noise level on the context frames in training, which reduces drift in rollouts."""
    polish_steps: int = Field(default=0, ge=0)
    """Steps of fine-tuning the small backbone's refiner on this model's predictions, after the model has trained."""
    head: bool | None = None
    """Trains a pixel head that finishes the decoded frames. null means only if the scheme declares one."""
    head_only: bool = False
    """Predicts with the head and the controls alone, without the transformer, to measure what the transformer adds."""
    head_size: int = Field(default=64, ge=1, le=1024)
    """The number of channels in the head's first level."""
    head_frames: int = Field(default=2, ge=1, le=1024)
    """The number of random future frames of each training clip on which the head trains."""
    head_lr: float | None = Field(default=None, gt=0)
    """The head's peak learning rate. null means 0.005 with muon, and 0.001 with adamw."""
    action_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of training clips whose actions are replaced by zeros."""
    guidance: float = Field(default=1.0, ge=0)
    """The scale of classifier-free guidance on the actions. 1 disables it."""
    solver: Literal["euler", "unipc"] = "euler"
    """The ODE solver for sampling."""
    sample_steps: int = Field(default=8, ge=1, le=1000)
    """The number of solver steps."""
    sample_shift: float | None = Field(default=None, gt=0)
    """The shift of the flow times in sampling. null uses that of the backbone's scheduler."""
    compile: bool = False
    """Compiles each block with torch.compile. It needs a C++ compiler, and saves time only in long runs."""

    @model_validator(mode="after")
    def _check_guidance(self) -> Self:
        if self.guidance != 1 and not self.action_dropout:
            raise ValueError("guidance needs a model that has also trained without actions. Set action_dropout to 0.1.")
        return self

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        if self.head_only and (self.head is False or self.lora_rank):
            raise ValueError("head_only excludes head=false and lora_rank. Remove one of these settings.")
        return self


class MetricSettings(StrictModel):
    """The metrics, each a bundled name or a Python file."""

    test: Names = ("psnr", "ssim", "lpips", "fvd_dinov2", "action_gain", "object_iou")
    """The metrics on the test clips. The first one ranks the arms."""
    validation: Names = ("psnr", "ssim")
    """The metrics on the validation clips."""
    batch_size: int = Field(default=8, ge=1, le=MAX_BATCH_SIZE)
    """The number of clips that are sampled at once."""
    rollout_chunks: int = Field(default=0, ge=0, le=64)
    """Also scores an autoregressive rollout of this many chunks from each test clip, in columns named rollout_*."""
    i3d_weights: str | None = None
    """A local copy of i3d_torchscript.pt. By default it is downloaded."""
