"""Each of fla-core's operators passes, or has only the faults that docs/findings.md confirms."""

import pytest

from cases.libraries.examples import assert_has_only
from cases.libraries.fla import CALLS
from conformance import Domain, Extent

FAULTS = {"parallel_based": "memory"}
# Each was offered, since outside it the backward raises after the forward has taken the call.
_EVEN_HEADS = Domain(**{"q.shape[3]": Extent(multiple_of=2)})
DOMAINS = {
    "chunk_simple_gla": _EVEN_HEADS,
    "chunk_retention": _EVEN_HEADS,
    "chunk_gla": Domain(**{"q.shape[3]": Extent(low=9)}),
    "chunk_linear_attn": Domain(normalize=[True]),
    "chunk_gated_delta_rule": Domain(use_graph=[False]),
}


@pytest.mark.parametrize("name", CALLS)
def test_operator(name):
    assert_has_only(FAULTS.get(name, ""), name, CALLS[name], domain=DOMAINS.get(name))
