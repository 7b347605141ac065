import pytest

from conformance.reports import write_reports
from tests.reports.chromium import launch_chromium


# Not for the session: Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's report, always at one address. A console error or a request fails the test."""
    address, problems = (tmp_path / "report.html").as_uri(), []

    def show(run, link="", **options):
        write_reports(run, tmp_path)
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], **options)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.goto(address + link)
        return page

    yield show
    for context in browser.contexts:
        context.close()
    assert problems == []
