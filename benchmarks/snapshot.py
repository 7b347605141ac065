"""Record what the engine decides on a set of kernels, to hold a change of it to the same answers.

python -m benchmarks.snapshot record before.json corpus historic catalogue
python -m benchmarks.snapshot compare before.json after.json
"""

import json
import sys
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import conformance


def corpus(**options):
    from cases.faults.corpus import PAIRS, RIGHT_KERNELS

    kernels = [(pair, twin) for pair in PAIRS for twin in ("faulty", "repaired")]
    for subject, twin in kernels + [(right, "kernel") for right in RIGHT_KERNELS]:
        outcome = partial(subject.run, getattr(subject, twin), **options)
        yield f"{subject.name} {twin}", lambda outcome=outcome: outcome().results[0]


def historic():
    from cases.historic.faults import FAULTS, put_on_trial

    for name in FAULTS:
        yield name, lambda name=name: put_on_trial(name)[0]


def catalogue(name="reference"):
    from conformance.catalogue import load_operators

    def check(operator, dtype):
        return conformance.check_operator(operator, dtypes=dtype, profile="quick").results[0]

    for operator in load_operators([name]).values():
        for dtype in operator.dtypes:
            yield f"{operator.name} {dtype}", partial(check, operator, dtype)


SETS = {
    "corpus": corpus,
    "unreferenced": partial(corpus, reference=None),
    "historic": historic,
    "catalogue": catalogue,
    "opinfo": partial(catalogue, "opinfo"),
}
JOBS = {}


def decisions(name):
    try:
        result = JOBS[name]()
    except Exception as error:
        return {"verdict": repr(error)}
    return {
        "verdict": result.verdict,
        "findings": [[each.check, each.target, each.case_id] for each in result.findings],
        "messages": [each.message for each in result.findings],
        "cases": [result.tried, result.judged, result.cases_digest],
        "notes": sorted(result.notes),
        "seconds": result.seconds,
    }


def record(path, *sets):
    torch.set_num_threads(1)
    JOBS.update({f"{each}: {name}": job for each in sets for name, job in SETS[each]()})
    with get_context("fork").Pool(2) as pool:
        recorded = dict(zip(JOBS, pool.map(decisions, JOBS, chunksize=1), strict=True))
    Path(path).write_text(json.dumps(recorded, indent=1), encoding="utf-8")


def compare(*paths):
    old, new = (json.loads(Path(each).read_text(encoding="utf-8")) for each in paths)
    shared = [name for name in new if name in old]
    changes = [
        f"{name}: {aspect}\n  was {old[name].get(aspect)}\n  now {value}"
        for name in shared
        for aspect, value in new[name].items()
        if aspect != "seconds" and value != old[name].get(aspect)
    ]
    before, after = (sum(each[name].get("seconds", 0) for name in shared) for each in (old, new))
    print(*changes, sep="\n")
    print(f"{len(changes)} changes in {len(shared)} results; {before:.0f} s -> {after:.0f} s")
    return bool(changes) or not shared


if __name__ == "__main__":
    commands = {"record": record, "compare": compare}
    if len(sys.argv) < 4 or sys.argv[1] not in commands:
        sys.exit(f"{__doc__}\nThe sets: {', '.join(SETS)}")
    sys.exit(commands[sys.argv[1]](*sys.argv[2:]))
