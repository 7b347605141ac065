"""The main terms of the allowance, each with the right arithmetic that needs it.

u is the unit roundoff, and `comparison.py` shows how the terms add up. tests/oracles/test_terms.py
switches each off in turn, and shows a right kernel that then fails.
"""

# Without sampling
ENTRY_FLOOR = 8  # u of the largest entry: a few roundings in a row
BIAS_FLOOR = 6  # u of a whole tensor: a few rounded constants, which scale all entries alike
FLOAT8_BIAS_FLOOR = 2  # the same in float8: no constant is held in it, but operands are truncated
FLUSHED_BELOW = 1.2e-38  # accelerators flush float32's subnormals to zero
TAIL = 4  # u of the result at unit scale: `1 - sigmoid(x)` is right even where all of it is tiny
ZERO_GRADIENT = 2**12  # u of the cotangent: what is left where the terms of a gradient cancel
ZERO_OUTPUT = 8  # u of the input: the same for an output, where there is no reference

# With no reference, a compiled kernel's intermediates are out of sight. In float32 roundoffs:
HIDDEN_ROUNDINGS = 512  # of the largest entry: a long formula
HIDDEN_SUM = 1 / 4  # for each entry of the longest axis: a sum, term after term
HIDDEN_CANCELLATION = 512  # of the terms of a gradient, which may be far larger than it is

# From the spread of the samples
SAMPLED_REACH = 3  # times an entry's largest deviation: a dozen samples miss the extremes
SHARED_SPREAD = 4  # times the mean deviation: by luck, some entries hardly move in any sample
BIAS_DEVIATIONS = 6  # of the sampled bias: in a small tensor, errors may all lean one way
NO_DIGITS_LEFT = 4  # times more, where an entry moves by its own size: such errors have long tails
SQUARED_CONDITION = 64  # at most: an expanded square squares the condition number
INTEGERS_MAY_FLIP = True  # an argmax that rounding can change at all may take any value
OVERFLOW_IS_UNJUDGED = True  # where the model leaves the dtype's range, a kernel may too

# In each sample
LATER_GAIN = 4.0  # later samples are exaggerated, to cross the branches that rounding can cross
INPUT_BIAS = 1.0  # u: a rounded constant scales all that it multiplies, and no average hides it
SUM_DRIFT = 1 / 8  # u for each term: a sum of one sign errs in proportion to its length
SUM_WANDER = 1 / 8  # u for the root of the number of terms: one of mixed signs wanders
OPAQUE_SUM = 1 / 8  # u for each input of an output: an unknown primitive may sum them
OPAQUE_NORM = 2  # u of the mean entry: a solver or a transform errs in norm, not by entry
FACTORISATION_LEAN = 1 / 2  # u for each entry, up to 8: its vectors are off unit length alike
LOG_SUM_EXP = 1.0  # u of the top score: fused kernels rebuild a softmax from its rounded logarithm
STEEPER_DERIVATIVE = {"rsqrt": 3, "reciprocal": 2}  # a backward may overflow in these powers
ROUNDS_TO_NEAREST = True  # one sample in half precision: saturated values all round the same way

# Finite differences and kinks
DIFFERENCE_ERRORS = 4  # times its estimated error, which is itself a noisy estimate
SPELT_CONSTANTS = 2.0**-25  # in `gradcheck`: a backward may spell a constant with eight digits
MANY_SIDES = 256  # widths of the slopes seen: where many kinks meet, a few neighbours show few
INNER_KINK_SAMPLES = 24  # autograd adds up a subgradient of each inner kink, chosen on its own
BIAS_AT_A_KINK = True  # other subgradients in many entries add up to what looks like a bias
