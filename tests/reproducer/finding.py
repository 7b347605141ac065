"""Getting a finding at the least cost."""

from conformance.inference.declare import declare
from conformance.search.trials import run_trial
from conformance.trial import Trial


def first_finding(operator, dtype, check, words="", profile="default"):
    def is_wanted(finding):
        return finding.check == check and words in finding.message

    result = run_trial(Trial(operator, "cpu", dtype, profile, until=is_wanted))
    wanted = list(filter(is_wanted, result.findings))
    assert wanted, f"no {check} finding with {words!r} among {result.findings}"
    return wanted[0]


def reproducer(kernel, *args, check="gradient", words="", reference=None, **options):
    kwargs, order = options.get("kwargs", {}), options.get("order", 1)
    operator = declare(
        kernel, args, kwargs, reference, options.get("domain"), options.get("name"), order, False
    )
    return first_finding(operator, operator.example[0], check, words).reproducer
