"""A ``Source`` of episodes that the built-in simulator generates on demand."""

from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from itertools import cycle

import numpy as np

from ioi_lightning.config.settings import SimSettings
from ioi_lightning.errors import make_unknown_name_error
from ioi_lightning.recordings.faults import Fault
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint
from ioi_lightning.recordings.provenance import Provenance
from ioi_lightning.recordings.selection import EpisodeSelection
from ioi_lightning.recordings.source import EpisodeData, EpisodeDigests, EpisodeInfo
from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.robot.robot import Robot
from ioi_lightning.sim.tasks import DEFAULT_TASKS, FRAME_SECONDS, TASKS
from ioi_lightning.storage import cache, revisions


class SimulatedSource:
    """Expert episodes with the ids ``task/number``. Each is a deterministic function of its id and the arguments.

    Args:
        size: The frames' height and width.
        max_faces: The target face count of each of the robot's mesh files.
        include: The patterns of ``data.include``.
        exclude: The patterns of ``data.exclude``.
    """

    name = "the simulator"
    calibrated = True
    cameras: tuple[str, ...] = ("camera",)
    workspace: np.ndarray | None = None
    aspect_ratio = 1.0
    signal_names: tuple[str, ...] = ()
    provenance = Provenance()

    def __init__(
        self,
        settings: SimSettings,
        size: tuple[int, int],
        max_faces: int,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
    ) -> None:
        self._settings = settings
        self._size = size
        tasks = settings.tasks or DEFAULT_TASKS
        for task in tasks:
            if task not in TASKS:
                raise make_unknown_name_error("task", task, TASKS, "data.sim.tasks")
        episodes = []
        self._seeds: dict[str, int] = {}
        for number, task in zip(settings.episode_numbers, cycle(tasks)):
            episode_id = f"{task}/{number}"
            instruction = TASKS[task].__doc__ or ""
            episodes.append(EpisodeInfo(episode_id, task, instruction, None, settings.frames, fps=1 / FRAME_SECONDS))
            self._seeds[episode_id] = number
        self.selection = EpisodeSelection(self.name, list(self._seeds), include, exclude)
        self.episodes = [episode for episode in episodes if episode.id not in self.selection.omitted]
        robot = Robot.from_urdf(find_urdf("panda"), max_faces=max_faces)
        self.embodiment = Embodiment(robot, robot.joint_names, {})
        self.notes = self.selection.format_notes()
        self.faults: dict[str, Fault] = {}
        self.episodes_without_pose: list[str] = []
        self.calibration_errors: list[str] = []

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that determines an episode, except its id."""
        settings = self._settings.model_dump(
            mode="json", exclude={"episodes", "first_episode", "tasks"}, exclude_defaults=True
        )
        appearance = revisions.APPEARANCE if self._settings.textured else ()
        versions = (revisions.SIMULATOR, revisions.RENDERING, version("mujoco"), *appearance)
        return cache.compute_digest(versions, settings, self._size, self.embodiment.robot.fingerprint)

    @cached_property
    def digests(self) -> list[EpisodeDigests]:
        """The id alone determines the scene, so it identifies an episode under any other settings."""
        return [
            EpisodeDigests(
                signals=episode.id,
                frames=episode.id,
                content=cache.compute_digest(self.fingerprint, episode.id),
                seed=self._seeds[episode.id],
            )
            for episode in self.episodes
        ]

    @cached_property
    def fingerprints(self) -> list[EpisodeFingerprint]:
        """One for each episode, with the id in place of the digests."""
        return [EpisodeFingerprint(name=episode.id, signals=episode.id, frames=episode.id) for episode in self.episodes]

    def read_trajectory(self, index: int) -> np.ndarray:
        """Return ``read_joints(index)``, because simulated episodes are not subsampled."""
        return self.read_joints(index)

    def read_joints(self, index: int) -> np.ndarray:
        """Simulate episode ``index``, and return its joint targets (T, 8)."""
        return self.read_episode(index).joints

    def validate_episode(self, index: int) -> None:
        """Do nothing, because a simulated episode is always valid."""

    def read_episode(self, index: int) -> EpisodeData:
        """Simulate and render episode ``index``."""
        from ioi_lightning.sim.expert import run_expert
        from ioi_lightning.sim.scene_renderer import SceneRenderer

        settings = self._settings
        robot = self.embodiment.robot
        info = self.episodes[index]
        rng = np.random.default_rng([2, self._seeds[info.id]])
        fumble = rng.uniform() < settings.fumble_rate
        episode = run_expert(robot, info.task, settings.frames, fumble, rng, settings)
        renderer = SceneRenderer(robot, episode.objects, settings, self._size, rng)
        frames, labels = renderer.render(episode.world_from_part)
        calibration = renderer.get_calibration(settings.frames)
        object_positions = episode.world_from_part[:, -len(episode.objects) :, :3, 3]
        return EpisodeData(frames, episode.commands, calibration, labels, object_positions)
