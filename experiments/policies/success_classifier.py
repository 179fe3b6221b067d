"""The bundled judge: an MLP that classifies success from the object positions in a video's first and last frames.

It trains only on the simulator's videos and outcomes. Its inputs include neither the robot nor the actions.
"""

from functools import cache

import numpy as np
import torch.nn.functional as F

from experiments.policies.color_detector import OBJECT_COUNT, ColorDetector
from experiments.policies.demonstrations import Demonstrations, DemonstrationStore
from experiments.policies.mlp import MLP, train_mlp

_INPUT_NOISE_STD = np.array([0.003] * 8 + [0.01])
_STEPS_PER_EPISODE = 10
_MAX_TRAINING_STEPS = 1000


class SuccessClassifier:
    """A ``Judge`` with one network per task, trained on first use."""

    def __init__(self, store: DemonstrationStore) -> None:
        self._load_network = cache(
            lambda task: MLP.from_state_dict(store.load_or_train("the judge", task, _train_network))
        )

    def __call__(self, videos: np.ndarray, task: str) -> np.ndarray:
        """Return (B,) success labels for ``videos`` (B, T, H, W, 3). An undetected manipulated object is a failure."""
        detector = ColorDetector(videos[:, 0])
        final_detections = detector.detect_objects(videos[:, -1])
        logits = self._load_network(task).predict(_build_inputs(detector.initial_detections, final_detections))
        is_detected = final_detections[:, 0, 2] > 0
        return (logits[:, 0] > 0) & is_detected


def _build_inputs(initial_detections: np.ndarray, final_detections: np.ndarray) -> np.ndarray:
    """Return (B, 9) features of the manipulated object.

    They are its initial position, its final offset from each detected object's initial position, and its size change.
    """
    final_position = final_detections[:, 0, :2]
    features = [initial_detections[:, 0, :2]]
    for index in range(OBJECT_COUNT):
        is_detected = initial_detections[:, index, 2:] > 0
        features.append((final_position - initial_detections[:, index, :2]) * is_detected)
    features.append(final_detections[:, :1, 2] - initial_detections[:, :1, 2])
    return np.concatenate(features, 1)


def _train_network(demonstrations: Demonstrations) -> MLP:
    inputs = _build_inputs(demonstrations.detections[:, 0], demonstrations.detections[:, -1])
    targets = demonstrations.success[:, None]
    step_count = min(_MAX_TRAINING_STEPS, _STEPS_PER_EPISODE * len(inputs))
    return train_mlp(inputs, targets, _INPUT_NOISE_STD, F.binary_cross_entropy_with_logits, step_count)
