"""Each of Liger's kernels passes, or has only the faults that docs/findings.md confirms."""

import pytest

from cases.libraries.examples import assert_has_only
from cases.libraries.liger import CALLS
from conformance import Domain, Extent

FAULTS = {
    "cross_entropy": "mutation layout",
    "fused_linear_cross_entropy": "state subset",
    "fused_linear_jsd": "state precision",
    "fused_linear_kl_div": "state",
    "geglu": "mutation state",
    "swiglu": "mutation state",
    "rms_norm": "mutation",
    "fused_add_rms_norm": "mutation",
    "modulated_rms_norm": "mutation",
    "poly_norm": "mutation",
    "group_norm": "memory",
}
DECLARED = {
    # The option weighs each token by a probability that is detached on purpose.
    "fused_linear_cross_entropy": {"domain": Domain(use_token_scaling=[False])},
    # The backward does not compile for narrower heads.
    "fused_neighborhood_attention": {"domain": Domain(**{"query.shape[3]": Extent(low=9)})},
}


@pytest.mark.parametrize("name", CALLS)
def test_kernel(name):
    assert_has_only(FAULTS.get(name, ""), name, CALLS[name], **DECLARED.get(name, {}))
