"""report.html: one file that works offline.

The verdict and the matrix are plain HTML. Each operator's detail is HTML too, but is kept gzipped
in its row until it is opened, so that thousands of results make a small and quick page.
"""

import gzip
import math
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from conformance.policy import RULES
from conformance.reports import charts, summary, timings
from conformance.reports.matrix import EVERY_DTYPE, Column, Row, build_matrix
from conformance.reports.tree import module_tree
from conformance.results import Run


def render_page(run: Run) -> str:
    assets = files("conformance.reports") / "templates"
    script = (assets / "page.js").read_text(encoding="utf-8")
    matrix = build_matrix(run.results)
    page = _templates().get_template("page.html")
    return page.render(
        run=run,
        summary=summary.summarise(run),
        matrix=matrix,
        tree=module_tree(matrix),
        dtypes=list(dict.fromkeys(c.dtype for c in matrix.columns if c.dtype != EVERY_DTYPE)),
        families=sorted({row.family for row in matrix.rows} - {""}),
        style="".join(
            (assets / name).read_text(encoding="utf-8") for name in ("page.css", "detail.css")
        ),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _packed_detail(row: Row, columns: list[Column]) -> str:
    html = _templates().get_template("detail.html").render(row=row, columns=columns)
    packed = gzip.compress(html.encode(errors="backslashreplace"), compresslevel=6, mtime=0)
    return b64encode(packed).decode()


def _search_text(row: Row) -> str:
    words = [row.op, row.origin, row.family]
    for result in row.cells.values():
        for finding in result.findings + result.known + result.waived:
            words += [finding.check, finding.message, finding.reason, *finding.trigger]
        words += result.locations
        words += ["waived", *result.allow] if result.allow else []
    return " ".join(dict.fromkeys(filter(None, words))).lower()


def _numbers_first(counts: dict[str, int]) -> list[tuple[str, int]]:
    """Extents in rising order, and then words as they came."""
    return sorted(
        counts.items(), key=lambda each: int(each[0]) if each[0].isdecimal() else math.inf
    )


def _percent(share: float) -> str:
    if not math.isfinite(share):
        return str(share)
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
        MEANINGS=summary.MEANINGS,
        HEAT_LEVELS=charts.HEAT_LEVELS,
        EVERY_DTYPE=EVERY_DTYPE,
        REASONS={rule.name: rule.reason for rule in RULES},
    )
    environment.filters.update(
        plural=summary.plural,
        numbers_first=_numbers_first,
        percent=_percent,
        figure="{:.2g}".format,
        duration=timings.duration,
        pair_up=timings.pair_up,
        timing_table=timings.timing_table,
        timing_plot=charts.timing_plot,
        heat_picture=charts.heat_picture,
        packed_detail=_packed_detail,
        search_text=_search_text,
    )
    return environment
