"""What can be observed about a failure. Checks attach facts, and only `policy` interprets them."""

from enum import Flag, auto


class Fact(Flag):
    """A set of observations. In the comments, "it" is what the group's heading names."""

    NONE = 0

    # The operator and the case
    CONTRACT = auto()  # the operator has a contract
    PROMISED = auto()  # its author stated the domain
    STRICT = auto()  # the check was asked to accept no refusal and no convention
    HAS_REFERENCE = auto()
    NAMED_REFERENCE = auto()  # the reference is a catalogue operator
    OTHER_DTYPE = auto()  # there is an example, in another dtype than the tested one
    OTHER_DEVICE = auto()  # the same for the kind of device
    DOUBLE_EXAMPLE = auto()  # the example and the tested dtype are both float64
    RECORDED = auto()  # the example is a call that a step made
    RAW = auto()  # the kernel takes raw pointers, or calls a primitive that checks nothing
    EXAMPLE = auto()  # the case is the user's own call
    WIDENED = auto()  # float32 is tested unasked, beside the example's half precision
    GUESSED = auto()  # it is a guessed call, as `draw.Guess` lists them
    OTHER_RANK = auto()  # it has another rank or broadcast than the example
    OUT_OF_RANGE = auto()  # it has values of a sign, or past 1, that the example does not show
    UNSEEN_ZERO = auto()  # it has a zero in an input that is one-signed in the example
    STRIDED = auto()  # one of its tensors is not contiguous

    # What raised, and in which mode
    RAISES = auto()  # the forward or the backward raised
    BACKWARD = auto()  # it was the backward
    FATAL = auto()  # a rank died or hung, and did not merely raise
    REPEAT_RAISES = auto()  # a second call or a second backward raised
    DOUBLE_BACKWARD_RAISES = auto()
    MODE_RAISES = auto()  # the kernel raises under vmap, say, though the plain call does not
    FAKE_RAISES = auto()  # a fake kernel raises, though the real one does not
    MODE_PROMISED = auto()  # that mode was asked for by name
    MODE_UNASKED = auto()  # nobody asked for that mode, and the kernel has no rule for it
    RECOMPUTED = auto()  # the backward repeats in float32 a product that autocast has narrowed
    BY_CONTRACT = auto()  # the operator's contract says that this call raises
    AFTER_STACKING = auto()  # earlier forwards have left activations on a module

    # Why a case has no answer to judge
    ORACLE_RAISES = auto()  # the reference raises, or the kernel does in a wider dtype
    NOT_FINITE = auto()  # the oracle's output is NaN or infinite
    OTHER_FUNCTION = auto()  # the reference does not treat the other rank as more of the same
    KILLS_CHILD = auto()  # a child process has died or hung on this guess
    NOT_MADE = auto()  # a kind of guessed call is left out of the search
    HAS_CRASHED = auto()  # a crash on a case like it is on the record already
    UNSAFE = auto()  # the call might corrupt memory through no fault of the kernel's
    NO_MEMORY = auto()  # the device ran out of memory
    UNINTERPRETABLE = auto()  # Triton's interpreter lacks something that the kernel uses
    OVER_BUDGET = auto()  # a launch would take too many specialisations or interpreted steps
    NO_LAUNCH = auto()  # the call raised on the CPU before any of its Triton kernels was launched
    UNREACHED_BACKWARD = auto()  # the backward writes `.grad` itself, and no output leads to it

    # A wrong value
    FORWARD = auto()  # it is an output, and no change of layout, state or precision cures it
    KINK = auto()  # it is a gradient between the one-sided slopes, or at a pole
    JUMP = auto()  # it is an output entry that jumps at this point, or a gradient through one
    BENT_AT_ZERO = auto()  # it is autograd's own gradient, and continuous right beside a zero
    OTHER_STEP = auto()  # differences with another length of step confirm it
    STAIR = auto()  # it is a quantiser's gradient, and right on the stair that the point is on
    OFF_CONSTRAINT = auto()  # it is right along the simplex or sphere that the input lies on
    BESIDE_JUMP = auto()  # it is an output that jumps somewhere, or a gradient through one
    FITS_EXAMPLE = auto()  # it is as accurate as the example's half precision would be
    ROUNDED = auto()  # it is right in a wider dtype, or the kernel is seen to round coarsely
    UNMARKED = auto()  # it is a missing gradient, for which the example does not ask
    READS_BITS = auto()  # given a wider dtype, the kernel reads its memory as the tested one
    FITS_FLOAT32 = auto()  # it is float64, and as accurate as float32 would be
    SELF_CONSISTENT = auto()  # the gradient is the derivative of the kernel's own forward
    LIKE_TF32 = auto()  # it has the size that rounding to TF32 gives
    FLOAT32_VALUES = auto()  # every entry of a float64 gradient is a float32 number
    NARROW_FORWARD = auto()  # the forward ignores changes that its inputs' dtype can hold
    OTHER_DRAWS = auto()  # it is random, and has the oracle's distribution over seeds
    ORACLE = auto()  # it is the ruling oracle's too, and only finite differences object
    FRAMEWORK_AGREES = auto()  # stock torch has the same value as the closed form
    WITHIN_TOLERANCE = auto()  # it is within the `atol` and `rtol` that the caller named

    # Why an oracle might follow the kernel, or an allowance be wider
    FREE_CHOICE = auto()  # a primitive chose among ties, or the sign of a vector
    DTYPE_CONSTANT = auto()  # a constant such as `eps` is picked by dtype
    NARROW_OUTPUT = auto()  # an output has a narrower dtype than the inputs
    UNDER_AUTOCAST = auto()  # the step made the call under autocast
    IN_A_TAIL = auto()  # the error is rounding at the scale that smaller inputs would give
    COARSE_FORWARD = auto()  # differences have measured more rounding than the dtype has
    HALF_OVERFLOW = auto()  # a NaN gradient in float16, where the wider run has none
    NO_TANGENT_RULE = auto()  # `torch.library` gives a custom operator's output no tangent

    # Other failures
    WIDER_OUTPUT = auto()  # an output has a wider dtype than the reference's
    REPAIRED = auto()  # autograd fixed the shape or dtype of a gradient
    OVERLAPPING = auto()  # the forward wrote to a tensor whose entries share memory
    BUFFER = auto()  # the overwritten tensor is a module's buffer
    IN_PLACE = auto()  # an output shares the storage of the overwritten tensor
    STATE = auto()  # the reference overwrites it too, or with no reference it takes no gradient
    ASKED_TO_OVERWRITE = auto()  # the case sets a flag such as `inplace`, and the example does not
    WAIVED_OVERWRITE = auto()  # the backward overwrites an input, and `allow` waives that

    # What other cases showed
    FEW_SAMPLES = auto()  # with more rounding samples the same answer passes
    MARGINAL = auto()  # the error is near enough to the allowance to be bad luck
    ONCE = auto()  # the same case passes when it is run again
    ONE_SEED = auto()  # with other values it mostly passes
    TABLE = auto()  # an unmarked input gets no gradient, and is a rotation table or a mask

    # What an audit found of one call or module
    NOT_REPEATABLE = auto()  # the call ran in the step, and raises when it is repeated alone
    RESOLVED_ELSEWHERE = auto()  # nothing is wrong in it, and another call resolved every gradient
    UNJUDGED_MODULE = auto()  # values leave autograd in it, and its gradient could not be judged
    OUTSIDE_STEP = auto()  # the fault needs a use of the kernel that the model does not make
    UNCHECKED = auto()  # the kernel could not be judged, and the settings name it as unchecked
    BESIDE_GRADIENT = auto()  # a module fails another check than `gradient`

    @classmethod
    def of(cls, **conditions: object) -> "Fact":
        """Return the facts, given by name, whose conditions hold."""
        return cls(sum(cls[name].value for name, holds in conditions.items() if holds))
