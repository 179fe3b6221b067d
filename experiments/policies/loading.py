"""Resolves the names in ``--policies`` and ``--judge`` to bundled or user-defined objects."""

from pathlib import Path
from typing import Any

from experiments.policies.color_policy import DEMONSTRATION_FRACTIONS, ColorFeaturePolicy
from experiments.policies.demonstrations import DemonstrationStore
from experiments.policies.keypoint_policy import KEYPOINT_POLICY_NAME, KeypointPolicy
from experiments.policies.success_classifier import SuccessClassifier
from ioi_lightning.env.gym import Judge
from ioi_lightning.env.policy import Policy
from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.plugins.loader import load_plugin


def load_policy(name: str, store: DemonstrationStore) -> Policy:
    """Return the bundled policy ``name``, or the object ``policy`` of the Python file ``name``."""
    if name in DEMONSTRATION_FRACTIONS:
        return ColorFeaturePolicy(store, name)
    if name == KEYPOINT_POLICY_NAME:
        return KeypointPolicy(store)
    if not name.endswith(".py"):
        raise make_unknown_name_error("policy", name, [*DEMONSTRATION_FRACTIONS, KEYPOINT_POLICY_NAME, "FILE.py"])
    policy = _load_attribute(name, "policy")
    if not isinstance(policy, Policy):
        raise InputError(f"{name}: 'policy' must be an instance of ioi_lightning.env.policy.Policy.")
    return policy


def load_judge(path: str | None, store: DemonstrationStore) -> Judge:
    """Return the function ``judge`` of the Python file ``path``, or the bundled classifier if ``path`` is None."""
    return _load_attribute(path, "judge") if path else SuccessClassifier(store)


def _load_attribute(path: str, name: str) -> Any:
    module = load_plugin(Path(path))
    if not hasattr(module, name):
        raise InputError(f"{path} must define '{name}' at module level.")
    return getattr(module, name)
