"""What can be observed about a failure. Checks attach facts, and only `policy` interprets them."""

from enum import Flag, auto


class Fact(Flag):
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
    EXAMPLE = auto()  # the case is the user's own call
    OTHER_RANK = auto()  # it has another rank or broadcast than the example
    UNSEEN_ZERO = auto()  # it has a zero in an input that is one-signed in the example
    STRIDED = auto()  # one of its tensors is not contiguous

    # What raised
    RAISES = auto()  # the forward or the backward
    BACKWARD = auto()  # it was the backward
    FATAL = auto()  # a rank died or hung, and did not merely raise
    REPEAT_RAISES = auto()  # a second call or a second backward
    DOUBLE_BACKWARD_RAISES = auto()
    MODE_RAISES = auto()  # under vmap, say, though the plain call does not
    FAKE_RAISES = auto()  # a fake kernel, though the real one does not
    MODE_PROMISED = auto()  # that mode was asked for by name

    # A wrong value
    FORWARD = auto()  # it is an output, and no change of layout, state or precision cures it
    KINK = auto()  # it is a gradient between the one-sided slopes, or at a pole
    JUMP = auto()  # it is an output entry that jumps at this point
    STAIR = auto()  # it is a quantiser's gradient, and right on the stair that the point is on
    OFF_CONSTRAINT = auto()  # it is right along the simplex or sphere that the input lies on
    BESIDE_JUMP = auto()  # some output jumps at this point
    FITS_FLOAT32 = auto()  # it is float64, and as accurate as float32 would be
    SELF_CONSISTENT = auto()  # the gradient is the derivative of the kernel's own forward
    LIKE_TF32 = auto()  # it has the size that rounding to TF32 gives
    FLOAT32_VALUES = auto()  # every entry of a float64 gradient is a float32 number
    NARROW_FORWARD = auto()  # the forward ignores changes that its inputs' dtype can hold
    OTHER_DRAWS = auto()  # it is random, and has the oracle's distribution over seeds
    ORACLE = auto()  # it is the ruling oracle's too, and only finite differences object
    FRAMEWORK_AGREES = auto()  # stock torch has the same value as the closed form
    WITHIN_TOLERANCE = auto()  # it is within the `atol` and `rtol` that the caller named

    # Other failures
    WIDER_OUTPUT = auto()  # an output has a wider dtype than the reference's
    REPAIRED = auto()  # autograd fixed the shape or dtype of a gradient
    OVERLAPPING = auto()  # the forward wrote to a tensor whose entries share memory
    BUFFER = auto()  # the overwritten tensor is a module's buffer
    IN_PLACE = auto()  # an output lives in it
    STATE = auto()  # the reference overwrites it too, or with no reference it takes no gradient
    ASKED_TO_OVERWRITE = auto()  # the case sets a flag such as `inplace`, and the example does not
    WAIVED_OVERWRITE = auto()  # the backward overwrites an input, and `allow` waives that

    # What other cases showed
    FEW_SAMPLES = auto()  # with more rounding samples the same answer passes
    MARGINAL = auto()  # the error is near enough to the tolerance to be bad luck
    ONCE = auto()  # the same case passes when it is run again
    ONE_SEED = auto()  # with other values it mostly passes
    TABLE = auto()  # an unmarked input gets no gradient, and is a rotation table or a mask

    @classmethod
    def of(cls, **conditions: object) -> "Fact":
        """The facts, given by name, whose conditions hold."""
        return cls(sum(cls[name].value for name, holds in conditions.items() if holds))
