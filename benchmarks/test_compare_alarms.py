"""How often a comparison fails a small model that only runs in bfloat16.

pytest benchmarks/test_compare_alarms.py -s
"""

from collections import Counter

import pytest

from tests.compare.sensitive_models import MODELS, against_float32


@pytest.mark.parametrize("model", MODELS)
def test_verdicts_over_seeds(model):
    verdicts = Counter(against_float32(model, seed).verdict for seed in range(100, 150))
    print(f"\n{model}: {dict(verdicts)}")
    assert not verdicts["fail"]
