"""What the policy makes of the result of one recorded call or module."""

from collections import Counter
from dataclasses import replace

from conformance import policy
from conformance.facts import Fact
from conformance.results import Result


def ruled(result: Result, facts: Fact) -> Result | None:
    """Return the result as the rule for these facts leaves it, or None if there is no such rule."""
    if (rule := policy.rule_for(facts)) is None:
        return None
    rules = Counter(result.rules) + Counter([rule.name])
    return replace(result, verdict=rule.verdict or result.verdict, rules=dict(rules))
