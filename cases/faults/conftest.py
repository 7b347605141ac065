from dataclasses import replace

import pytest

from conformance.search.trials import run_trial


@pytest.fixture
def stop_at(monkeypatch):
    """Return a function that makes every search end at its first finding of one check."""

    def stop_at(check):
        def until_caught(trials):
            return [run_trial(replace(e, until=lambda found: found.check == check)) for e in trials]

        monkeypatch.setattr("conformance.trial.supervisor", until_caught)

    return stop_at
