"""Filters, links, history, the pointer and the keyboard in report.html, in a real browser."""

import re
import time
from collections import Counter

import pytest
from playwright.sync_api import expect

from tests.reports.chromium import PHONE, clipboard, open_result, operators
from tests.reports.samples import (
    EVERY_OPERATOR,
    finding,
    large_run,
    mixed_run,
    result,
    run_of,
    timings,
)

DTYPES = ["float64", "float32", "float16", "bfloat16", "complex128", "complex64"]
# Whether the focused element can be seen at its top left corner, and not something over it.
FOCUS_IS_IN_SIGHT = """() => {
    const { left, top } = document.activeElement.getBoundingClientRect();
    return document.activeElement.contains(document.elementFromPoint(left + 4, top + 2));
}"""
STATE = """[
    location.hash,
    ...[...document.querySelectorAll(
        `#search, #dtype, #verdicts [aria-pressed=true], tbody:not([hidden]) th button,
        dialog[open] section:not([hidden]) .status > :first-child`
    )].map((each) => each.matches("input, select") ? each.value : each.textContent),
]"""


def link_in(address):
    return "".join(address.partition("#")[1:])


def expect_open(page, op, status):
    expect(page.locator("#detail-title")).to_have_text(op)
    expect(page.locator("dialog .status:visible")).to_contain_text(status)


def counts(page):
    chips = page.locator("#verdicts [value]:visible")
    return chips.evaluate_all(
        "all => Object.fromEntries(all.map(chip => [chip.value, +chip.lastChild.textContent]))"
    )


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_search_and_filters_combine_and_can_be_cleared_at_any_time(show):
    page = show(mixed_run())
    expect(page.locator("#reset")).to_be_hidden()
    page.fill("#search", "TRANSPOSED soft")
    assert operators(page) == ["softmax"]
    expect(page.locator("#shown")).to_have_text("1 of 6 operators")
    page.get_by_role("button", name="Clear the filters").click()
    page.click("#verdicts .fail")
    page.click("#verdicts .unsupported")
    assert operators(page) == ["unsafe", "softmax", "mm"]
    page.select_option("#dtype", "float64")
    assert operators(page) == ["mm"]
    page.select_option("#family", "elementwise")
    assert operators(page) == []
    expect(page.get_by_text("No operator matches")).to_be_visible()
    page.click("#reset")
    assert (operators(page), link_in(page.url)) == (EVERY_OPERATOR, "")
    expect(page.locator("#reset")).to_be_hidden()


def test_the_counts_are_of_the_results_that_the_filters_let_through(show):
    page = show(mixed_run())
    expect(page.locator("#verdicts > *")).to_contain_text(
        ["Results:", "✗ fail 2", "of which ‼ crash 1", "6 of 6 operators"]
    )
    page.select_option("#device", "cuda")
    assert counts(page) == {"skipped": 9}
    page.fill("#search", "f64")
    assert counts(page) == {"skipped": 3}
    expect(page.locator("#shown")).to_have_text("3 of 6 operators")


def test_a_large_report_on_a_phone_counts_filters_and_closes_rightly(show):
    run = large_run()
    for each in run.results:
        each.error_share, each.locations = 0.998, [f"layers.{each.op[2:]} ops.py:1"]
        each.judged *= each.verdict != "unsupported"
    page = show(run, **PHONE)
    expect(page.locator("h1")).to_contain_text(f"{counts(page)['fail']} of ")
    expect(page.locator(".verdict")).not_to_contain_text("No device but")
    names = page.locator("#matrix th button")
    assert names.evaluate_all("all => Math.min(...all.map(each => each.offsetHeight))") >= 44

    results = run.results
    for menu, value in [("device", "cuda"), ("dtype", "bfloat16"), ("family", "family1")]:
        page.select_option(f"#{menu}", value)
        results = [each for each in results if getattr(each, menu) == value]
        wanted = Counter(each.verdict for each in results)
        wanted["fail"] += wanted["crash"]
        assert counts(page) == wanted
    failed = {each.op for each in results if each.verdict in ("fail", "crash")}
    page.click("#verdicts .fail")
    assert wanted["crash"] and (set(operators(page)), counts(page)) == (failed, wanted)
    expect(page.locator("#shown")).to_have_text(f"{len(failed)} of 120 operators")
    page.fill("#search", "failed")
    assert set(operators(page)) == failed

    address, steps = page.url, page.evaluate("navigation.currentEntry.index")
    for verdict in ("crash", "fail"):
        section = open_result(page, f".{verdict}:visible")
        expect(section).to_contain_text("99.8% of the allowance")
        page.get_by_role("button", name="Close").click()
        expect(page).to_have_url(address)
    assert page.evaluate("navigation.currentEntry.index") == steps
    paths = page.locator("#modules summary code:visible").all_inner_texts()
    assert set(paths) == {"layers", *(f"layers.{op[2:]}" for op in failed)}
    page.goto(page.url.partition("#")[0] + "#device=cuda")
    expect(page.locator("#dtype")).to_have_value("")
    expect(page.locator("#frame")).not_to_have_class("sideways")
    assert open_result(page, ".unsupported:visible").locator(".coverage").count() == 0


def test_closing_never_leaves_the_report_or_undoes_the_next_click(show):
    page = show(mixed_run(), "#op=mm")
    page.get_by_role("button", name="Close").click()
    assert (link_in(page.url), page.evaluate("navigation.currentEntry.index")) == ("", 0)
    open_result(page, ".fail")
    page.evaluate(  # all before the browser has gone back
        "['#close', '#close', '#verdicts .known'].forEach(at => document.querySelector(at).click())"
    )
    expect(page).to_have_url(re.compile("#verdict=known$"))
    assert operators(page) == ["scan"]


def test_search_and_filters_prune_the_tree_of_modules(show):
    gate = result("Gate", "fail", locations=[f"layers.{n}.mlp gate.py:7" for n in range(3)])
    page = show(run_of(gate, result("Scale", locations=["layers.1.norm scale.py:9", "a.py:1"])))
    paths = page.locator("#modules summary code:visible")
    for words, found, shown in [
        ("layers.2", ["Gate"], ["layers", "layers.2", "layers.2.mlp"]),
        ("scale.py", ["Scale"], ["layers", "layers.1", "layers.1.norm"]),
        ("layers.1 fail", ["Gate"], ["layers", "layers.1", "layers.1.mlp"]),
        ("nothing", [], []),
        ("", ["Gate", "Scale"], ["layers", "layers.0", "layers.1", "layers.2"]),
    ]:
        page.fill("#search", words)
        assert (operators(page), paths.all_inner_texts()) == (found, shown), words
    page.click("#verdicts .pass")
    assert paths.all_inner_texts() == ["layers", "layers.1"]


def test_a_skipped_device_counts_only_for_the_dtypes_that_it_skipped(show):
    cells = [("real", "float32"), ("both", "float32"), ("both", "complex64")]
    results = [result(op, dtype=dtype) for op, dtype in cells]
    results += [result(op, "skipped", "cuda", dtype) for op, dtype in [*cells, ("gpu", "float16")]]
    page = show(run_of(*results))
    page.select_option("#dtype", "complex64")
    expect(page.locator("#shown")).to_have_text("1 of 3 operators")
    assert counts(page) == {"pass": 1, "skipped": 1}
    page.select_option("#device", "cuda")
    assert operators(page) == ["both"]
    page.select_option("#dtype", "float16")
    assert operators(page) == ["gpu"]


def test_search_finds_verdicts_dtypes_devices_and_notes_in_one_result(show):
    run = mixed_run()
    run.results += [
        result("half", dtype="float16", notes=["It works in place on `out`."]),
        result("brain", dtype="bfloat16", unreached=["kernel.py:12"]),
        result("round", waived=[finding(declaration="surrogate=True")]),
    ]
    page = show(run)
    for words, found in {
        "inconclusive": ["sign"],
        "float16": ["half"],
        "bf16": ["brain"],
        "fail float32": ["unsafe", "softmax"],
        "failed": ["unsafe", "softmax"],
        "crash": ["unsafe"],
        "surrogate=True": ["round"],
        "cpu not checked": ["brain"],
        "fail float64": [],
        "cuda pass": [],
        "in place on out": ["half"],
        "on `out`.": ["half"],
        "kernel.py:12": ["brain"],
        "waived": ["mm"],
        "needs contiguous": ["mm"],
        "half precision": ["scan"],
    }.items():
        page.fill("#search", words)
        assert operators(page) == found, words


def test_a_name_or_a_failure_opens_a_result_that_the_filters_show(show):
    run = mixed_run()
    run.results.append(result("softmax", "fail", dtype="float16"))
    page = show(run)
    for link, selector, status in [
        ("#device=cuda", "th button:text-is('softmax')", "skipped cuda"),
        ("#verdict=pass", "th button:text-is('softmax')", "pass cpu float64"),
        ("#search=f16", "th button:text-is('softmax')", "fail cpu float16"),
        ("#dtype=float16", ".fault button:visible", "fail cpu float16"),
    ]:
        page.goto(page.url.partition("#")[0] + link)
        expect(page.locator("dialog")).to_be_hidden()
        open_result(page, selector)
        expect_open(page, "softmax", status)
    press(page, "Escape")
    page.select_option("#dtype", "float64")
    expect(page.locator(".fault:visible")).to_have_count(0)


def test_back_and_forward_keep_the_panel_the_filters_and_the_address_in_step(show):
    page = show(mixed_run())

    def state():
        return page.evaluate(STATE)

    def comes_to(wanted):
        deadline = time.monotonic() + 10  # the page follows the address a moment later
        while state() != wanted and time.monotonic() < deadline:
            page.wait_for_timeout(10)
        assert state() == wanted

    states = [state()]
    for step in [
        lambda: page.locator("#search").press_sequentially("soft"),
        lambda: page.click("#verdicts .fail"),
        lambda: page.select_option("#dtype", "float32"),
        lambda: open_result(page, ".fail") and page.get_by_label("cpu float64: pass").click(),
    ]:
        step()
        states.append(state())
    assert states[4][0] == "#search=soft&dtype=float32&verdict=fail&op=softmax&on=cpu&in=float64"
    assert states[4][1:] == ["soft", "float32", "✗ fail 1", "softmax", "✓ pass"]
    press(page, "Escape")
    comes_to(states[3])
    for earlier in reversed(states[:3]):
        page.go_back()
        comes_to(earlier)
    for later in states[1:5]:
        page.go_forward()
        comes_to(later)
    page.reload()
    comes_to(states[4])


def test_a_copied_link_opens_the_same_kernel_after_the_next_run(show):
    name = "a&b #1 100% +勾配"
    twins = [result(name, source=test) for test in ("test_a", "test_b", "test_b")]
    twins[2].notes = ["the one"]
    page = show(run_of(*twins), "#search=one")
    open_result(page, ".pass:visible")
    page.get_by_role("button", name="Copy link").click()
    link = link_in(clipboard(page))
    assert "search" not in link

    page = show(run_of(*mixed_run().results, *twins), link)
    expect_open(page, name, "pass cpu float32")
    expect(page.locator("#detail-origin")).to_have_text("test_b · call 2")
    expect(page.locator("dialog")).to_contain_text("the one")
    press(page, "Escape")
    expect(page.locator("[data-call] .pass")).to_be_focused()
    assert link_in(page.url) == ""


def test_a_link_that_matches_nothing_says_so_and_opens_nothing(show):
    page = show(mixed_run(), "#nonsense")
    notice = page.get_by_role("alert")
    for link, words in {
        "#op=gone&on=cpu": "“gone” on cpu, which is not in this report",
        "#op=add&in=float16": "“add” in float16, which is not",
        "#op=%3Cb%3E%E0": "“<b>",
        "#device=mps": "no device “mps”",
        "#nonsense": "matches nothing",
        "#op=mm&test=test_old": "“mm” from test_old, which is not",
    }.items():
        page.goto(page.url.partition("#")[0] + link)
        expect(notice).to_contain_text(words)
        expect(notice).to_be_in_viewport()
        expect(page.locator("dialog")).to_be_hidden()
        assert operators(page) == EVERY_OPERATOR
    page.get_by_role("button", name="Search for “mm”").click()
    assert operators(page) == ["mm"]
    expect(notice).to_be_hidden()


def test_only_a_whole_click_outside_the_panel_closes_it(show):
    page = show(mixed_run())
    page.locator("#matrix th button").nth(1).dblclick(delay=50)
    box = page.locator(".message:visible").bounding_box()
    inside, outside = (box["x"] + 200, box["y"] + 8), (20, box["y"] + 8)
    for start, end in [(outside, inside), (inside, outside)]:
        page.mouse.move(*start)
        page.mouse.down()
        page.mouse.move(*end, steps=2)
        page.mouse.up()
        assert page.is_visible("dialog")
    assert "The gradient" in page.evaluate("getSelection().toString()")
    page.mouse.click(*outside)
    expect(page.locator("dialog")).to_be_hidden()
    expect(page).to_have_url(page.url.partition("#")[0])


def test_the_way_to_another_dtypes_timings_ends_at_them(show):
    notes = [f"note {n}" for n in range(60)]
    run = run_of(result(timings=timings(), notes=notes), result(dtype="float64", notes=notes))
    page = show(run, "#op=add&in=float64", **PHONE)
    page.get_by_role("button", name="See cpu float32").click()
    expect(page.locator(".timings-title")).to_be_focused()
    expect(page.locator(".plot").first).to_be_in_viewport(ratio=1)
    assert page.evaluate(FOCUS_IS_IN_SIGHT)
    assert link_in(page.url) == "#op=add&on=cpu&in=float32"


def test_the_matrix_is_one_tab_stop_in_which_the_arrows_move(show):
    page = show(mixed_run())
    page.locator("#verdicts .skipped").focus()
    press(page, "Tab")
    expect(page.locator("#matrix :focus")).to_have_text("unsafe")
    press(page, "Tab")
    expect(page.locator("#matrix :focus")).to_have_count(0)
    page.locator("#verdicts .skipped").focus()
    for keys, reached in [
        (["Tab", "ArrowRight"], "crash"),
        (["ArrowDown"], "SIGSEGV"),
        (["ArrowDown"], "✗ fail"),
        (["End", "ArrowRight"], "skipped"),
        (["Home", "Control+End"], "add"),
        (["ArrowUp", "ArrowRight", "Shift+Tab", "Tab"], "unsupported"),
    ]:
        press(page, *keys)
        expect(page.locator("#matrix :focus")).to_contain_text(reached)
    press(page, "Enter")
    expect_open(page, "mm", "unsupported cpu float64")
    press(page, "Escape")
    expect(page.locator("#matrix :focus")).to_contain_text("unsupported")
    page.fill("#search", "scan")  # hides the cell that was the tab stop
    page.locator("#reset").focus()
    press(page, "Tab")
    expect(page.locator("#matrix :focus")).to_have_text("scan")


@pytest.mark.parametrize(("devices", "options"), [(["cpu"], {}), (["cpu", "cuda", "mps"], PHONE)])
def test_focus_never_hides_under_a_header(show, devices, options):
    cells = [
        (f"op{n:02}", device, dtype) for n in range(40) for device in devices for dtype in DTYPES
    ]
    page = show(run_of(*(result(op, "pass", *where) for op, *where in cells)), **options)
    page.locator("#matrix button").last.focus()
    for key in ["PageUp", "PageUp", *["ArrowUp"] * 6, *["ArrowLeft"] * (6 * len(devices) - 1)]:
        press(page, key)
        assert page.evaluate(FOCUS_IS_IN_SIGHT), key
    expect(page.locator("#columns th").first).to_be_in_viewport()
    press(page, "Enter")
    page.locator("#panel nav").wait_for()
    page.locator("dialog").evaluate("dialog => dialog.scrollTop = 40")
    page.locator("#panel nav button").first.focus()
    assert page.evaluate(FOCUS_IS_IN_SIGHT)
    expect(page).to_have_title(re.compile("^op13 · Conforms"))
