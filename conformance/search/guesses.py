"""Which guessed calls a search leaves out. A stored case is replayed whatever it guesses."""

from conformance.declaration.draw import Guess
from conformance.declaration.operator import Operator
from conformance.generator.call import CallSpec

# A reference that takes such a call shows it to be valid. Torch broadcasts almost anything, so
# its taking a broadcast shows nothing about compiled code.
_SHOWN_BY_A_REFERENCE = frozenset({Guess.RANK, Guess.EMPTY_BATCH, Guess.APART})


def withheld_guesses(operator: Operator) -> frozenset[Guess]:
    """Return the kinds of guessed call that this kernel is not given."""
    if not operator.example:
        return frozenset()
    if operator.promised:
        return frozenset({Guess.INVENTED})
    if operator.discovered.recorded or operator.discovered.is_raw:
        is_shown = has_safe_reference(operator) and not operator.discovered.recorded
        return frozenset(Guess) - (_SHOWN_BY_A_REFERENCE if is_shown else frozenset())
    return frozenset()


def has_safe_reference(operator: Operator) -> bool:
    """Return whether there is a reference, and it raises on a call that is not valid."""
    return (
        bool(operator.framework or operator.analytic) and not operator.discovered.has_raw_reference
    )


def may_be_invalid(call: CallSpec) -> bool:
    """Return whether the call has a shape or an option that is of our own choosing."""
    return bool(call.guesses or call.draw.guessed_options)
