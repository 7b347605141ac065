"""report.html: one file that works offline."""

from html import escape

from conformance.reports.markdown import render_markdown
from conformance.results import Run


def render_page(run: Run) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{escape(render_markdown(run))}</pre>\n"
