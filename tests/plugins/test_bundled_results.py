"""Each bundled scheme and control gives the results that were recorded under its identity.

If a change of results is intended, give the plug-in a new identity (see ``ioi_lightning.plugins.identity``), and add
the value from the failure message to ``bundled_results.json``. Never edit an existing entry. Metrics are compared with
reference implementations in ``tests/evaluation``.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from ioi_lightning.controls.lookup import find_control
from ioi_lightning.models.scheme_harness import SchemeHarness, build_control_set, get_example_episode
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.plugins.registry import CONTROLS, SCHEMES

EXPECTED = json.loads(Path(__file__).with_name("bundled_results.json").read_text())


def project_randomly(values):
    """Return two fixed random projections of ``values``, scaled to their root mean square."""
    flat = np.asarray(values, float).ravel()
    return (np.random.default_rng(0).normal(size=(2, len(flat))) @ flat / np.sqrt(len(flat))).tolist()


def compute_scheme_result(name):
    """Return the output under seeded weights. It depends on the order of the parameters, as optimizer states do."""
    harness = SchemeHarness(Scheme(name))
    with torch.no_grad():
        return project_randomly(harness(harness.controls))


def compute_control_result(name):
    _, episode = get_example_episode()
    controls = build_control_set([find_control(name)]).parts.values()
    return project_randomly(
        [control.compute_track(episode.joints, episode.camera, episode.frames[:1]) for control in controls]
    )


@pytest.mark.parametrize("name", SCHEMES.list_names())
def test_scheme_matches_its_recorded_result(name):
    key = f"scheme/{name} {compute_identity(SCHEMES.find_file(name))}"
    actual = compute_scheme_result(name)
    assert actual == pytest.approx(EXPECTED.get(key), abs=1e-4), {key: actual}


@pytest.mark.parametrize("name", CONTROLS.list_names())
def test_control_matches_its_recorded_result(name):
    key = f"control/{name} {compute_identity(CONTROLS.find_file(name))}"
    actual = compute_control_result(name)
    assert actual == pytest.approx(EXPECTED.get(key), rel=0.01, abs=1e-3), {key: actual}
