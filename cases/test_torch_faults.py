"""`check` finds four faults of torch from ordinary examples, on which torch is right.

Where this torch does not have the fault, the same call must pass.
"""

import math

import torch
import torch.nn.functional as F

from cases.findings_page import SNIPPETS
from conformance import Domain, Indices, check


def ordinary(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def has_fault(name):
    """By the snippet of docs/findings.md, which does not use gradconform."""
    (snippet,) = (each for each in SNIPPETS if each.title.startswith(f"`{name}`"))
    return snippet.run() == "wrong"


def only_finding(name, function, *example, kind, **options):
    """The finding on the first argument, from a case other than the example. None if mended."""
    first, *others = example
    call = lambda x: function(x, *others, **options.get("kwargs", {}))  # noqa: E731
    verify = torch.autograd.gradgradcheck if kind == "second_order" else torch.autograd.gradcheck
    assert verify(call, first.clone().requires_grad_())
    outcome = check(function, *example, **options)
    assert outcome.verdict == ("fail" if has_fault(name) else "pass"), str(outcome)
    if not outcome.findings:
        return None
    assert {finding.check for finding in outcome.findings} == {kind}
    return next(finding for finding in outcome.findings if "cotangent" not in finding.target)


def expected(finding):
    return float(next(iter(finding.entry.expected.values())))


def test_det_of_a_singular_matrix():
    if finding := only_finding("linalg.det", torch.linalg.det, ordinary(3, 3), kind="gradient"):
        assert float(finding.entry.got) == 0
        assert expected(finding) != 0


def test_hardshrink_at_zero():
    options = {"kwargs": {"lambd": 0.0}, "kind": "gradient"}
    if finding := only_finding("hardshrink", F.hardshrink, ordinary(4, 5), **options):
        assert "zero" in finding.message
        assert float(finding.entry.got) == 0
        assert expected(finding) != 0


def test_ldexp_with_a_negative_integer_exponent():
    example = ordinary(2, 3), torch.tensor([[0, 1, 2], [3, 2, 1]])
    signed = Domain(other=Indices(low=-3, high=4))
    if finding := only_finding("ldexp", torch.ldexp, *example, domain=signed, kind="gradient"):
        assert float(finding.entry.got) == 0
        assert expected(finding) != 0


def test_second_derivative_of_sinc_at_zero():
    if finding := only_finding("sinc", torch.sinc, ordinary(4, 5), order=2, kind="second_order"):
        assert "zero" in finding.message
        assert math.isnan(float(finding.entry.got))
        assert math.isfinite(expected(finding))
