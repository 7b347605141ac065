"""report.md: the verdicts, short enough for a pull request comment."""

from tabulate import tabulate

from conformance.results import Run


def render_markdown(run: Run) -> str:
    rows = [(r.op, r.device, r.dtype, r.verdict) for r in run.results]
    return tabulate(rows, ["operator", "device", "dtype", "verdict"], tablefmt="github") + "\n"
