from benchmarks import scoreboard


def pytest_terminal_summary(terminalreporter):
    """Rows travel as test properties, so that one table covers every worker."""
    rows = [
        value
        for outcome in ("passed", "failed")
        for report in terminalreporter.getreports(outcome)
        for name, value in report.user_properties
        if name == scoreboard.PROPERTY
    ]
    if rows:
        terminalreporter.section("scoreboard")
        terminalreporter.line(scoreboard.render(rows))
