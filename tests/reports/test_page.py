"""report.html in a real browser. Every test also fails on a console error or a request."""

import pytest
from playwright.sync_api import expect

from conformance.reports import write_reports
from conformance.results import HeatMap
from tests.reports.chromium import launch_chromium
from tests.reports.samples import (
    AWKWARD,
    ENVIRONMENT,
    REPRODUCER,
    awkward_run,
    finding,
    mixed_run,
    result,
    run_of,
)

PHONE = {"viewport": {"width": 360, "height": 740}}
EVERY_OPERATOR = ["unsafe", "softmax", "sign", "scan", "mm", "add"]


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    address, problems = (tmp_path / "report.html").as_uri(), []

    def show(run, **options):
        write_reports(run, tmp_path)
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], **options)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.goto(address)
        return page

    yield show
    for context in browser.contexts:
        context.close()
    assert problems == []


def operators(page):
    return page.locator("#matrix tbody th button:visible").all_inner_texts()


def open_result(page, selector):
    page.locator(f"#matrix {selector}").first.click()
    section = page.locator("dialog section:visible")
    section.wait_for()
    return section


def clipboard(page):
    expect(page.get_by_text("Copied").last).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def test_it_opens_on_the_verdict_and_the_failures_in_words(show):
    page = show(mixed_run())
    expect(page.locator("h1")).to_have_text("2 of 9 results failed")
    assert operators(page) == EVERY_OPERATOR
    softmax = page.locator("#matrix tbody").nth(1)
    expect(softmax.locator("td button")).to_have_text(
        ["✓ pass", "✗ fail", "– skipped", f"layout {finding().message}"]
    )
    expect(page.locator("body > header")).to_contain_text("Example CPU")
    page.get_by_label("Copy: Repeat this run").click()
    assert clipboard(page) == ENVIRONMENT["command"]


def test_search_and_filters_combine(show):
    page = show(mixed_run())
    page.fill("#search", "TRANSPOSED soft")
    assert operators(page) == ["softmax"]
    expect(page.locator("#shown")).to_have_text("1 of 6 shown")
    page.fill("#search", "")
    page.click("#verdicts .fail")
    page.click("#verdicts .unsupported")
    assert operators(page) == ["softmax", "mm"]
    page.select_option("#dtype", "float64")
    assert operators(page) == ["mm"]
    page.select_option("#family", "elementwise")
    assert operators(page) == []
    page.click("#reset")
    assert operators(page) == EVERY_OPERATOR
    page.select_option("#device", "cuda")
    assert set(page.locator("#matrix td > [class]:visible").all_inner_texts()) == {"– skipped"}


def test_a_failure_shows_its_case_heat_map_and_a_reproducer_to_copy(show):
    page = show(mixed_run())
    section = open_result(page, ".fail")
    expect(section).to_contain_text("logits (2, 3) strides (1, 2)")
    expect(section).to_contain_text("got 1.541 framework 0.2689")
    heat_map = section.get_by_role("img", name="Heat map: 4 of 6 values wrong")
    expect(heat_map.locator("text")).to_have_text(["0.1", "6e6", "3.0", "250", "0.0", "inf"])
    section.get_by_label("Copy: Reproducer").click()
    assert clipboard(page) == REPRODUCER

    page.reload()  # the address names the open result
    expect(section).to_contain_text("logits (2, 3)")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()


def test_the_heat_map_marks_the_place_that_is_wrong(show):
    cells = [[50.0 if (y, x) == (3, 31) else 0.2 for x in range(32)] for y in range(32)]
    failed = result(verdict="fail", findings=[finding(heat_map=HeatMap([64, 129], cells))])
    section = open_result(show(run_of(failed)), ".fault button")
    expect(section).to_contain_text("1 of 1,024 blocks wrong")
    box = "path => ['x', 'y', 'width', 'height'].map(key => path.getBBox()[key])"
    assert section.locator("path.level2").evaluate(box) == [31, 3, 1, 1]


def test_a_pass_shows_its_evidence_waivers_and_timings(show):
    page = show(mixed_run())
    section = open_result(page, "button:has(sup)")
    for text in [
        "20 of 22 tried",
        "25% of the allowance",
        "contiguous ×15 permuted ×7",
        "2 cases: RuntimeError: needs contiguous input",
        "These checks cannot fail this result: state",
    ]:
        expect(section).to_contain_text(text)
    expect(section.locator(".oracles td")).to_have_text(
        ["analytic", "20", "0", "framework", "17", "3"]
    )
    page.get_by_label("cuda all: skipped").click()
    expect(section).to_contain_text("Not checked")
    expect(section).not_to_contain_text("pass")
    page.get_by_role("button", name="Close").click()

    open_result(page, "th button:text-is('add')")
    expect(page.locator(".formula")).to_have_text("y = a + b")
    section.get_by_role("button", name="See cpu float32").click()
    forward = section.locator(".plot").first
    small, large = (point.bounding_box() for point in forward.locator("circle").all())
    faster_torch = forward.locator("rect").last.bounding_box()
    assert small["x"] < large["x"]
    assert large["y"] < faster_torch["y"] < small["y"]


def test_markup_stays_text(show):
    page = show(awkward_run())
    assert operators(page) == [AWKWARD, "add"]
    page.select_option("#device", AWKWARD)
    page.fill("#search", "<script>")
    assert operators(page) == [AWKWARD]
    section = open_result(page, ".fail")
    expect(section.locator(".message").first).to_have_text(AWKWARD)
    expect(page.locator("script")).to_have_count(1)
    section.get_by_label("Copy: Reproducer").first.click()
    assert clipboard(page) == AWKWARD


def test_a_phone_needs_no_sideways_scrolling(show):
    run = mixed_run()
    dtypes = ["float16", "bfloat16", "complex128", "complex64"]
    run.results += [result("a_very_long_name" * 4, dtype=dtype) for dtype in dtypes]
    page = show(run, **PHONE)
    open_result(page, ".fail")
    for selector in ("html", "#frame", "dialog"):
        assert page.locator(selector).evaluate("box => box.scrollWidth <= box.clientWidth")


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_both_colour_schemes_are_legible(show, scheme, is_dark):
    page = show(mixed_run(), color_scheme=scheme)

    def luminance(element, part):
        colour = element.evaluate(f"element => getComputedStyle(element).{part}")
        channels = [((int(c) / 255 + 0.055) / 1.055) ** 2.4 for c in colour[4:-1].split(",")]
        return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2]

    assert (luminance(page.locator("body"), "backgroundColor") < 0.1) is is_dark
    for verdict in ("pass", "fail", "known", "inconclusive", "unsupported"):
        cell = page.locator(f"#matrix .{verdict}").first
        low, high = sorted(luminance(cell, part) for part in ("color", "backgroundColor"))
        assert (high + 0.05) / (low + 0.05) >= 4.5


def test_an_empty_interrupted_run_says_so(show):
    page = show(run_of(complete=False))
    expect(page.locator("h1")).to_have_text("Incomplete run: nothing was checked")
    expect(page.locator(".alert")).to_contain_text("Only what finished is shown")


def test_verdicts_and_messages_need_no_javascript(show):
    page = show(mixed_run(), java_script_enabled=False)
    assert operators(page) == EVERY_OPERATOR
    expect(page.get_by_text(finding().message)).to_be_visible()


def test_an_audit_shows_its_modules_opened_where_a_call_was_wrong(show):
    wrong = result("Gate", "fail", findings=[finding()], faulty_locations=1)
    wrong.locations = ["layers.10.<b>mlp gate.py:7", "layers.2.mlp gate.py:7"]
    right = result("Norm", "pass", locations=["layers.3.norm norm.py:9"])
    page = show(run_of(wrong, right))
    expect(page.locator("#modules summary code:visible")).to_have_text(
        ["layers", "2", "3", "10", "<b>mlp"]
    )
    expect(page.locator("#modules summary:visible > span")).to_contain_text(
        ["fail", "fail", "pass", "fail", "fail"]
    )
    expect(page.locator("#modules summary > b")).to_have_count(3)
    page.locator("#modules button:visible").click()
    expect(page.locator("#detail-title")).to_have_text("Gate")
    expect(page.locator("#detail")).to_contain_text("<b>mlp gate.py:7 wrong here in the step")
