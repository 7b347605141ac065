"""Every historic fault, the dtype of its trial, and the check that must find it."""

from typing import NamedTuple

from cases.historic import couplings, layers, products, scans, selections
from conformance.dtypes import parse_dtype
from conformance.search.trials import run_trial
from conformance.trial import Trial

# A fault of several operators has further entries, named "fault.operator".
FAULTS = couplings.FAULTS | selections.FAULTS | scans.FAULTS | products.FAULTS | layers.FAULTS


class Charge(NamedTuple):
    mistake: str
    check: str = "gradient"
    dtype: str = "float64"


CHARGES = {
    "affine_inverse_swapped": Charge("Whole mode exchanges the halves of the input gradient."),
    "affine_staged_scale": Charge("Staged mode leaves sG off the second half's cotangent."),
    "affine_inverse_staged_scale": Charge("Staged mode does not divide the first half's by sF."),
    "expand_minus_one": Charge("An axis given as -1 is summed."),
    "repeat_extra_axes": Charge("The gradient keeps the new leading axes.", "contract"),
    "repeat_zero": Charge("The cotangent is split into 0 pieces."),
    "set_item_broadcast": Charge("A broadcast value's gradient is reshaped, not summed."),
    "advanced_add_broadcast": Charge("A broadcast value's gradient is not summed.", "contract"),
    "duplicate_writes": Charge("Overwritten values get a gradient."),
    "duplicate_writes.index_copy": Charge("Overwritten slices get a gradient."),
    "duplicate_writes.scatter": Charge("Overwritten entries get a gradient."),
    "scatter_large_src": Charge("The source's gradient has the index's shape."),
    "cumsum_cancellation": Charge("Suffix sums are total minus prefix, which cancels."),
    "cumsum_infinity": Charge("Suffix sums are total minus prefix, which takes inf from inf."),
    "scan_empty": Charge("The last entry of an empty axis is read."),
    "cumprod_cancellation": Charge("Total minus prefix cancels, and is then divided by x."),
    "cumprod_underflow": Charge("A product that has underflowed is divided by x."),
    "cumprod_negative_dim": Charge("With a zero in x, a negative dim slices axis 0."),
    "no_conjugate": Charge("The other factor is not conjugated.", dtype="complex128"),
    "no_conjugate.addmm": Charge("Matrices are transposed, not conjugated.", dtype="complex128"),
    "no_conjugate.cumprod": Charge("The products are not conjugated.", dtype="complex128"),
    "addmm_export_swapped": Charge("Each coefficient is exported on the other term.", "forward"),
    "deconv_one_cover_flag": Charge("One `cover_all` serves both axes."),
    "unscale_early": Charge("g is divided by S in float16.", "precision", "float16"),
    "unscale_late": Charge("dW is rounded before it is divided by S.", dtype="float16"),
    "euclidean_scale": Charge("For one point, the gradient of `diag_cov` lacks its scale."),
    "euclidean_zero_cov": Charge("The offsets are recovered by dividing by `diag_cov`."),
    "euclidean_epsilon": Charge("The cotangent is divided by y + 1e-7."),
    "euclidean_stale_cache": Charge("Accumulating overwrites what `fast_backward` reads."),
    "euclidean_accumulate_twice": Charge("Accumulating overwrites what it will read next time."),
    "smooth_l1_downcast": Charge("The loss is computed in float32.", "contract"),
    "smooth_l1_blend": Charge(
        "The unused, overflowed branch is multiplied by 0.", "forward", "float32"
    ),
}


def put_on_trial(name, seed=0, on="cpu"):
    """The default profile in the operator's ordinary domain. No failing input is given.

    Returns the result and the finding of the charged check, at which the search stops, or None.
    """
    charge = CHARGES[name]

    def is_charged(finding):
        return finding.check == charge.check

    dtype = parse_dtype(charge.dtype)
    result = run_trial(Trial(FAULTS[name], on, dtype, "default", seed, until=is_charged))
    return result, next(filter(is_charged, result.findings), None)
