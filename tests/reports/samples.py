"""Made-up runs for the tests of storage and reports."""

import math
from dataclasses import replace
from itertools import cycle, product

from conformance.results import (
    Agreement,
    CurvePoint,
    Entry,
    Finding,
    HeatMap,
    Refusal,
    Result,
    Run,
    Timing,
)

ENVIRONMENT = {
    "torch": "2.13.0",
    "hardware": "Example CPU",
    "profile": "quick",
    "seed": "7",
    "command": "gradconform run --profile quick --seed 7",
}
AWKWARD = "<script>alert(1)</script> a|b `c` ``` *d* [e](f) \\ &amp; \"g' naïve 勾配"
REPRODUCER = "import torch\n\nx = torch.ones(2, 2).t()\nassert (x < 2).all() & True  # ∂\n"
EVERY_OPERATOR = ["unsafe", "softmax", "sign", "scan", "mm", "add"]  # as `mixed_run` is shown


def finding(check="layout", **changes):
    found = Finding(
        check,
        "The gradient of `logits` is wrong when `logits` is transposed.",
        target="logits",
        trigger=["`logits` is transposed"],
        case="logits (2, 3) strides (1, 2)",
        case_id="abc",
        entry=Entry([0, 1], "1.541", {"framework": "0.2689", "numerical": "0.2689"}, 2e-7),
        heat_map=HeatMap([2, 3], [[0.1, 6.4e6, 3.0], [250.0, 0.0, math.inf]]),
        reproducer=REPRODUCER,
        replay="gradconform replay abc",
    )
    return replace(found, **changes)


def timings(kernel=1.0, torch=1.0, spread=0.02):
    return [
        Timing(subject, size, size * cost * scale, size * cost * scale * 2, spread, *[size * 4] * 3)
        for size in (1_000, 100_000)
        for subject, cost, scale in (("kernel", 2**-26, kernel), ("torch", 2**-27, torch))
    ]


def result(op="add", verdict="pass", device="cpu", dtype="float32", **changes):
    made = Result(op, device, dtype, verdict)
    if verdict != "skipped":
        made = replace(
            made,
            findings=[finding()] if verdict in ("fail", "crash") else [],
            tried=22,
            judged=20,
            resolution=3e-6,
            error_share=0.25,
            kernel_error=4e-8,
            eager_error=6e-8,
            oracles={"analytic": Agreement(20), "framework": Agreement(17, 3)},
            coverage={"layout": {"contiguous": 15, "permuted": 7}},
            refusals=[Refusal("RuntimeError: needs contiguous input", 2, "x (3,) strides (2,)")],
            profile="quick",
            seed=7,
            seconds=0.5,
        )
    return replace(made, **changes)


def run_of(*results, complete=True, **environment):
    return Run(ENVIRONMENT | environment, list(results), complete)


def mixed_run():
    """Every verdict, on a CPU, with CUDA skipped."""
    results = [
        result("add", family="elementwise", formula="y = a + b", timings=timings()),
        result("add", dtype="float64", family="elementwise"),
        result("mm", family="blas", allow=["state"], waived=[finding("state")]),
        result("mm", "unsupported", dtype="float64", family="blas"),
        result("softmax", "fail", family="normalisation"),
        result("softmax", dtype="float64", family="normalisation"),
        result("scan", "known", known=[finding("precision", reason="sums in half precision")]),
        result("sign", "inconclusive"),
        result("unsafe", "crash", findings=[Finding("crash", "The process died of SIGSEGV.")]),
    ]
    skipped = [result(each.op, "skipped", "cuda", each.dtype) for each in results]
    return run_of(*results, *skipped)


def large_run():
    """Every verdict on 120 operators in three dtypes, on a CPU and a GPU."""
    verdicts = ["pass"] * 6 + [
        "fail",
        "crash",
        "known",
        "inconclusive",
        "unsupported",
        "skipped",
        "pass",
    ]
    cells = product(range(120), ["cpu", "cuda"], ["float64", "float32", "bfloat16"])
    return run_of(
        *(
            result(f"op{n:03}", verdict if n % 3 else "pass", *where, family=f"family{n % 4}")
            for (n, *where), verdict in zip(cells, cycle(verdicts))
        )
    )


def awkward_run():
    """Markup in every field that holds a user's text."""
    texts = ["message", "target", "case", "reproducer", "replay", "reason"]
    texts += ["code", "example", "exception"]
    entry = Entry([0], AWKWARD, {AWKWARD: AWKWARD}, math.nan)
    found = finding(AWKWARD, trigger=[AWKWARD], entry=entry, **dict.fromkeys(texts, AWKWARD))
    failed = result(
        verdict="fail",
        findings=[found],
        known=[found],
        allow=[AWKWARD],
        notes=[AWKWARD],
        remarks=[AWKWARD],
        counts={AWKWARD: 1},
        curves={AWKWARD: [CurvePoint(AWKWARD, math.nan, 0.0)]},
        oracles={AWKWARD: Agreement(1)},
        coverage={AWKWARD: {AWKWARD: 1}},
        refusals=[Refusal(AWKWARD, 1, AWKWARD)],
        timings=[Timing(AWKWARD, 10, 1e-3, math.nan, math.inf)],
        error_share=math.nan,
        resolution=math.inf,
        **dict.fromkeys(["op", "device", "dtype", "formula", "family", "source"], AWKWARD),
    )
    environment = {AWKWARD: AWKWARD, "command": AWKWARD}
    return Run(environment, [failed, result()], warnings=[AWKWARD], parts=[{"host": AWKWARD}])
