"""The corpus's mode faults, beside torch's own checks with all that they offer turned on.

pytest benchmarks/test_modes_scoreboard.py -s
"""

import random

import torch
from tabulate import tabulate

from cases.faults.modes import MODE_PAIRS


def by_gradconform(pair, kernel):
    outcome = pair.run(kernel)
    assert outcome.verdict in ("pass", "fail"), str(outcome)
    return outcome.verdict == "fail"


def by_opcheck(pair, kernel):
    if not isinstance(kernel, torch.library.CustomOpDef):
        return None
    reports = torch.library.opcheck(kernel, pair.arguments(), raise_exception=False)
    return any(each != "SUCCESS" for each in reports.values())


def by_gradcheck(pair, kernel):
    function = getattr(kernel, "__self__", torch.autograd.Function)
    has_rules = function.jvp is not torch.autograd.Function.jvp
    options = ("check_forward_ad", "check_batched_grad", "check_batched_forward_grad")

    def seeded(*args):
        torch.manual_seed(0)
        random.seed(0)
        return kernel(*args)

    inputs = [each.detach().double().requires_grad_() for each in pair.arguments()]
    flags = dict.fromkeys(options, has_rules)
    return not torch.autograd.gradcheck(seeded, inputs, raise_exception=False, **flags)


def test_faults_in_modes():
    checkers, rows = (by_gradconform, by_opcheck, by_gradcheck), []
    for pair in MODE_PAIRS:
        assert not any(each(pair, pair.repaired) for each in checkers), pair.name
        rows.append([pair.name, *(each(pair, pair.faulty) for each in checkers)])
    print("\n" + tabulate(rows, ["fault", "gradconform", "opcheck", "gradcheck"], missingval="-"))
    assert all(row[1] for row in rows)
