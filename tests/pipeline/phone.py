"""What every page must do at a phone's width."""

import base64
import io

from PIL import Image

WIDTH = 360
_TEXT_POINTS = 8  # the least in any plot

_TABLES = """() => [...document.querySelectorAll("table")].filter(table => table.checkVisibility()).map(table => {
    const box = table.closest(".scroll") ?? document.documentElement;
    const cue = getComputedStyle(box, "::before");
    const hasCue = cue.content.includes("Scroll") && cue.visibility === "visible" && parseFloat(cue.height) > 10;
    return {id: table.id, isCut: box.scrollWidth > box.clientWidth, hasCue};
})"""
_PICTURES = """() => [...document.images].filter(image => image.currentSrc.startsWith("data:image/png"))
    .map(image => ({alt: image.alt, source: image.currentSrc, width: image.clientWidth}))"""


def check_on_a_phone(page):
    """Narrow the page, and check its tables and plots. Return how many tables are cut, and how many plots it has."""
    page.set_viewport_size({"width": WIDTH, "height": 740})
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    page.wait_for_function("[...document.images].every(image => image.complete)")
    assert page.evaluate("document.documentElement.scrollWidth") == WIDTH

    tables = page.evaluate(_TABLES)
    assert [table for table in tables if table["isCut"] != table["hasCue"]] == []

    plot_count = 0
    for picture in page.evaluate(_PICTURES):
        image = Image.open(io.BytesIO(base64.b64decode(picture["source"].partition(",")[2])))
        if "dpi" in image.info:  # a plot has it, and a game's frame doesn't
            plot_count += 1
            inches = image.width / image.info["dpi"][0]
            assert _TEXT_POINTS / 72 * picture["width"] / inches > 10, picture["alt"]
    return sum(table["isCut"] for table in tables), plot_count
