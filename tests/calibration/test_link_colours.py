import numpy as np
import pytest

from ioi_lightning.calibration.link_colours import estimate_link_colours
from ioi_lightning.calibration.rendered_frames import RenderedFrame

LINK_NAMES = ["base", "arm[0]", "hand"]
GREEN = (0, 255, 0)


def make_frame(recorded_colours, rendered_colours):
    """The base is hidden, and each other link fills half of the image, within a green border."""
    links = np.full((60, 120), -1)
    links[2:-2, 2:60] = 1
    links[2:-2, 60:-2] = 2
    recorded = np.array([(0, 0, 0), *recorded_colours, GREEN], np.uint8)[links]
    rendered = np.array([(0, 0, 0), *rendered_colours, GREEN], np.uint8)[links]
    recorded[2] = GREEN  # the contour is misaligned by one pixel
    return RenderedFrame(recorded, rendered, links)


def test_wrong_urdf_colours_are_replaced_by_the_observed_ones():
    frame = make_frame([(20, 20, 20), (102, 153, 204)], [(200, 160, 0)] * 2)
    colours = estimate_link_colours([frame], LINK_NAMES)
    assert list(colours) == ["*", "arm[[]0]", "hand"]
    assert colours["arm[[]0]"] == (0.1, 0.1, 0.1)
    assert colours["hand"] == (0.5, 0.75, 1.0)
    assert colours["*"] == pytest.approx((0.3, 0.42, 0.55), abs=0.02)


def test_urdf_colours_that_differ_only_in_exposure_are_kept():
    frame = make_frame([(100, 80, 0), (50, 50, 50)], [(200, 160, 0), (100, 100, 100)])
    noise = np.random.default_rng(0).integers(0, 12, frame.recorded.shape)
    assert estimate_link_colours([frame._replace(recorded=frame.recorded + noise)], LINK_NAMES) == {}


def test_black_robot_is_not_explained_as_an_underexposed_yellow_one():
    frame = make_frame([(20, 18, 10)] * 2, [(200, 160, 20)] * 2)
    highlights = 200 * (np.random.default_rng(0).random((*frame.links.shape, 1)) < 0.05)
    colours = estimate_link_colours([frame._replace(recorded=frame.recorded + highlights)], LINK_NAMES)
    assert colours["*"] == pytest.approx((0.15, 0.14, 0.1), abs=0.02)
