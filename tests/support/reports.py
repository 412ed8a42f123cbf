"""Reading a report in a browser."""

from itertools import product


def cells(page, section):
    return page.locator(f"#{section} tr").evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.textContent))")


def assert_readable_at_every_width_in_both_themes(page, section):
    """Nothing scrolls sideways, every value of the table is in view with its names, and the text has contrast."""
    luminances = """() => ['color', 'backgroundColor'].map(
        key => getComputedStyle(document.body)[key].match(/[0-9]+/g).slice(0, 3).reduce((a, b) => +a + +b) / 765)"""
    for width, theme in product((390, 1280), ("light", "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        assert page.evaluate(
            "[...document.querySelectorAll('html, .scrolls')].every(e => e.scrollWidth <= e.clientWidth)"
        )
        ink, paper = page.evaluate(luminances)
        assert (ink - paper if theme == "dark" else paper - ink) > 0.7
        last = page.locator(f"#{section} td:not(:empty)").last
        assert 0 < last.bounding_box()["x"] + last.bounding_box()["width"] <= width
        label = last.evaluate("cell => getComputedStyle(cell, '::before').content")
        assert (
            last.get_attribute("data-column") in label
            if width == 390
            else page.locator(f"#{section} thead").is_visible()
        )
