"""What report.html shows, in a real browser."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from conformance.checks.case_result import Reason
from conformance.reports.merge import merge_runs
from conformance.reports.page import WHY_UNJUDGED
from conformance.results import CurvePoint, HeatMap, Refusal
from conformance.storage import load_run
from tests.reports.chromium import PHONE, clipboard, open_result, operators
from tests.reports.samples import (
    AWKWARD,
    ENVIRONMENT,
    EVERY_OPERATOR,
    REPRODUCER,
    awkward_run,
    finding,
    mixed_run,
    result,
    run_of,
    timings,
)

MESSAGE = "The gradient of logits is wrong when logits is transposed."
TESTS = Path(__file__).parents[1]


def test_it_opens_on_the_verdict_and_the_failures_in_words(show):
    page = show(mixed_run())
    expect(page.locator("h1")).to_have_text("2 of 9 results failed on cpu")
    assert operators(page) == EVERY_OPERATOR
    softmax = page.locator("#matrix tbody").nth(1)
    expect(softmax.locator("td button")).to_have_text(
        ["✓ pass", "✗ fail", "– skipped", f"layout {MESSAGE}"]
    )
    expect(page.locator("body > header")).to_contain_text("Example CPU")
    page.get_by_label("Copy: Repeat this run").click()
    assert clipboard(page) == ENVIRONMENT["command"]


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


def test_a_failure_shows_its_code_its_example_and_its_whole_exception(show):
    exception = "kernels.py:14 in backward\nRuntimeError: `g` is <wrong>\n  on a second line"
    found = finding(code="Sine.backward at kernels.py:12", example="x (4, 5)", exception=exception)
    page = show(run_of(result(verdict="fail", findings=[found]), result("mm")))
    page.fill("#search", "sine.backward runtimeerror")
    assert operators(page) == ["add"]
    section = open_result(page, ".fail")
    expect(section.locator(".finding dd")).to_contain_text([found.code, found.example])
    section.get_by_label("Copy: Exception").click()
    assert clipboard(page) == exception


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
        "2 cases refused: RuntimeError: needs contiguous input",
        "Only waived checks failed.",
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
    expect(section.locator(".message").first).to_have_text(AWKWARD.replace("`c`", "c"))
    expect(page.locator("script")).to_have_count(1)
    section.get_by_label("Copy: Reproducer").first.click()
    assert clipboard(page) == AWKWARD
    page.reload()  # from an address that holds it
    expect(page.locator("#detail-title")).to_have_text(AWKWARD)
    expect(page.locator("#device")).to_have_value(AWKWARD)


def test_a_phone_needs_no_sideways_scrolling(show):
    run = mixed_run()
    dtypes = ["float16", "bfloat16", "complex128", "complex64"]
    run.results += [result("a_very_long_name" * 4, dtype=dtype) for dtype in dtypes]
    page = show(run, **PHONE)
    open_result(page, ".fail")
    for selector in ("html", "#frame", "dialog"):
        assert page.locator(selector).evaluate("box => box.scrollWidth <= box.clientWidth")
    page.keyboard.press("Escape")
    page.select_option("#dtype", "float32")  # which leaves room for words
    assert page.locator("#matrix .inconclusive span").bounding_box()["width"] > 10
    expect(page.locator("#frame")).not_to_have_class("sideways")


def test_a_phone_keeps_every_label_and_the_whole_timing_table(show):
    found = finding(declaration="surrogate=True")
    page = show(run_of(result(verdict="fail", findings=[found], timings=timings())), **PHONE)
    expect(page.get_by_text("Repeat this run")).to_be_visible()
    expect(page.locator("#columns").get_by_text("float32")).to_be_visible()
    assert page.locator("#matrix .fail span").bounding_box()["width"] > 10
    section = open_result(page, ".fail")
    for label in ("Replay", "If it is deliberate, pass", "Reproducer", "Peak memory"):
        expect(section.get_by_text(label, exact=True)).to_be_visible()
    expect(
        section.get_by_label("Backward", exact=True).locator("tr").last.locator("td")
    ).to_have_text(["100,000", "2.98 ms", "1.49 ms", "2.00×", "134 MB/s"])
    expect(section.get_by_label("Peak memory").locator("td").last).to_have_text("391 KiB")
    rightmost = "all => Math.max(...all.map(each => each.getBoundingClientRect().right))"
    assert section.locator(".timings td, .command code").evaluate_all(rightmost) <= 360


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
    expect(page.get_by_text(MESSAGE)).to_be_visible()


def test_an_audit_shows_its_modules_opened_where_a_call_was_wrong(show):
    wrong = result("Gate", "fail", findings=[finding()], faulty_locations=1)
    wrong.locations = ["layers.10.<b>mlp gate.py:7", "layers.2.mlp gate.py:7"]
    right = result("Norm", "pass", locations=["layers.3.norm norm.py:9"])
    page = show(run_of(wrong, right))
    expect(page.locator("#modules summary code:visible")).to_have_text(
        ["layers", "layers.2", "layers.3", "layers.10", "layers.10.<b>mlp"]
    )
    expect(page.locator("#modules summary:visible > .name + span")).to_contain_text(
        ["fail", "fail", "pass", "fail", "fail"]
    )
    expect(page.locator("#modules summary > b")).to_have_count(3)
    page.locator("#modules button:visible").click()
    expect(page.locator("#detail-title")).to_have_text("Gate")
    expect(page.locator("#detail")).to_contain_text("<b>mlp gate.py:7 wrong here in the step")


def test_a_comparison_plots_the_jump_over_the_allowance_legibly_on_a_phone(show):
    names = ["head", "act", AWKWARD, "model.layers.10.self_attn.q_proj"]
    errors = {"forward": [0] * 4, "backward": [0, 1e-7, 0.2, 0.3], "gradients": [0, math.nan, 0, 0]}
    curves = {
        title: [CurvePoint(name, error, 2e-5) for name, error in zip(names, each, strict=True)]
        for title, each in errors.items()
    }
    compared = result("norm", "fail", source="compare", curves=curves, counts={"module": 4})
    page = show(run_of(compared), **PHONE)
    section = open_result(page, ".fail")
    expect(section.locator(".curve p")).to_have_text(
        [
            "None is above its allowance.",
            f"The first above its allowance is {AWKWARD}, with 0.2 against 2e-05.",
            "The first above its allowance is act, with nan against 2e-05.",
        ]
    )
    backward = section.locator(".curve").nth(1)
    expect(backward.locator("title").nth(2)).to_have_text(f"{AWKWARD}: 0.2, allowed 2e-05")
    expect(page.locator("script")).to_have_count(1)
    expect(backward.locator("text").first).to_have_text("≤1e-7")  # where zero lies too
    limit, ring = (backward.locator(name).bounding_box() for name in ("polygon", ".first"))
    zero, _, jump, _ = (mark.bounding_box() for mark in backward.locator("circle").all())
    assert jump["y"] + 40 < limit["y"] < zero["y"] - 20
    assert ring["x"] < jump["x"] < ring["x"] + ring["width"]
    expect(backward.locator("circle.over")).to_have_count(2)
    first, last = (label.bounding_box() for label in backward.locator("text").all()[-2:])
    assert first["height"] >= 11 and first["x"] + first["width"] < last["x"]
    assert page.locator("dialog").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_report_says_when_only_the_cpu_was_checked_and_rounds_no_error_up_to_its_limit(show):
    page = show(run_of(result(error_share=0.998), result("mm", error_share=0.99996)))
    expect(page.locator(".verdict")).to_contain_text("No device but the CPU was checked.")
    for op, share in [("add", "99.8%"), ("mm", "99.9%")]:
        section = open_result(page, f"th button:text-is('{op}')")
        expect(section).to_contain_text(f"{share} of the allowance")
        page.keyboard.press("Escape")
    page = show(run_of(result(), result(device="cuda")))
    expect(page.locator(".verdict p")).to_have_text("1 operator, 40 cases judged.")


def test_backticks_are_set_as_code_wherever_a_sentence_has_them(show):
    texts = {"notes": ["Pass `<b>=`."], "unreached": ["the mode `jvp`"]}
    refusals = [Refusal("the forward raises on `x`", 2, "`x` (3,)")]
    failed = result(verdict="fail", rules={"callers_tolerance": 1}, refusals=refusals, **texts)
    run = run_of(replace(failed, known=[finding(reason="see `scan`")]))
    run.warnings = [f"`op{n}` is stale" for n in range(4)]
    page = show(run)
    section = open_result(page, ".fail")
    page.locator("header details").evaluate("details => details.open = true")
    assert "`" not in page.inner_text("body")
    expect(page.locator(".fault code")).to_have_text(["logits", "logits"])
    expect(section.locator("li code")).to_contain_text(["jvp", "<b>=", "x", "gradcheck"])


def test_a_pass_explains_its_words_and_accounts_for_every_case(show):
    refusals = [Refusal("the reference raises ValueError: no", 2, "x (3,)")]
    passed = result(tried=30, unjudged={Reason.SINGULAR.value: 5}, refusals=refusals)
    section = open_result(show(run_of(passed)), ".pass")
    for text in ("It is judged when", "The allowance is", "An oracle is", "A case is refused when"):
        expect(section.get_by_text(text)).to_be_visible()
    expect(section.locator(".unjudged li")).to_have_text(
        [
            "5 cases: the point is a kink or a jump. The function has no single derivative there.",
            "2 cases refused: the reference raises ValueError: noFirst: x (3,)",
            "3 cases: no reason was recorded.",
        ]
    )
    expect(section).not_to_contain_text("kernel raised")


def test_the_explanations_are_of_reasons_that_the_engine_gives():
    assert set(WHY_UNJUDGED) <= {reason.value for reason in Reason}


def test_the_header_gives_the_profiles_that_the_results_used(show):
    page = show(run_of(result(), result("mm", "skipped"), profile="default"))
    expect(page.locator(".environment div", has_text="profile")).to_have_text("profilequick")
    expect(open_result(page, ".pass")).to_contain_text("Profile quick, seed 7")


def test_known_waived_unsupported_and_inconclusive_results_say_why(show):
    refusal = Refusal("the reference raises TypeError: no half", 22, "x (3,)")
    run = run_of(
        result("scan", "known", known=[finding(reason="sums in half")], fixed=[finding("memory")]),
        result("mm", allow=["state"], waived=[finding("state")]),
        result("fft", "unsupported", judged=0, refusals=[refusal]),
    )
    page = show(run)
    expect(page.locator("h1")).to_have_text("No new failure on cpu in 3 results; 1 known")
    expect(page.locator(".verdict")).to_contain_text("Checks are waived in 1 result.")
    for selector, texts in {
        ".known": ["Known layout of logits", "sums in half", "Known, but now passes memory"],
        ".pass": ["Waived state of logits", "Only waived checks failed."],
        ".unsupported": ["Every case was refused", "22 cases refused: the reference raises"],
    }.items():
        section = open_result(page, selector)
        for text in texts:
            expect(section).to_contain_text(text)
        assert "kernel refused" not in section.inner_text()
        page.keyboard.press("Escape")

    page = show(run_of(result(verdict="inconclusive", notes=["The example did not run."])))
    expect(page.locator("h1")).to_have_text("Nothing was checked")
    expect(open_result(page, ".inconclusive")).to_contain_text("The example did not run.")


def test_a_merged_run_with_a_shard_missing_tells_its_machines_apart(show):
    runs = {
        "a.json": run_of(result(), hardware="Alpha", shard="1/2", profile="default"),
        "b.json": run_of(result(verdict="fail"), hardware="Beta", shard="1/2"),
    }
    page = show(merge_runs(runs), "#op=add&on=cpu&in=float32")  # a link from before the merge
    expect(page.locator("dialog .status:visible")).to_contain_text("fail cpu (Beta) float32")
    page.keyboard.press("Escape")
    expect(page.locator("h1")).to_have_text("Incomplete run: 1 of 2 results failed on cpu")
    expect(page.locator(".verdict ~ .alert").last).to_contain_text("No results from shard 2/2")
    page.get_by_text("Merged from 2 runs").click()
    expect(page.locator(".parts .environment")).to_contain_text(["Alpha", "Beta"])
    expect(page.locator("body > header")).not_to_contain_text("default")
    page.select_option("#device", "cpu (Alpha)")
    expect(page.locator(".fault")).to_be_hidden()
    expect(open_result(page, "tbody th button")).to_contain_text("pass cpu (Alpha) float32")


@pytest.mark.parametrize("stored", ["released/0878e62/results.json", "reports/version_1.json"])
def test_a_stored_run_shows_every_row_and_its_findings(show, stored):
    run = load_run(TESTS / stored)
    page = show(run)
    assert set(operators(page)) == {each.op for each in run.results}
    first = {each.op: each for each in reversed(run.results) if each.findings}
    assert first
    for op in first:
        open_result(page, f"th button:text-is('{op}')")
        expect(page.locator("#detail-title")).to_have_text(op)
        shown = page.locator("#panel").text_content()
        for found in (e for each in run.results if each.op == op for e in each.findings):
            assert found.message.replace("`", "") in shown
            assert found.reproducer in shown and found.replay in shown
        page.keyboard.press("Escape")
