"""report.html in a real browser."""

import io
import shutil
from contextlib import contextmanager
from itertools import product

import matplotlib
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from ablations.output_directory import OutputDirectory
from ablations.records import BUDGET_AXIS, FOLD_AXIS
from ablations.report import write_report
from tests.ablations.report.synthetic_results import FRAME_COUNT, SyntheticRun, write_study

BROWSER_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP_NAME = "</script><img src=x onerror='window.ran=1'>\"'{{ 1 }}"
OVERFLOW_SCRIPT = "boxes => boxes.map(box => box.scrollWidth - box.clientWidth)"

pytestmark = pytest.mark.skipif(not BROWSER_PATH, reason="no Chromium is installed")


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    other_metrics = ("ssim", "fvd_dinov2", "action_gain", "psnr_robot", "psnr_objects", "object_iou", "</script>")
    runs = []
    for arm, psnr, pixel_error in [("worst", 20, 64), ("winner", 24, 0), (MARKUP_NAME, 22, 32)]:
        metrics = {"psnr": psnr, "lpips": psnr} | dict.fromkeys(other_metrics, 1000 + psnr)
        runs += [SyntheticRun(arm, metrics, seed, pixel_error=pixel_error) for seed in (0, 1)]
    runs.append(SyntheticRun("codec", {"psnr": 30}, is_reference=True))
    write_study(directory, runs, lower_is_better=["lpips"], title=MARKUP_NAME, notes=[MARKUP_NAME])
    write_report(OutputDirectory(directory))
    return (directory / "report.html").as_uri()


@pytest.fixture(scope="module")
def large_report_url(tmp_path_factory):
    """7 arms x 2 learning rates, at 2 budgets, on 2 folds of 2 recordings. The order reverses with the budget."""
    directory = tmp_path_factory.mktemp("large")
    fields = {"config": {"data": {"split": {"folds": 2}}}, "validation": {"steps": [1, 2], "metrics": {"loss": [2, 1]}}}
    runs = []
    for index, lr, budget, fold in product(range(7), (1, 2), (100, 200), (0, 1)):
        psnr = 20 + fold + lr / 4 + (index if budget == 200 else -index)
        axes = {"model.lr": lr, FOLD_AXIS: fold, BUDGET_AXIS: budget}
        result = {"train_flops": budget * 1e10}
        runs.append(SyntheticRun(f"arm{index}", {"psnr": psnr}, 0, axes, str(fold), result=result, **fields))
    write_study(directory, runs)
    write_report(OutputDirectory(directory))
    return (directory / "report.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH)


@contextmanager
def open_report(browser, report_url):
    """Open the report. On exit, check that it made no request, logged no error and executed no name as code."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    request_urls = []
    errors = []
    page.on("request", lambda request: request_urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.clock.install(time=0)
    page.clock.pause_at(1)
    page.goto(report_url)
    yield page
    assert [url for url in request_urls if not url.startswith((report_url, "data:"))] == []
    assert errors == []
    assert page.evaluate("window.ran") is None
    page.close()


@pytest.fixture
def page(browser, report_url):
    with open_report(browser, report_url) as page:
        yield page


@pytest.fixture
def large_page(browser, large_report_url):
    with open_report(browser, large_report_url) as page:
        yield page


def get_center_color(locator):
    image = np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"))
    height, width, _ = image.shape
    return image[height // 2, width // 2].tolist()


@pytest.mark.slow
def test_page_starts_with_the_summary_and_the_ranking_plot(page):
    expect(page.locator(".finding")).to_contain_text("“winner” is best on PSNR")
    chart = page.locator(".chart")
    expect(chart).to_be_in_viewport(ratio=1)
    expect(chart.locator(".file")).to_contain_text("-ranking.pdf")
    expect(page.get_by_alt_text("PSNR of each arm")).to_have_count(1)
    assert chart.locator("img").evaluate("image => image.naturalWidth") > 0
    page.locator("table.ranked").get_by_role("button", name="LPIPS").click()
    expect(page.locator("[popover]:visible")).to_have_text("lpips What lpips measures. Lower is better.")


@pytest.mark.slow
def test_all_videos_pause_and_step_together_with_errors_and_controls(page):
    frame_label = page.locator(".frame-label")
    page.clock.run_for(250)
    expect(frame_label).to_have_text("1 of 2 ahead")
    page.get_by_role("button", name="Pause").click()
    page.clock.run_for(250)
    expect(frame_label).to_have_text("1 of 2 ahead")
    page.get_by_label("Clip", exact=True).select_option(index=2)
    expect(page.locator("option:checked")).to_contain_text("right, episode e from frame 5")
    page.get_by_role("button", name="Next frame").click()
    expect(frame_label).to_have_text("2 of 2 ahead")

    gray_level = 10 * (2 * FRAME_COUNT + 2)
    ground_truth, winner, _, worst, _ = page.locator(".tile").all()
    for tile, expected in [(ground_truth, gray_level), (winner, gray_level), (worst, gray_level + 64)]:
        assert get_center_color(tile.locator("> .sprite")) == [expected] * 3
    expect(winner.locator("p")).to_have_text("winner 23.93")
    expect(worst.locator(".error")).to_be_hidden()
    page.get_by_label("Error", exact=True).check()
    page.get_by_label("Control", exact=True).check()
    for tile, colormap_position in [(winner, 0.0), (worst, 0.5)]:
        expected = matplotlib.colormaps["inferno"](colormap_position, bytes=True)[:3]
        assert get_center_color(tile.locator(".error .sprite")) == list(expected)
    assert get_center_color(worst.locator(".control .sprite")) == [255 - gray_level] * 3
    page.keyboard.press("ArrowLeft")
    assert get_center_color(ground_truth.locator(".sprite")) == [gray_level - 10] * 3


@pytest.mark.slow
def test_tables_fit_a_laptop_and_keep_row_headers_visible_on_a_phone(page):
    assert set(page.locator("html, .wide").evaluate_all(OVERFLOW_SCRIPT)) == {0}
    page.set_viewport_size({"width": 390, "height": 800})
    page_overflow, table_overflow, *_ = page.locator("html, .wide").evaluate_all(OVERFLOW_SCRIPT)
    assert page_overflow == 0
    assert table_overflow > 0
    table = page.locator(".wide").first
    table.evaluate("box => { box.scrollIntoView(); box.scrollLeft = box.scrollWidth; }")
    expect(table.get_by_role("rowheader", name="winner")).to_be_in_viewport(ratio=1)
    expect(table.locator("td").first).not_to_be_in_viewport()


@pytest.mark.slow
def test_large_report_pools_folds_and_shows_budgets_recordings_and_curves(large_page):
    page = large_page
    expect(page.locator("section")).to_have_count(1)
    expect(page.locator(".finding")).to_contain_text("“arm6 lr=2” is best on PSNR with one seed, at 27.00")
    expect(page.locator(".caveats")).to_contain_text("From 100 steps to 200 steps, “arm6 lr=2” overtakes")
    expect(page.locator(".caveats")).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("pools 2 folds")).to_have_count(1)
    by_budget = page.get_by_role("region", name="PSNR by budget")
    expect(by_budget.locator("tbody tr")).to_have_count(14)
    expect(by_budget.locator("tbody tr").first.locator("td span")).to_have_text(["15.00", "27.00"])
    expect(page.get_by_role("region", name="Scores by recording").locator(".group")).to_have_text(["left", "right"])
    for caption in ("against training compute", "against model.lr", "Validation scores"):
        assert page.get_by_alt_text(caption).evaluate("image => image.naturalWidth") > 0
    assert set(page.locator("html, .wide").evaluate_all(OVERFLOW_SCRIPT)) == {0}


@pytest.mark.slow
def test_player_selects_arms_keeps_the_truth_in_view_and_steps_from_anywhere(large_page):
    page = large_page
    tiles = page.locator(".tiles .tile:visible")
    expect(tiles).to_have_count(12)
    page.get_by_role("button", name="All", exact=True).click()
    expect(tiles).to_have_count(14)
    page.get_by_label("Error", exact=True).check()
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 600})
        tiles.last.evaluate("tile => tile.scrollIntoView({block: 'end'})")
        expect(tiles.first).not_to_be_in_viewport()
        expect(page.locator(".truth")).to_be_in_viewport(ratio=0.99)
        toolbar = page.locator(".toolbar").bounding_box()
        assert page.locator(".truth").bounding_box()["y"] >= toolbar["y"] + toolbar["height"] - 1
    page.get_by_role("button", name="None", exact=True).click()
    page.get_by_role("checkbox", name="arm0 lr=1").check()
    expect(tiles.locator("b")).to_have_text(["arm0 lr=1"])

    frame_label = page.locator(".frame-label")
    page.locator("h1").click()
    page.keyboard.press("ArrowRight")
    expect(frame_label).to_have_text("1 of 2 ahead")
    for control, expected in [("Clip", "2 of 2 ahead"), ("Frame", "context")]:
        page.get_by_label(control, exact=True).press("ArrowRight")
        expect(frame_label).to_have_text(expected)
    expect(page.locator("option:checked")).to_contain_text("Clip 1")
