"""report.md: the verdicts, short enough for a pull request comment or a job summary."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from textwrap import indent

from conformance.reports.matrix import Column, Matrix, Row, build_matrix, place_of
from conformance.reports.summary import SYMBOLS, Summary, environments, summarise
from conformance.reports.timing_tables import pair_up, timing_table
from conformance.results import Result, Run, plural

# GitHub refuses a comment over 65,536 characters. Each section has its share, in characters.
_SHORT_SECTION, _LONG_SECTION = 2_000, 14_000
_LONGEST_FAILURE, _LONGEST_TEXT = 2_500, 300
# An underscore inside a word means nothing to Markdown, and names stay searchable without escapes.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# GitHub finds mentions, emoji, issue numbers and addresses after it has undone any escape. It
# leaves them alone only in code.
_ACTED_ON = re.compile(r"@\w|:(?!\d:)[\w+-]+:|(#|\bGH-)\d|://|\bwww\.", re.IGNORECASE)
_WORD_OR_OTHER = re.compile(r"[^ |`\\(),]+|.")  # a word holds nothing that could end its code span


def render_markdown(run: Run) -> str:
    summary, matrix = summarise(run), build_matrix(run.results)
    urgent = [row for row in matrix.rows if row.needs_attention]
    others = [row for row in matrix.rows if not row.needs_attention]
    sections = [
        f"## {SYMBOLS[summary.tone]} {_text(summary.headline)}",
        _fitted([f"> **Warning:** {_text(alert)}\n" for alert in summary.alerts], _SHORT_SECTION),
        _text(summary.scope + summary.caveat),
        _counts(run, summary),
        _headed("Needs attention", _verdicts(matrix, urgent, _LONG_SECTION // 2)),
        _headed("Failures", _failures(urgent)),
        _headed("Known failures and waivers", _known_and_waived(matrix)),
        _headed("Remarks, which fail nothing", _remarks(matrix)),
        _headed("Checked", _checked(matrix)),
        _folded(
            plural(len(others), "other operator" if urgent else "operator"),
            _verdicts(matrix, others, _LONG_SECTION),
        ),
        _folded("Timings beside stock torch, at the largest size", _timings(matrix)),
        _folded("Environment", _environment(run)),
    ]
    return "\n\n".join(section.rstrip() for section in sections if section) + "\n"


def _text(raw: str, limit: int = _LONGEST_TEXT) -> str:
    """Return `raw` on one line with nothing that Markdown, HTML or GitHub would act on."""
    line = _clipped(" ".join(raw.split()), limit)
    pieces = _WORD_OR_OTHER.findall(line) if _ACTED_ON.search(line) else [line]
    return "".join(map(_literal, pieces))


def _literal(word: str) -> str:
    if _ACTED_ON.search(word):
        return f"`{word}`"
    return _MARKUP.sub(r"\\\g<0>", word).translate(_ENTITIES)


def _code(raw: str) -> str:
    """Return a code block, whose fence is longer than any backticks in it."""
    raw = _clipped(raw, _LONGEST_FAILURE)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", raw))])
    return f"{fence}text\n{raw}\n{fence}\n"


def _clipped(raw: str, limit: int) -> str:
    return raw if len(raw) <= limit else raw[:limit] + "…"


def _fitted(items: Sequence[str], limit: int) -> str:
    """Return as many items as fit in `limit` characters, and a count of the others."""
    for count, item in enumerate(items):
        limit -= len(item) + 1
        if limit < 0:
            return "\n".join([*items[:count], f"\n… and {len(items) - count} more in report.html."])
    return "\n".join(items)


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]], limit: int) -> str:
    if not rows:
        return ""
    header, first, *others = (f"| {' | '.join(map(_text, row))} |" for row in [headers, *rows])
    return _fitted([f"{header}\n|{'---|' * len(headers)}\n{first}", *others], limit)


def _headed(title: str, body: str) -> str:
    return body and f"### {title}\n\n{body}"


def _folded(title: str, body: str) -> str:
    return body and f"<details><summary>{title}</summary>\n\n{body.rstrip()}\n\n</details>"


def _name(row: Row) -> str:
    return f"{row.op} ({row.origin})" if row.origin else row.op


def _where(columns: Iterable[Column]) -> str:
    return ", ".join(" ".join(column) for column in columns)


def _counts(run: Run, summary: Summary) -> str:
    counts = Counter((place_of(result), result.verdict) for result in run.results)
    places = sorted({place for place, _ in counts})
    return _table(
        ["device", *(f"{SYMBOLS[verdict]} {verdict}" for verdict in summary.counts)],
        [[place, *(str(counts[place, verdict]) for verdict in summary.counts)] for place in places],
        _SHORT_SECTION,
    )


def _verdicts(matrix: Matrix, rows: list[Row], limit: int) -> str:
    def cell(result: Result | None) -> str:
        if result is None:
            return ""
        word = f"{SYMBOLS[result.verdict]} {result.verdict}"
        if result.modes:
            word += f" ({', '.join(result.modes)})"
        return f"{word} (waiver)" if result.allow else word

    return _table(
        ["operator", *(f"{column.place} {column.short_dtype}" for column in matrix.columns)],
        [[_name(row), *(cell(row.cells.get(column)) for column in matrix.columns)] for row in rows],
        limit,
    )


def _failures(rows: list[Row]) -> str:
    blocks = []
    for row in rows:
        for finding, (first, *others) in row.faults:
            verdict = row.cells[first].verdict.upper()
            lines = [f"{verdict} {_name(row)}  {_where([first])}  {finding.check}"]
            lines.append(indent(str(finding), "  "))
            lines += [f"  {label:<14} {text}" for label, text in row.cells[first].places]
            if others:
                lines.append(f"  {'also in':<14} {_where(others)}")
            blocks.append(_code("\n".join(lines)))
    return _fitted(blocks, _LONG_SECTION)


def _known_and_waived(matrix: Matrix) -> str:
    entries: dict[tuple[str, str, str], list[Column]] = {}
    for row in matrix.rows:
        for column, result in row.cells.items():
            statuses = [(finding.check, f"known: {finding.reason}") for finding in result.known]
            for finding in result.fixed:
                statuses.append((finding.check, "listed as known, but now passes"))
            failed = {finding.check for finding in result.waived}
            for check in result.allow:
                statuses.append((check, "waived, and fails" if check in failed else "waived"))
            for check, status in dict.fromkeys(statuses):
                entries.setdefault((_name(row), check, status), []).append(column)
    rows = [(*entry, _where(columns)) for entry, columns in entries.items()]
    return _table(["operator", "check", "status", "where"], rows, 2 * _SHORT_SECTION)


def _remarks(matrix: Matrix) -> str:
    remarks = (
        f"- **{_text(_name(row))}**: {_text(remark, 3 * _LONGEST_TEXT)}"
        for row in matrix.rows
        for result in row.cells.values()
        for remark in result.remarks
    )
    return _fitted(list(dict.fromkeys(remarks)), 2 * _SHORT_SECTION)


def _checked(matrix: Matrix) -> str:
    rows = [
        [_name(row), _where([column]), result.counts_in_words]
        for row in matrix.rows
        for column, result in row.cells.items()
        if result.counts
    ]
    return _table(["operator", "where", "checked"], rows, _SHORT_SECTION)


def _timings(matrix: Matrix) -> str:
    timed = [
        (_name(row), _where([column]), pair_up(result.timings)[-1])
        for row in matrix.rows
        for column, result in row.cells.items()
        if result.timings
    ]
    headers, figures = timing_table([pair for _, _, pair in timed])
    rows = [[name, where, *rest] for (name, where, _), rest in zip(timed, figures, strict=True)]
    return _table(["operator", "where", *headers], rows, _LONG_SECTION // 2)


def _environment(run: Run) -> str:
    """Return the run's environment, and what differs from that in each merged part."""
    blocks = []
    whole, *parts = environments(run)
    for environment in [whole, *parts]:
        facts = [
            f"{key}: {value}"
            for key, value in environment.items()
            if environment is whole or whole.get(key) != value
        ]
        if facts:
            blocks.append(_code("\n".join(facts)))
    return _fitted(blocks, 2 * _SHORT_SECTION)
