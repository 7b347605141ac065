from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from conformance.reports.markdown import render_markdown
from conformance.reports.page import render_page
from conformance.reports.summary import summarise
from tests.reports.samples import AWKWARD, awkward_run, finding, mixed_run, result, run_of, timings


def parse(run):
    return MarkdownIt().enable(["table", "strikethrough"]).parse(render_markdown(run))


def table_rows(run):
    """Every table row, as a Markdown renderer reads it."""
    rows, tokens = [], parse(run)
    for before, token in zip(tokens, tokens[1:], strict=False):
        if token.type == "tr_open":
            rows.append([])
        if before.type in ("td_open", "th_open"):
            rows[-1].append("".join(child.content for child in token.children))
    return rows


@pytest.mark.parametrize(
    ("verdicts", "complete", "headline", "success"),
    [
        (
            ["pass", "unsupported", "skipped"],
            True,
            "Conforms on cpu: no failure in 2 results",
            True,
        ),
        (["pass", "known"], True, "No new failure on cpu in 2 results; 1 known", True),
        (["pass", "fail", "crash", "skipped"], True, "2 of 3 results failed on cpu", False),
        (["pass", "inconclusive"], True, "1 of 2 results inconclusive on cpu", False),
        ([], True, "Nothing was checked", False),
        (["skipped", "unsupported", "inconclusive"], True, "Nothing was checked", False),
        (["pass"], False, "Incomplete run: no failure on cpu in 1 result so far", False),
        (["fail"], False, "Incomplete run: 1 of 1 result failed on cpu", False),
        ([], False, "Incomplete run: nothing was checked", False),
    ],
)
def test_both_reports_open_with_the_verdict(verdicts, complete, headline, success):
    run = run_of(*(result(verdict, verdict) for verdict in verdicts), complete=complete)
    assert summarise(run).success is success
    assert render_markdown(run).splitlines()[0].endswith(headline)
    assert f"<h1>{headline}</h1>" in render_page(run)


@pytest.mark.parametrize(
    ("on_cuda", "headline"),
    [
        ("pass", "Conforms on cpu and cuda: no failure in 2 results"),
        ("skipped", "Conforms on cpu: no failure in 1 result"),
        ("fail", "1 of 2 results failed, only on cuda"),
        ("inconclusive", "1 of 2 results inconclusive, only on cuda"),
        ("unsupported", "Not everything was judged on cuda"),
    ],
)
def test_the_headline_names_the_devices_that_it_is_true_of(on_cuda, headline):
    run = run_of(result(), result(verdict=on_cuda, device="cuda"))
    assert summarise(run).headline == headline


def test_the_environment_gives_the_profile_and_seed_that_were_used():
    text = render_markdown(run_of(result(profile="deep", seed=3), result(verdict="skipped")))
    assert "\nprofile: deep\nseed: 3\n" in text


def test_every_verdict_is_listed_with_failures_first():
    rows = table_rows(mixed_run())
    assert [row for row in rows if row[-1] == "– skipped" and row[0] != "device"] == [
        ["unsafe", "", "‼ crash", "– skipped"],
        ["softmax", "✓ pass", "✗ fail", "– skipped"],
        ["sign", "", "? inconclusive", "– skipped"],
        ["scan", "", "⚑ known", "– skipped"],
        ["mm", "∅ unsupported", "✓ pass (waiver)", "– skipped"],
        ["add", "✓ pass", "✓ pass", "– skipped"],
    ]
    assert ["scan", "precision", "known: sums in half precision", "cpu float32"] in rows
    assert ["mm", "state", "waived, and fails", "cpu float32"] in rows


def test_a_failure_reads_as_in_the_terminal_and_once_for_all_dtypes():
    failed = result("softmax", "fail", dtype="float64")
    text = render_markdown(run_of(failed, replace(failed, dtype="float16")))
    assert "\n".join(str(failed).splitlines()[:5]) in text
    assert text.count("smallest case") == 1
    assert "also in        cpu float16" in text


def test_timings_stand_beside_torch():
    assert [
        *("add", "cpu float32", "100,000"),
        *("1.49 ms", "745 µs", "2.00×", "268 MB/s", "2.98 ms", "1.49 ms", "2.00×", "134 MB/s"),
        *("391 KiB", "391 KiB"),
    ] in table_rows(mixed_run())


def test_remarks_and_counts_are_listed_under_their_operator():
    remark = "The gradient of 1 parameter is never used" + ", and so on" * 40
    step = result("the step", remarks=[remark], counts={"parameter": 12, "optimizer step": 1})
    run = run_of(step, replace(step, dtype="float64", counts={}))
    assert render_markdown(run).count(f"- **the step**: {remark}\n") == 1
    assert ["the step", "cpu float32", "12 parameters and 1 optimizer step"] in table_rows(run)
    assert "Remarks" not in render_markdown(mixed_run())


def test_equally_named_kernels_each_get_a_row():
    twins = [result(source="test_a"), result(verdict="fail", source="test_a"), result(source="b")]
    names = {row[0] for row in table_rows(run_of(*twins))}
    assert {"add (test_a)", "add (test_a (call 2))", "add (b)"} <= names


def test_markup_in_names_and_messages_stays_text():
    tokens = parse(awkward_run())
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert not any("script" in token.content for token in tokens if token.type == "html_block")
    assert any(f"\n  {AWKWARD}\n" in token.content for token in tokens if token.type == "fence")
    assert [f"{AWKWARD} ({AWKWARD})", "✗ fail (waiver)", ""] in table_rows(awkward_run())


@pytest.mark.parametrize("name", ["__init__", "add_", "1e5", "a\n# b", "~~x~~", "end\\", "$a$"])
def test_a_name_is_never_reinterpreted(name):
    assert [" ".join(name.split()), "✓ pass"] in table_rows(run_of(result(name)))


@pytest.mark.parametrize(
    ("text", "as_code"),
    [
        ("ask @name, or (@org/team)", ["@name", "@org/team"]),
        ("it is :fire: :+1:", [":fire:", ":+1:"]),
        ("a.py::TestA::test_b", ["a.py::TestA::test_b"]),
        ("see #12 or GH-3", ["#12", "GH-3"]),
        ("https://example.com/a_b www.example.com", ["https://example.com/a_b", "www.example.com"]),
        ("`@a`|@b\\@c`<i>:d:&amp;", ["@a", "@b", "@c", "<i>:d:&amp;"]),
        ("a @ b on cuda:0: fine", []),
    ],
)
def test_what_github_acts_on_despite_escapes_is_set_as_code(text, as_code):
    run = run_of(result(text, "known", text, known=[finding(reason=text)]))
    run.warnings = [text]
    lines = [token.children for token in parse(run) if token.type == "inline"]
    holding = [line for line in lines if text in "".join(child.content for child in line)]
    assert len(holding) == 8  # in the headline, the warning and three tables
    for line in holding:
        found = [child.content for child in line if child.type == "code_inline"]
        assert found == as_code


def test_a_huge_run_still_fits_a_pull_request_comment():
    long = finding(message="wrong " * 5_000, reason="why " * 200)
    extras = {"remarks": ["odd " * 50], "counts": {"parameter": 3}}
    run = run_of(
        *(result(f"bad{n}", "fail", findings=[long], known=[long]) for n in range(300)),
        *(result(f"good{n}", timings=timings(), **extras) for n in range(1_000)),
    )
    run.warnings = ["stale " * 100] * 100
    text = render_markdown(run)
    assert len(text.encode()) < 65_536
    assert "300 of 1,300 results failed" in text
    assert f"and {300 - text.count('FAIL bad')} more in report.html" in text
    assert text.count("```") % 2 == 0
