"""A check for the tests that ask only whether the search finds a fault."""

from conformance.inference.declare import declare
from conformance.results import Outcome
from conformance.search.trials import run_trial
from conformance.trial import Trial


def unexplained(fn, *args, reference=None, domain=None, profile="quick", **options):
    """The outcome of a check that neither shrinks its failures nor tries declarations for them.

    Those take half the time of a failing check. `options` are further fields of its `Trial`.
    """
    operator = declare(fn, args, {}, reference, domain).with_discovered(redeclare=None)
    dtype, device = operator.example
    return Outcome(
        [run_trial(Trial(operator, device, dtype, profile, is_tentative=True, **options))]
    )


def first_failure(fn, *args, **options):
    """The name of the check that fails first, at which the search then ends."""
    return unexplained(fn, *args, until=lambda _: True, **options).findings[0].check
