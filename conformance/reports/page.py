"""report.html: one file that works offline.

The verdict and the matrix are plain HTML. Each operator's detail is HTML too, but is kept gzipped
in its row until it is opened, so that thousands of results make a small and quick page.
"""

import gzip
import math
import re
from base64 import b64encode
from collections.abc import Iterator
from functools import cache, lru_cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from conformance.policy import FAILING, RULES, Verdict
from conformance.reports import charts, summary
from conformance.reports.matrix import (
    EVERY_DTYPE,
    SHORT_DTYPES,
    Column,
    Row,
    build_matrix,
    module_tree,
)
from conformance.reports.timing_tables import duration, narrow_table, pair_up
from conformance.results import Result, Run, plural

# What the page's words mean, for a reader who has not seen the manual.
MEANINGS: dict[Verdict, str] = {
    "crash": "The kernel killed or hung its process.",
    "fail": "A check found a fault.",
    "inconclusive": "Something could not be judged, so nothing is proven.",
    "unsupported": "Every case was refused, so nothing is proven.",
    "known": "Only listed known failures were found.",
    "pass": "Every judged case was right.",
    "skipped": "Not checked.",
}
TERMS = {
    "judged": "A case is one call of the kernel. It is judged when its answer was compared so "
    "closely that a wrong one would have shown.",
    "allowance": "The allowance is the largest error that rounding explains. It is worked out for "
    "each case, so an error just under it is still right.",
    "oracle": "An oracle is an independent source of the right answer: a formula (analytic), the "
    "reference or stock torch (framework), finite differences (numerical), or the kernel itself in "
    "a wider dtype.",
    "refused": "A case is refused when it lies outside what the kernel or its reference takes. "
    "That is not a wrong answer. “The forward” and “the backward” are the kernel's.",
}
# By the labels that `Result.unjudged` stores.
WHY_UNJUDGED = {
    "no output is differentiable": "There was no gradient to compare.",
    "a gradient of zero would have passed": "The true gradient is empty, zero or within rounding "
    "of zero, so agreeing with it proves nothing.",
    "the reference overflows the dtype": "No kernel can be held to a right answer there.",
    "the point is a kink or a jump": "The function has no single derivative there.",
    "the forward differs from call to call": "Two calls could not be compared.",
    "a further call raised": "A check had to run the case again, and could not.",
    "the call is too costly": "It takes far more work than the example.",
}


_STYLES = ("page.css", "detail.css")
# These share one scope.
_SCRIPTS = ("matrix.js", "tree.js", "keyboard.js", "panel.js", "address.js", "page.js")
_IN_BACKTICKS = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")


def render_page(run: Run) -> str:
    script, matrix = _joined(_SCRIPTS), build_matrix(run.results)
    environment, *parts = summary.environments(run)
    page = _templates().get_template("page.html")
    return page.render(
        summary=summary.summarise(run),
        facts=environment,
        parts=parts,
        matrix=matrix,
        tree=module_tree(matrix),
        index=SearchIndex(),
        families=sorted({row.family for row in matrix.rows} - {""}),
        style=_joined(_STYLES),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


class SearchIndex:
    """The texts that the page's search box looks through, each once, since results share most."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def add(self, result: Result) -> list[int]:
        """Add a result's texts, and return their positions in `texts`."""
        texts = dict.fromkeys(filter(None, _searchable_texts(result)))
        return [self._numbers.setdefault(text, len(self._numbers)) for text in texts]

    @property
    def texts(self) -> list[str]:
        return [" ".join(text.split()) for text in self._numbers]  # the page splits them by line


def _searchable_texts(result: Result) -> Iterator[str]:
    for finding in (*result.findings, *result.known, *result.waived, *result.fixed):
        yield from (finding.check, finding.target, finding.message, finding.reason)
        yield from (finding.code, finding.exception, *finding.trigger)
        yield finding.declaration and f"deliberate declaration {finding.declaration}"
    yield from (*result.notes, *result.remarks, *result.unreached, *result.modes, *result.rules)
    yield from (location.rpartition(" ")[2] for location in result.locations)  # the tree has paths
    yield "failed failure" if result.verdict in FAILING else ""
    if result.unreached or result.verdict == "skipped":
        yield "not checked"
    if result.allow:
        yield from ("waived waiver", *result.allow)
    if result.verdict == "unsupported":
        yield from (refusal.reason for refusal in result.refusals)


def _joined(names: tuple[str, ...]) -> str:
    assets = files("conformance.reports") / "templates"
    return "\n".join((assets / name).read_text(encoding="utf-8") for name in names)


def _packed_detail(row: Row, columns: list[Column]) -> str:
    html = _templates().get_template("detail.html").render(row=row, columns=columns)
    packed = gzip.compress(html.encode(errors="backslashreplace"), compresslevel=6, mtime=0)
    return b64encode(packed).decode()


@lru_cache(maxsize=4096)  # results share most of their sentences and labels
def _prose(text: str) -> Markup:
    """Return a sentence as HTML, with what it has in backticks set as code."""
    return Markup(_IN_BACKTICKS.sub(r"<code>\1</code>", str(escape(text))))


def _positions(wanted: list[Column], columns: list[Column]) -> str:
    return " ".join(str(columns.index(column)) for column in wanted)


def _numbers_first(counts: dict[str, int]) -> list[tuple[str, int]]:
    """Return the items with extents in rising order, and then words as they came."""
    return sorted(
        counts.items(), key=lambda item: int(item[0]) if item[0].isdecimal() else math.inf
    )


def _percent(share: float) -> str:
    if not math.isfinite(share):
        return str(share)
    if 0.99 < share < 1:  # rounded down, since 100% would say that no room was left
        return f"{math.floor(1000 * share) / 10:g}%"
    return f"{share:.0%}" if share >= 0.1 or share == 0 else f"{100 * share:.2g}%"


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("conformance.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(
        SYMBOLS=summary.SYMBOLS,
        MEANINGS=MEANINGS,
        TERMS=TERMS,
        EXCUSES={rule.name: rule.reason for rule in RULES},
        WHY_UNJUDGED=WHY_UNJUDGED,
        HEAT_LEVELS=charts.HEAT_LEVELS,
        EVERY_DTYPE=EVERY_DTYPE,
        SHORT_DTYPES=SHORT_DTYPES,
    )
    environment.filters.update(
        plural=plural,
        numbers_first=_numbers_first,
        percent=_percent,
        figure="{:.2g}".format,
        duration=duration,
        pair_up=pair_up,
        narrow_table=narrow_table,
        error_plot=charts.error_plot,
        timing_plot=charts.timing_plot,
        heat_picture=charts.heat_picture,
        packed_detail=_packed_detail,
        prose=_prose,
        positions=_positions,
    )
    return environment
