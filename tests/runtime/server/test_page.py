"""The page, in Chromium."""

import base64
import json
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import tallyrt
from tallyrt.outputs.formats import result_to_json
from tallyrt.samples import render_crowd_scene
from tests.support.server import (
    COINS_CROP,
    COINS_CROP_BOXES,
    encode_image,
    post_form,
    record_encoder_runs,
    start_server,
)

expect.set_options(timeout=60_000)
COUNT_MASK_PIXELS_SCRIPT = (
    "canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height)"
    ".data.filter((value, index) => index % 4 == 3 && value).length"
)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def open_page(browser, client):
    """Yield the server's page. On exit, assert that no script failed and that no request went to another host."""
    with browser.new_context(viewport={"width": 900, "height": 600}) as context:
        page, failures, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: failures.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(str(client.base_url))
        yield page
    assert not failures and all(url.startswith((str(client.base_url), "data:", "blob:")) for url in urls)


def choose_file(page, name, content):
    page.set_input_files("#file", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def drag_box(page, box, image_width):
    expect(page.locator("#stage")).to_be_visible()
    bounds = page.locator("#stage").bounding_box()
    for (x, y), button_action in ((box[2:], page.mouse.down), (box[:2], page.mouse.up)):
        page.mouse.move(
            bounds["x"] + x * bounds["width"] / image_width, bounds["y"] + y * bounds["width"] / image_width
        )
        button_action()


def download_file(page, button):
    with page.expect_download() as download:
        page.click(button)
    return download.value.path()


def test_page_counts_a_rotated_tiff_from_a_dragged_box(browser, counter):
    upright = COINS_CROP.crop((0, 0, 128, 120))
    expected = counter.count(upright, COINS_CROP_BOXES, masks=True)
    with (
        start_server(counter, cache_mb=1.5) as client,
        open_page(browser, client) as page,
        record_encoder_runs(counter) as runs,
    ):
        choose_file(page, "<b>.png", encode_image(upright, "TIFF", 6))
        drag_box(page, COINS_CROP_BOXES[0], 128)
        expect(page.locator("#found rect")).to_have_count(expected.count)
        expect(page.locator("#count")).to_have_text(str(expected.count))
        expect(page.locator("#name")).to_have_text("<b>.png")
        assert page.locator("#picture").evaluate("img => [img.naturalWidth, img.naturalHeight]") == [128, 120]
        union = sum(mask.full(expected.size) for mask in expected.masks) > 0
        assert page.locator("#masks-layer").evaluate(COUNT_MASK_PIXELS_SCRIPT) == union.sum() > 0
        assert json.loads(download_file(page, "#save-result").read_text()) == result_to_json("<b>.png", expected)
        assert tallyrt.Prompt.load(download_file(page, "#save-prompt")).exemplar_sizes.tolist() == [[39, 39]]

        page.locator("#threshold").fill("1")
        expect(page.locator("#count")).to_have_text("0")
        assert len(runs) == 1

        post_form(client, "/images", image=encode_image(Image.new("L", (700, 700))))  # evicts the page's image
        page.click("#auto")
        expect(page.locator("#count")).to_have_text(str(expected.count))
        assert len(runs) == 2

        choose_file(page, "notes.txt", b"no picture")
        expect(page.locator("#error")).to_contain_text("not an image")
        expect(page.locator("#count")).to_have_text("–")  # noqa: RUF001


def test_page_asks_for_the_token_and_shows_a_heat_map_for_a_dropped_file(browser, crowd_counter):
    token, content = (
        "a-token-for-this-test",
        encode_image(Image.fromarray(render_crowd_scene((160, 128), 20)), "JPEG", 8),
    )
    with start_server(crowd_counter, token) as client, open_page(browser, client) as page:
        for attempt, label in (("mistyped", "needs its token"), (token, "wrong")):
            expect(page.locator("#token-name")).to_contain_text(label)
            page.fill("#token", attempt)
            page.press("#token", "Enter")
        expect(page.locator("#model")).to_contain_text("gaunet")
        page.evaluate(
            """text => {
                const dataTransfer = new DataTransfer();
                const bytes = Uint8Array.from(atob(text), char => char.charCodeAt(0));
                dataTransfer.items.add(new File([bytes], "crowd.jpg"));
                document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
            }""",
            base64.b64encode(content).decode(),
        )
        assert json.loads(download_file(page, "#save-result").read_text()) == result_to_json(
            "crowd.jpg", crowd_counter.count(content)
        )
        heat_map = page.get_attribute("#picture", "src")
        page.uncheck("#details")
        expect(page.locator("#picture")).not_to_have_attribute("src", heat_map)
