"""What report.html says of results that the engine has made, in a real browser."""

import re

import torch
from playwright.sync_api import expect

from conformance.catalogue import find_operator
from conformance.generator.axes import layout_axis
from conformance.results import Run
from conformance.search.trials import run_trial
from conformance.trial import Trial
from tests.audit.steps import audit, bad_sine, model_of, sine
from tests.engine.kernels import at, kernel
from tests.reports.chromium import open_result
from tests.reports.samples import result

X = torch.linspace(-1, 2, 6).reshape(2, 3)


def test_only_judged_cases_are_covered(show):
    transposed = {layout_axis("x"): "transposed"}
    judged = at(transposed, lambda x: x.sin(), X)
    unjudged = at(transposed, lambda x: x.sin() * 0, X)
    assert (judged.judged, unjudged.judged, unjudged.coverage) == (1, 0, {})
    stored = result("old", "inconclusive", judged=0)  # earlier releases counted every case
    page = show(Run({}, [judged, stored]))
    expect(open_result(page, ".pass").locator(".coverage")).to_contain_text("transposed ×1")
    page.keyboard.press("Escape")
    expect(open_result(page, "th button:text-is('old')")).not_to_contain_text("Covered")


def test_a_kernel_without_a_gradient_is_not_called_too_large(show):
    passed = run_trial(Trial(find_operator("detach"), "cpu", torch.float32, "quick"))
    section = open_result(show(Run({}, [passed])), ".pass")
    expect(section).to_contain_text("interleaved calls, as no output is differentiable")
    expect(section).not_to_contain_text("too large")


def test_the_tree_of_an_audit_gives_each_modules_class_and_search_finds_it(show):
    model = torch.nn.Sequential(model_of(sine), torch.nn.Sequential(model_of(bad_sine)[0]))
    model[1].__class__ = type("Block", (torch.nn.Sequential,), {})
    page = show(Run({}, list(audit(model).values())))
    page.fill("#search", "block")
    expect(page.locator("#modules .name:visible")).to_have_text(["1 Block", "1.0 Layer"])


def test_the_page_and_the_reproducer_allow_the_same_error(show):
    doubled = kernel(torch.sin, lambda g, x: 2 * g * x.cos())
    for reference in (torch.sin, None):
        failed = at({}, doubled, X, reference=reference)
        section = open_result(show(Run({}, [failed])), ".fail")
        on_page = float(section.locator(".values b").last.inner_text())
        in_script = re.search(r"allowed = (\S+)", section.locator(".listing").inner_text())[1]
        assert 0 < on_page == float(in_script) < 1e-3
