"""End-to-end tests of ``ioi play`` in a browser."""

import re
import shutil
import signal
import socket
import urllib.error
import urllib.request
from typing import NamedTuple

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import start_cli_process

pytestmark = pytest.mark.slow

BROWSER_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

requires_browser = pytest.mark.skipif(not BROWSER_PATH, reason="Chromium is not installed")


class Server(NamedTuple):
    pid: int
    url: str


class PageState(NamedTuple):
    frame_index: int
    position_cm: list[int]
    image_urls: list[str]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    process = start_cli_process("play", "demo", "--port", 0, "--no-browser", cwd=tmp_path_factory.mktemp("play"))
    try:
        url = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
        yield Server(process.pid, url)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    finally:
        process.kill()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH)


def open_page(browser, url, **page_options):
    page = browser.new_page(**page_options)
    page.goto(url)
    expect(page.locator("#status")).to_contain_text(re.compile("Frame 0,.*Paused"))
    return page


def wait_until_paused(page, after_frame=-1):
    """Wait until the page is paused at a frame index greater than ``after_frame``, and return its state."""
    page.wait_for_function(
        "after => Number(/Frame (\\d+).*Paused/.exec(document.getElementById('status').textContent)?.[1]) > after",
        arg=after_frame,
    )
    frame_index, *position_cm = map(int, re.findall(r"-?\d+", page.locator("#status").inner_text()))
    return PageState(frame_index, position_cm, [image.get_attribute("src") for image in page.locator("img").all()])


def test_server_binds_to_loopback_and_validates_host_and_content_type(server):
    assert {connection.laddr.ip for connection in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(server.url).status == 200
    with pytest.raises(urllib.error.HTTPError, match="400"):
        opener.open(urllib.request.Request(server.url, headers={"Host": "example.org"}))
    with pytest.raises(urllib.error.HTTPError, match="415"):  # A cross-origin form can send text/plain, but not JSON.
        opener.open(urllib.request.Request(f"{server.url}/frame", b'{"tab_id": ""}', {"Content-Type": "text/plain"}))


def test_port_in_use_is_reported(run_cli_expect_error):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"Port {port} is in use" in run_cli_expect_error("play", "demo", "--port", port)


@requires_browser
def test_keys_and_buttons_move_the_end_effector(server, browser):
    page = open_page(browser, server.url, has_touch=True)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    initial = wait_until_paused(page)

    page.keyboard.down("f")
    expect(page.locator("#status")).to_contain_text(re.compile(r"Frame ([6-9]|\d\d+),"))
    page.evaluate("dispatchEvent(new Event('blur'))")  # Losing focus must release the key.
    lowered = wait_until_paused(page)
    assert lowered.position_cm[2] < initial.position_cm[2] - 3
    assert lowered.position_cm[:2] == pytest.approx(initial.position_cm[:2], abs=1)
    assert len(lowered.image_urls) == 3
    assert all(old != new for old, new in zip(initial.image_urls, lowered.image_urls))

    page.get_by_role("button", name="close").tap()
    closed = wait_until_paused(page, lowered.frame_index)
    assert closed.position_cm == lowered.position_cm
    assert "100%" not in page.locator("#gripper").inner_text()

    page.get_by_role("button", name="R up").focus()
    page.keyboard.press("Space")
    assert wait_until_paused(page, closed.frame_index).position_cm[2] > lowered.position_cm[2]

    page.get_by_role("button", name="Reset scene").click()
    expect(page.locator("#status")).to_contain_text("Frame 0,")
    assert wait_until_paused(page) == initial
    assert all(url.startswith((server.url, "data:")) for url in requested_urls)


@requires_browser
def test_session_persists_across_reload_navigation_and_disconnection(server, browser):
    page = open_page(browser, f"{server.url}/?scene=2")
    page.get_by_role("button", name="W back").click()
    expected_state = wait_until_paused(page, after_frame=0)
    page.reload()
    assert wait_until_paused(page) == expected_state

    page.get_by_role("button", name="Next scene").click()
    expect(page.locator("#task")).to_have_text("Scene 3. Put the cube on the pad.")
    assert page.url.endswith("?scene=3")
    page.go_back()
    assert wait_until_paused(page, after_frame=0) == expected_state

    page.context.set_offline(True)
    expect(page.locator("#status")).to_contain_text("Disconnected")
    page.context.set_offline(False)
    assert wait_until_paused(page) == expected_state

    page.goto(f"{server.url}/?scene=<b>x")
    expect(page.locator("#notice")).to_contain_text("scene")


@requires_browser
@pytest.mark.parametrize(("width", "height"), [(1366, 650), (390, 664)])
def test_page_fits_the_viewport_without_scrolling(server, browser, width, height):
    page = open_page(browser, server.url, viewport={"width": width, "height": height})
    page_size = page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]")
    assert page_size == [width, height]
